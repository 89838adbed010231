"""Smooth losses between two models' outputs."""
