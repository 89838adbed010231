"""What can go wrong in training."""

from slimcast_codec.errors import SlimcastError


class BasesError(SlimcastError):
    """The bases asked for do not fit a layer, or would save nothing."""


class DataError(SlimcastError):
    """The images cannot be trained on as they are."""


class RunError(SlimcastError):
    """A run folder cannot be read, or writing to it would lose something."""


class TrainingError(SlimcastError):
    """The loop cannot start or go on."""
