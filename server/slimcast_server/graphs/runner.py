"""Running a model in ONNX Runtime, to read any of its tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from slimcast_client.runtimes.onnx_runtime import keep_integers_exact
from slimcast_server.errors import ModelError, UnloadableError
from slimcast_server.graphs.metadata import INT8_KEY

Tensors = Mapping[str, NDArray[Any]]
_FATAL_ONLY = 4  # every failure also arrives as an exception


class Runner:
    """Runs a model on the CPU, for the tensors in `names`. It keeps its own copy of `model`."""

    def __init__(self, model: onnx.ModelProto, names: Sequence[str], optimise: bool = True) -> None:
        self._names = list(dict.fromkeys(names))
        # Protobuf merges messages that are laid end to end, so the model need not be copied.
        extra, listed = onnx.ModelProto(), {value.name for value in model.graph.output}
        extra.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in self._names if name not in listed
        )
        self._session = open_session(
            model.SerializeToString() + extra.SerializeToString(),
            optimise,
            any(each.key == INT8_KEY for each in model.metadata_props),
        )

    def types(self) -> dict[str, str]:
        """Return the type of each input and result, such as "tensor(float)"."""
        return {v.name: v.type for v in (*self._session.get_inputs(), *self._session.get_outputs())}

    def __call__(self, feed: Tensors) -> dict[str, NDArray[Any]]:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in feed.items())
        with _explained(
            ModelError, f"run the model on {shapes}", "give samples that the model accepts"
        ):
            return dict(zip(self._names, self._session.run(self._names, dict(feed)), strict=False))


def open_session(model: bytes | str, optimise: bool = True, int8: bool = False) -> Any:
    """Load a serialised model, or the file at a path. This is the server's only set-up."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Spinning threads would take the cores from numpy between runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if int8:
        keep_integers_exact(options)
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the graph's own order
    with _explained(UnloadableError, "load the model", "check it with onnx.checker"):
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@contextmanager
def _explained(kind: type[ModelError], action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = " ".join(str(error).split()).rpartition(" : ")[2].rstrip(".")
        raise kind(f"ONNX Runtime cannot {action} ({cause}); {advice}.") from error
