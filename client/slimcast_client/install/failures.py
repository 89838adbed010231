"""Writing down why an update failed, for `status`, for reports, and so as not to repeat it."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from typing import Iterator, Optional

from msgspec.structs import replace

from slimcast_client.errors import AlteredError, DiskFullError
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.state import Fault
from slimcast_client.runtimes import FindsLessError, ReleaseRejectedError, ResourcesError
from slimcast_client.system.disk import NO_ROOM
from slimcast_codec.errors import PackageError, SlimcastError

# The failures that cost work. Others, such as a bad link, are not held against a release.
_FAULTS: dict[type[SlimcastError], Fault] = {
    PackageError: "release",
    ReleaseRejectedError: "release",
    DiskFullError: "resources",
    ResourcesError: "resources",
    AlteredError: "store",
}


@contextmanager
def counted_against(
    folder: ModelFolder, release: str, runtime: Optional[str] = None
) -> Iterator[None]:
    """Record the block's error as a failure of the release, on one `runtime` or on all."""
    try:
        with _naming_shortages(folder):
            yield
    except tuple(_FAULTS) as error:
        cause = _text(error)
        fault = next(fault for kind, fault in _FAULTS.items() if isinstance(error, kind))
        less = isinstance(error, FindsLessError)
        with suppress(OSError):
            folder.change(lambda state: state.failing(release, cause, fault, runtime, less))
            folder.clean_up()
        raise


@contextmanager
def noted_in(folder: ModelFolder, channel: Optional[str]) -> Iterator[None]:
    """Leave the block's error in the state, or clear the last one.

    A failure to move to another `channel`, which may be mistyped, is no failure of the model.
    """
    try:
        with _naming_shortages(folder):
            yield
            folder.change(lambda state: replace(state, error=None))
    except (SlimcastError, OSError) as error:
        cause = _text(error)
        with suppress(OSError):
            if channel is None or folder.state().channel in (None, channel):
                folder.change(lambda state: replace(state, error=cause))
        raise


@contextmanager
def _naming_shortages(folder: ModelFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise DiskFullError(
            f"The disk that holds {folder.device} is full; free some space and update again."
        ) from error
    except MemoryError as error:
        raise ResourcesError("Memory ran out; free some and update again.") from error


def _text(error: Exception) -> str:
    return str(error).encode(errors="replace").decode()  # a path in it may not be UTF-8
