"""Which channels of a model must stay or go together."""
