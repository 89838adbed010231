"""What a store says of its releases, and why a device may believe it."""
