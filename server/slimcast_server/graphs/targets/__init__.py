"""Rewriting a graph for the oldest runtime of a target. Start reading at `lowering.lower`."""
