"""Inference with a built engine."""

from __future__ import annotations

import math
import threading
from typing import Any, Mapping

import numpy as np
from numpy.typing import NDArray

from slimcast_client.runtimes.engines.options import EngineOptions
from slimcast_client.runtimes.errors import (
    InferenceError,
    ReleaseRejectedError,
    ResourcesError,
    StaleEngineError,
)
from slimcast_client.runtimes.feeds import convert
from slimcast_client.runtimes.interface import Tensors
from slimcast_client.runtimes.native.bindings import LOGGER, trt
from slimcast_client.runtimes.native.memory import Buffer, Stream
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.description import Description

# By name, since 8.x has no INT64. `trt.nptype` fails in 8.5 with numpy 1.24.
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}


class TensorRtSession:
    """A loaded engine. Calls take turns, because they share a context, a stream and buffers."""

    def __init__(self, plan: bytes, description: Description, options: EngineOptions) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._runtime = trt.Runtime(LOGGER)  # it must outlive the engine, and that the context
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise LOGGER.failure(StaleEngineError, "refuses the engine", "it must be built again")
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise LOGGER.failure(ResourcesError, "cannot start the engine", "free some memory")
        self._stream = Stream()
        self._inputs = {port.name: self._dtype(port.name) for port in description.inputs}
        self._outputs = {port.name: self._dtype(port.name) for port in description.outputs}
        self._declared = {port.name: port.dtype for port in description.outputs}
        self._buffers = {name: Buffer() for name in (*self._inputs, *self._outputs)}
        self._allocator = _Allocator(self._buffers)
        self._with_allocator: set[str] = set()

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> Tensors:
        self._options.require_within_profiles(feeds)
        with self._lock:
            if self._context is None:
                raise InferenceError("The model has been closed; load it again.")
            for name in self._inputs:
                self._bind_input(name, feeds[name])
            shapes = {name: self._bind_output(name) for name in self._outputs}
            self._allocator.shapes, self._allocator.error = shapes, None
            self._require(self._context.execute_async_v3(int(self._stream.cuda)))
            views = {
                name: self._buffers[name].download(shapes[name], dtype, self._stream)
                for name, dtype in self._outputs.items()
            }
            self._stream.wait()
            return {name: view.astype(self._declared[name]) for name, view in views.items()}

    def close(self) -> None:
        with self._lock:
            self._context = self._engine = self._runtime = None
            for buffer in self._buffers.values():
                buffer.close()
            self._stream.close()

    def _dtype(self, name: str) -> np.dtype[Any]:
        """Return the tensor's type in the engine, which can be narrower than in the model."""
        kind = self._engine.get_tensor_dtype(name).name
        if kind not in _DTYPES:
            raise ReleaseRejectedError(f"numpy has no {kind} for {name!r}; export it as FP32.")
        return np.dtype(_DTYPES[kind])

    def _bind_input(self, name: str, array: NDArray[Any]) -> None:
        if array.dtype != self._inputs[name]:
            array = convert(name, array, self._inputs[name])
        self._require(self._context.set_input_shape(name, array.shape))
        address = self._buffers[name].upload(array, self._stream)
        self._require(self._context.set_tensor_address(name, address))

    def _bind_output(self, name: str) -> tuple[int, ...]:
        shape = tuple(self._context.get_tensor_shape(name))
        if -1 not in shape:
            address = self._buffers[name].reserve(math.prod(shape) * self._outputs[name].itemsize)
            self._require(self._context.set_tensor_address(name, address))
        elif name not in self._with_allocator:
            # Only once, because the binding keeps a reference for every call, and so would leak.
            self._require(self._context.set_output_allocator(name, self._allocator))
            self._with_allocator.add(name)
        return shape

    def _require(self, succeeded: bool) -> None:
        if not succeeded:
            error, self._allocator.error = self._allocator.error, None
            raise error or LOGGER.failure(InferenceError, "failed", "check the inputs' sizes")


class _Allocator(trt.IOutputAllocator):  # type: ignore[misc]
    """Memory for the outputs whose size depends on the data, as after NMS."""

    def __init__(self, buffers: Mapping[str, Buffer]) -> None:
        trt.IOutputAllocator.__init__(self)
        self._buffers = buffers
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.error: SlimcastError | None = None

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        try:
            return self._buffers[tensor_name].reserve(size)
        except SlimcastError as error:  # TensorRT would swallow it
            self.error = error
            return 0

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Any) -> None:
        self.shapes[tensor_name] = tuple(shape)
