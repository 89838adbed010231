"""Loading a model in a named runtime, in this process."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Callable, Iterator, Optional, Sequence

from slimcast_client.runtimes import onnx_runtime
from slimcast_client.runtimes.choice import Verdict
from slimcast_client.runtimes.engines.cache import open_engine
from slimcast_client.runtimes.errors import ResourcesError, brief
from slimcast_client.runtimes.interface import ModelFiles, Session
from slimcast_client.runtimes.onnx_runtime_tensorrt import ProviderCompiler
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages import selftest


def load(runtime: str, source: ModelFiles, *, may_build: bool = False) -> Session:
    """Load the model and pass its self-test, which also warms the runtime up.

    Without `may_build`, a runtime that has no sound engine raises `StaleEngineError`.
    """
    session = open_session(runtime, source, may_build=may_build)
    test = source.description.self_test
    with ExitStack() as on_failure:
        on_failure.callback(session.close)
        selftest.check(test, session.run(selftest.inputs(test)))
        on_failure.pop_all()
    return session


def open_session(runtime: str, source: ModelFiles, *, may_build: bool) -> Session:
    if runtime == "tensorrt":
        from slimcast_client.runtimes.native.compiler import NativeCompiler

        return open_engine(NativeCompiler(source), may_build=may_build)
    if runtime == "ort-tensorrt":
        return open_engine(ProviderCompiler(source), may_build=may_build)
    return onnx_runtime.open_session(runtime, source)


def try_first_installed(
    runtimes: Sequence[str], release: str, engines: str, cache: str
) -> Iterator[Verdict]:
    """Yield a verdict for each runtime, up to the first that is installed. This runs in a child.

    A runtime that has run may leave CUDA in a bad state, so the next needs a new process.
    """

    def attempt(runtime: str) -> None:
        source = ModelFiles.of(Path(release), Path(engines), Path(cache))
        load(runtime, source, may_build=True).close()

    for runtime in runtimes:
        verdict = try_runtime(runtime, attempt)
        yield verdict
        if verdict.outcome != "unavailable":
            return


def try_runtime(runtime: str, attempt: Callable[[str], Optional[str]]) -> Verdict:
    """Call `attempt` with the runtime's name, and return how that ended instead of raising.

    Any text that it returns is the reason of a verdict that has passed.
    """
    try:
        return Verdict(runtime, "passed", attempt(runtime) or "")
    except SlimcastError as error:
        return Verdict.of(runtime, error)
    except MemoryError:
        return Verdict.of(runtime, ResourcesError("Memory ran out; free some and try again."))
    except OSError as error:
        problem = f"The runtime cannot use its files ({brief(error)}); check the disk."
        return Verdict.of(runtime, ResourcesError(problem))
