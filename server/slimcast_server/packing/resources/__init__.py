"""Sharing the processor's cores and the memory between layers and samples."""
