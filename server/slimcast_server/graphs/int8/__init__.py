"""The INT8 rewrite: what can compute in integers, what that gains, and the graph that does it."""
