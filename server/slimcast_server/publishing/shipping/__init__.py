"""Releases as blobs: checking and uploading them, copying them, and removing them."""
