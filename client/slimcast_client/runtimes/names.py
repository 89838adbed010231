"""What the runtimes are called."""

from slimcast_client.runtimes.errors import RuntimeUnavailableError

FASTEST_FIRST = ("tensorrt", "ort-tensorrt", "cuda", "cpu")
WITH_ENGINES = ("tensorrt", "ort-tensorrt")
ENGINE_FILE = "model.engine"  # of the tensorrt runtime
RUNTIME_NAMES = ("auto", *FASTEST_FIRST)


def require_known(runtime: str) -> None:
    if runtime not in FASTEST_FIRST:
        raise RuntimeUnavailableError(
            f"There is no runtime called {runtime!r}; use one of {', '.join(FASTEST_FIRST)}."
        )
