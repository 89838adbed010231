"""A store that can be written to, and one model's blobs in it."""
