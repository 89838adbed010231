"""What the samples show about each layer: its input's statistics, and its outputs' gradients."""
