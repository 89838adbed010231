"""The CUDA calls that inference needs: a stream, and buffers with a pinned twin on the host."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any, Callable

import numpy as np
from numpy.typing import NDArray

from slimcast_client.runtimes.errors import (
    InferenceError,
    ResourcesError,
    RuntimeUnavailableError,
    brief,
)

try:
    try:
        from cuda.bindings import runtime as cudart
    except ImportError:
        from cuda import cudart  # its name in the releases that JetPack 5 and 6.0 can use
except ImportError as error:
    raise RuntimeUnavailableError(
        f"cuda-python cannot be imported ({brief(error)}); install Slimcast's [tensorrt] extra."
    ) from error


def describe_gpu() -> str:
    """Return what ties an engine to this GPU. All Orins share a name and a capability."""
    try:
        gpu = _checked(cudart.cudaGetDeviceProperties(0))
        driver = _checked(cudart.cudaDriverGetVersion())
    except (InferenceError, RuntimeError) as error:  # RuntimeError: there is no driver to load
        raise RuntimeUnavailableError(
            f"CUDA finds no usable GPU ({brief(error)}); run `slimcast-device doctor`."
        ) from error
    return (
        f"{gpu.name!r}, capability {gpu.major}.{gpu.minor}, "
        f"{gpu.multiProcessorCount} multiprocessors, driver {driver}"
    )


class Stream:
    def __init__(self) -> None:
        # Non-blocking, so that it does not wait for the application's own work on the GPU.
        self.cuda = _checked(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        self.close = _when_collected(self, cudart.cudaStreamDestroy, self.cuda)

    def wait(self) -> None:
        _checked(cudart.cudaStreamSynchronize(self.cuda))


class Buffer:
    """Memory for one tensor. It is reused between calls, and grows when it has to."""

    def __init__(self) -> None:
        self._capacity = 0
        self._device = self._host = 0
        self._frees: list[Callable[[], object]] = []

    def reserve(self, size: int) -> int:
        """Return the address on the GPU of at least `size` bytes. Growing loses the contents."""
        size = max(size, 1)  # TensorRT wants an address even for an empty tensor
        if size > self._capacity:
            self.close()
            self._device = int(_checked(cudart.cudaMalloc(size)))
            self._frees.append(_when_collected(self, cudart.cudaFree, self._device))
            self._host = int(_checked(cudart.cudaMallocHost(size)))
            self._frees.append(_when_collected(self, cudart.cudaFreeHost, self._host))
            self._capacity = size
        return self._device

    def upload(self, array: NDArray[Any], stream: Stream) -> int:
        address = self.reserve(array.nbytes)
        np.copyto(self._on_host(array.shape, array.dtype), array)
        direction = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        _checked(cudart.cudaMemcpyAsync(address, self._host, array.nbytes, direction, stream.cuda))
        return address

    def download(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: Stream
    ) -> NDArray[Any]:
        """Return a view that is filled once the stream is done, and valid until the next call."""
        view = self._on_host(shape, dtype)
        direction = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _checked(
            cudart.cudaMemcpyAsync(self._host, self._device, view.nbytes, direction, stream.cuda)
        )
        return view

    def close(self) -> None:
        self._capacity = 0
        while self._frees:
            self._frees.pop()()

    def _on_host(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        pinned = (ctypes.c_byte * self._capacity).from_address(self._host)
        return np.ndarray(shape, dtype, memoryview(pinned))


def _when_collected(
    owner: object, free: Callable[[Any], object], handle: object
) -> Callable[[], object]:
    """Return a function that frees `handle` once. It also runs when `owner` is collected.

    It does not run at exit, when another thread may still be using the handle.
    """
    finalizer = weakref.finalize(owner, free, handle)
    finalizer.atexit = False
    return finalizer


def _checked(returned: tuple[Any, ...]) -> Any:
    """Return the result of a cuda-python call, or raise if the status before it is a failure."""
    status = returned[0]
    if status == cudart.cudaError_t.cudaErrorMemoryAllocation:
        raise ResourcesError("The GPU is out of memory; free some and try again.")
    if status != cudart.cudaError_t.cudaSuccess:
        raise InferenceError(f"CUDA failed with {status.name}; restart the process.")
    return returned[-1]
