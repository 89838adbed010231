"""Images for training: finding them, splitting them and batching them."""

from slimcast_server.training.data.batches import Batched, Images
from slimcast_server.training.data.datasets import load_splits
from slimcast_server.training.data.frames import Frames, hold_out
from slimcast_server.training.data.splits import Splits

__all__ = ["Batched", "Frames", "Images", "Splits", "hold_out", "load_splits"]
