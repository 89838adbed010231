"""The figures that users know, their intervals, and the limit on them."""
