"""A loaded model: calling it, reading its answers, and taking up a new release."""

from slimcast_client.runtimes.feeds import convert
from slimcast_client.serving.answers import (
    Prediction,
    batch_of,
    detections_in,
    drawn,
    mask_in,
    seen_in,
)
from slimcast_client.serving.tensor_files import TENSOR_SUFFIXES, Inference, read_arrays, samples_in

__all__ = [
    "TENSOR_SUFFIXES",
    "Inference",
    "Prediction",
    "batch_of",
    "convert",
    "detections_in",
    "drawn",
    "mask_in",
    "read_arrays",
    "samples_in",
    "seen_in",
]
