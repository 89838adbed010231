"""What a model costs to run: its parameters, its MACs and its time."""
