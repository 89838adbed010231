"""Running a model in ONNX Runtime, to read any of its tensors."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from slimcast_client.system import saturates_int8
from slimcast_codec.packages.parallel import cores
from slimcast_server.errors import ModelError, UnloadableError
from slimcast_server.graphs.overflow.guarding import as_written
from slimcast_server.graphs.serialising import TensorEdit, save

Tensors = Mapping[str, NDArray[Any]]
# Figures that are reported come from the CPU. What only gathers statistics may run on a GPU.
Place = Literal["cpu", "one core", "gpu if any"]

_FATAL_ONLY = 4  # every failure also arrives as an exception
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# TF32 would blur the small errors that weighing measures, and a search is redone for each shape.
_CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}


class Runner:
    """Runs a model for the tensors in `names`, from any number of threads.

    It keeps its own copy of `model`, in whose tensors it first makes any `change`. Sums of
    integers are exact on every processor. FP32 initializers that are `lent` as arrays are not
    copied, which makes matrix products a little slower. A tensor in `shapes` comes as FP32 zeros
    that take no memory.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        names: Sequence[str],
        optimise: bool = True,
        place: Place = "cpu",
        change: TensorEdit | None = None,
        lent: Tensors | None = None,
        shapes: Sequence[str] = (),
    ) -> None:
        # They are fed as inputs, since the runtime may rewrite a constant under the same name.
        tensors = model.graph.initializer
        self._lent = {t.name: lent[t.name] for t in tensors if lent and t.name in lent}
        unlisted = self._lent.keys() - {value.name for value in model.graph.input}
        self._shapes = {name: f"shape of {name}" for name in shapes if name not in names}
        self._names = [*dict.fromkeys(names), *self._shapes.values()]
        model = as_written(model, unsigned=saturates_int8())
        listed = {value.name for value in model.graph.output}
        more = onnx.GraphProto(
            node=[helper.make_node("Shape", [x], [shape]) for x, shape in self._shapes.items()],
            input=[
                helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)
                for name, array in self._lent.items()
                if name in unlisted
            ],
            output=[onnx.ValueInfoProto(name=name) for name in self._names if name not in listed],
        )
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = save(model, more, Path(folder), change, self._lent)
            self._session = open_session(str(path), optimise, place)

    def types(self) -> dict[str, str]:
        """Return the type of each input and result, such as "tensor(float)"."""
        return {v.name: v.type for v in (*self._session.get_inputs(), *self._session.get_outputs())}

    def __call__(self, feed: Tensors) -> dict[str, NDArray[Any]]:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in feed.items())
        with _explained(
            ModelError, f"run the model on {shapes}", "give samples that the model accepts"
        ):
            results = self._session.run(self._names, {**feed, **self._lent})
        found = dict(zip(self._names, results, strict=False))
        for name, shape in self._shapes.items():
            found[name] = np.broadcast_to(np.float32(0), found.pop(shape))
        return found


def run_alone(
    node: onnx.NodeProto, constants: Tensors, rank: int, opset: int
) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Return a node as a function of its first input, which is FP32 and has this rank."""
    source, result = node.input[0], node.output[0]
    port = helper.make_tensor_value_info(source, onnx.TensorProto.FLOAT, [None] * rank)
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph([node], node.op_type, [port], [], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7)
    run = Runner(model, [result], place="one core")
    return lambda x: run({source: np.ascontiguousarray(x, np.float32)})[result]


def open_session(model: bytes | str, optimise: bool = True, place: Place = "cpu") -> Any:
    """Load a serialised model, or the file at a path. This is the server's only set-up."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Spinning threads would take the cores from numpy between runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if place == "one core":
        options.intra_op_num_threads = 1
    elif cores() != os.cpu_count():  # left alone, it would take cores that this process may not
        options.intra_op_num_threads = cores()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the graph's own order
    if place == "gpu if any" and _CUDA in onnxruntime.get_available_providers():
        with suppress(Exception):  # such as a GPU that is full: the CPU gives the same, later
            return onnxruntime.InferenceSession(model, options, [(_CUDA, _CUDA_OPTIONS), _CPU])
    with _explained(UnloadableError, "load the model", "check it with onnx.checker"):
        return onnxruntime.InferenceSession(model, options, providers=[_CPU])


@contextmanager
def _explained(kind: type[ModelError], action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = " ".join(str(error).split()).rpartition(" : ")[2].rstrip(".")
        raise kind(f"ONNX Runtime cannot {action} ({cause}); {advice}.") from error
