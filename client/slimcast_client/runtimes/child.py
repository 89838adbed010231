"""Work done in a child process, so that a crash or a want of memory ends only the child."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Iterator, Type, TypeVar

import msgspec

from slimcast_client.runtimes.errors import ReleaseRejectedError, ResourcesError, explain
from slimcast_codec.errors import SlimcastError

Reply = TypeVar("Reply")

TIME_LIMIT_SECONDS = 2 * 3600  # an engine can take a small Jetson tens of minutes
_PR_SET_PDEATHSIG = 1
_FIRST_TO_BE_KILLED = "1000"  # the highest oom_score_adj
# The child finds its modules where the parent does, and not in the working directory.
_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def in_child(job: str, reply: Type[Reply], **arguments: Any) -> Iterator[Reply]:
    """Run the generator `job` ("module:function") to its end, then yield what it yielded.

    If the child died, that is raised after its last reply: `ResourcesError` when it was killed
    from outside, and `ReleaseRejectedError` when it crashed.
    """
    request = json.dumps([os.getpid(), job, arguments]).encode()
    try:
        child = subprocess.run(
            [sys.executable, "-c", _BOOT, *sys.path],
            input=request,
            capture_output=True,
            timeout=TIME_LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        yield from _replies(error.stdout or b"", reply)
        raise ResourcesError(
            f"The runtime was stopped after {error.timeout:.0f} seconds without an answer; "
            "try again when the device is less busy."
        ) from error
    except OSError as error:
        raise ResourcesError(
            f"No process could be started for the runtime ({error}); free some memory."
        ) from error
    yield from _replies(child.stdout, reply)
    if child.returncode:
        raise _cause_of_death(child.returncode, child.stderr.decode(errors="replace"))


def _replies(output: bytes, reply: Type[Reply]) -> Iterator[Reply]:
    whole_lines = output.split(b"\n")[:-1]
    return (msgspec.convert(json.loads(line), reply) for line in whole_lines)


def _cause_of_death(code: int, log: str) -> SlimcastError:
    if code == -signal.SIGKILL:
        return ResourcesError(
            "The runtime was killed, most likely because memory ran out; "
            "free some memory or add swap, and try again."
        )
    if -code in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        return ResourcesError("The runtime was told to stop before it had finished; try again.")
    ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    detail = ": ".join([str(ending), *log.strip().splitlines()[-1:]])
    return explain(
        ReleaseRejectedError, "The runtime crashed", detail, "try another runtime or release"
    )


def serve() -> None:
    """Run the job that `in_child` sent, and print its replies. This is the child's main."""
    parent, job, arguments = json.load(sys.stdin)
    _become_expendable(parent)
    module, function = job.split(":")
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # the runtimes print to stdout
        for reply in getattr(import_module(module), function)(**arguments):
            print(json.dumps(msgspec.to_builtins(reply)), file=replies, flush=True)
    os._exit(0)  # the work is done, and GPU libraries are known to crash while they unload


def _become_expendable(parent: int) -> None:
    """Make this process the first to be killed when memory runs out, and end with its parent."""
    if sys.platform == "linux":
        with suppress(OSError):  # some containers mount /proc read-only
            Path("/proc/self/oom_score_adj").write_text(_FIRST_TO_BE_KILLED)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            sys.exit("The parent has already gone.")
