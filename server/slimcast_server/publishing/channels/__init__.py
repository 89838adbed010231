"""A channel's record, its history and its labels."""
