"""The whole way through, on a pretrained ResNet-18, with no account, no data set and no torch."""

from slimcast_server.demo.photos import photo_crops
from slimcast_server.demo.pipeline import NAME, NUDGE, Demonstration, demo

__all__ = ["NAME", "NUDGE", "Demonstration", "demo", "photo_crops"]
