"""Figures from the field: counting a model's calls, and keeping the counts on the device."""

from slimcast_client.usage.figures import (
    ClassCount,
    Figures,
    Latency,
    Period,
    Tally,
    UpdateCost,
    Usage,
    bucket_start_ms,
)

__all__ = [
    "ClassCount",
    "Figures",
    "Latency",
    "Period",
    "Tally",
    "UpdateCost",
    "Usage",
    "bucket_start_ms",
]
