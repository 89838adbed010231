"""Finding out what a model is, from what is said of it and from its outputs."""
