"""The errors that several of the server's rooms raise."""

import textwrap
from collections.abc import Iterable

from slimcast_codec.errors import SlimcastError


class ModelError(SlimcastError):
    """A model cannot be found, read, built, run, measured or exported."""


class UnloadableError(ModelError):
    """ONNX Runtime refuses the model."""


class SamplesError(SlimcastError):
    """The samples are too few, unreadable, or do not fit the model."""


class OptionError(SlimcastError):
    """An option is missing, or does not suit the model."""


class UsageError(OptionError):
    """Options are wrong whatever the model."""


class TargetError(SlimcastError):
    """No package meets the size or the drift that was asked for."""


def gist(error: BaseException) -> str:
    """Return the start of another library's message, short enough to sit inside a sentence."""
    return textwrap.shorten(str(error) or type(error).__name__, 200, placeholder="...").rstrip(".")


def some_of(items: Iterable[str], most: int) -> str:
    """List the first few of many, as in "a, b and 7 more"."""
    every = list(items)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more
