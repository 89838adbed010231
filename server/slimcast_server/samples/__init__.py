"""Files into inputs and labels: the folder scanner, the presets, and samples kept on disk."""

from slimcast_server.samples.feeds import MAX_SAMPLES, MIN_SAMPLES, Feeds, split, spool_samples
from slimcast_server.samples.files import SampleFiles, find_samples
from slimcast_server.samples.folders import list_files
from slimcast_server.samples.labels import read_class_names
from slimcast_server.samples.presets import (
    ImageOptions,
    explain,
    settle_preprocessing,
    takes_images,
)
from slimcast_server.samples.spool import Spool

__all__ = [
    "MAX_SAMPLES",
    "MIN_SAMPLES",
    "Feeds",
    "ImageOptions",
    "SampleFiles",
    "Spool",
    "explain",
    "find_samples",
    "list_files",
    "read_class_names",
    "settle_preprocessing",
    "split",
    "spool_samples",
    "takes_images",
]
