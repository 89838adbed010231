"""Figures from the field: counting a model's calls, and keeping the counts on the device."""

from slimcast_client.usage.figures import (
    BUCKETS_PER_DOUBLING,
    ClassCount,
    Figures,
    Latency,
    Period,
    Tally,
    UpdateCost,
    Usage,
    bucket_start_ms,
)
from slimcast_client.usage.frame_check import FrameCheck

__all__ = [
    "BUCKETS_PER_DOUBLING",
    "ClassCount",
    "Figures",
    "FrameCheck",
    "Latency",
    "Period",
    "Tally",
    "UpdateCost",
    "Usage",
    "bucket_start_ms",
]
