"""Scores that say which channels a model needs least."""
