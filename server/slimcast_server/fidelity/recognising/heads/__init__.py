"""How a detector's outputs hold its boxes: descriptions of that, and the proof of one of them."""
