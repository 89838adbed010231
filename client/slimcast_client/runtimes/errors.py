"""Why a model does not run, sorted by whose fault it is and whether it will pass."""

import re
from typing import Type

from slimcast_codec.errors import SlimcastError
from slimcast_codec.memory import OUT_OF_MEMORY

_DETAIL_CHARACTERS = 400  # the runtimes can write pages, and this ends up in a device's report
_OUT_OF_WORKSPACE = re.compile("insufficient workspace|within workspace limit")


class ReleaseRejectedError(SlimcastError):
    """The model fails its self-test, crashes the runtime or is not supported. No retry helps."""


class FindsLessError(ReleaseRejectedError):
    """On the device's frames, the model has lost most of what the serving release finds."""


class ResourcesError(SlimcastError):
    """Memory, disk or time ran out. A later try may succeed."""


class RuntimeUnavailableError(SlimcastError):
    """The runtime is missing or broken: the device's fault, not the release's."""


class StaleEngineError(SlimcastError):
    """There is no TensorRT engine that suits this model, machine and options."""


class InputError(SlimcastError):
    """What was passed is not what the model takes."""


class InferenceError(SlimcastError):
    """A loaded model could not answer."""


def brief(detail: object) -> str:
    """Return another library's message as one short line that fits inside a sentence."""
    text = " ".join(str(detail).split()).rstrip(".")
    half = _DETAIL_CHARACTERS // 2
    return text if len(text) <= _DETAIL_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def explain(kind: Type[SlimcastError], what: str, detail: object, advice: str) -> SlimcastError:
    """Wrap a runtime's own words in an error of `kind`, or `ResourcesError` if memory ran out."""
    if _OUT_OF_WORKSPACE.search(str(detail)):
        kind, advice = ResourcesError, "free some memory or raise SLIMCAST_WORKSPACE_MIB"
    elif OUT_OF_MEMORY.search(str(detail)):
        kind, advice = ResourcesError, "free some memory and try again"
    return kind(f"{what} ({brief(detail)}); {advice}.")
