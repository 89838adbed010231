"""What this device has, and how fast a release runs on it."""

from typing import TYPE_CHECKING

from slimcast_client.system.lazy_names import on_first_use

if TYPE_CHECKING:
    from slimcast_client.diagnosis.bench import Benchmark

__all__ = ["Benchmark"]

__getattr__ = on_first_use(__name__, __all__, ".bench")
