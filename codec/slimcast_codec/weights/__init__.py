"""A tensor as bases and integers, and those as compressed bytes."""
