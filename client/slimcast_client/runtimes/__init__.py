"""The engines that run a model, and the choice between them. Importing this loads none of them."""

from typing import TYPE_CHECKING

from slimcast_client.runtimes.child import in_child
from slimcast_client.runtimes.choice import Prepared, Skipped, prepare
from slimcast_client.runtimes.errors import (
    InferenceError,
    InputError,
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
)
from slimcast_client.runtimes.names import RUNTIME_NAMES
from slimcast_client.system.lazy_names import on_first_use

if TYPE_CHECKING:
    from slimcast_client.runtimes.feeds import convert, fixed_batch

__all__ = [
    "RUNTIME_NAMES",
    "InferenceError",
    "InputError",
    "Prepared",
    "ReleaseRejectedError",
    "ResourcesError",
    "RuntimeUnavailableError",
    "Skipped",
    "convert",
    "fixed_batch",
    "in_child",
    "prepare",
]

# These import libraries that take longer than most commands need to start.
_HOMES = {
    "convert": "slimcast_client.runtimes.feeds",
    "fixed_batch": "slimcast_client.runtimes.feeds",
}
__getattr__ = on_first_use(__name__, _HOMES)
