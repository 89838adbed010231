"""The whole way through, on a pretrained ResNet-18, with no account, no data set and no torch."""

from slimcast_server.demo.examples import NAME, NUDGE, Examples, tutorial_files
from slimcast_server.demo.photos import photo_crops
from slimcast_server.demo.pipeline import Demonstration, demo

__all__ = ["NAME", "NUDGE", "Demonstration", "Examples", "demo", "photo_crops", "tutorial_files"]
