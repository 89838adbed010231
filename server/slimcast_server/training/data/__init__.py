"""Images for training: splitting them, and drawing batches of them."""

from slimcast_server.training.data.batches import Batched, Images
from slimcast_server.training.data.frames import Frames
from slimcast_server.training.data.splits import HoldOut, Splits, load_splits

__all__ = ["Batched", "Frames", "HoldOut", "Images", "Splits", "load_splits"]
