"""The engines that run a model, and the choice between them. Importing this loads none of them."""

from typing import TYPE_CHECKING

from slimcast_client.runtimes.child import in_child
from slimcast_client.runtimes.choice import Prepared, Skipped, prepare
from slimcast_client.runtimes.errors import (
    FindsLessError,
    InferenceError,
    InputError,
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
)
from slimcast_client.runtimes.names import RUNTIME_NAMES
from slimcast_client.system.lazy_names import on_first_use

if TYPE_CHECKING:
    from slimcast_client.runtimes.native.trial import Kernel, plan_on_trial

__all__ = [
    "RUNTIME_NAMES",
    "FindsLessError",
    "InferenceError",
    "InputError",
    "Kernel",
    "Prepared",
    "ReleaseRejectedError",
    "ResourcesError",
    "RuntimeUnavailableError",
    "Skipped",
    "in_child",
    "plan_on_trial",
    "prepare",
]

__getattr__ = on_first_use(__name__, __all__, ".native.trial")
