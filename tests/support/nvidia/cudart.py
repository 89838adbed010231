"""cuda-python's runtime module. Its public names are checked against the real one's.

Addresses on the GPU cannot be read from the host, and work waits until its stream is synchronised.
"""

import ctypes as _ctypes
import enum as _enum
import itertools as _itertools

from tests.support.nvidia import Machine as _Machine

_device, _pinned, _streams = {}, {}, {}
_handles = _itertools.count(1)
_allocations = []

cudaStreamNonBlocking = 1


class cudaError_t(_enum.IntEnum):
    cudaSuccess = 0
    cudaErrorInvalidValue = 1
    cudaErrorMemoryAllocation = 2
    cudaErrorNoDevice = 100


class cudaMemcpyKind(_enum.IntEnum):
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2


class cudaDeviceProp:
    name, major, minor, multiProcessorCount = b"", 8, 7, 0


class cudaStream_t:
    def __init__(self):
        self._handle = next(_handles)

    def __int__(self):
        return self._handle


_OK = cudaError_t.cudaSuccess


def cudaGetDeviceProperties(device):
    if _Machine().has("no GPU"):
        return cudaError_t.cudaErrorNoDevice, None
    properties = cudaDeviceProp()
    properties.name = _Machine().settings["gpu"].encode()
    properties.multiProcessorCount = _Machine().settings["multiprocessors"]
    return _OK, properties


def cudaDriverGetVersion():
    return _OK, 12060


def cudaStreamCreateWithFlags(flags):
    stream = cudaStream_t()
    _streams[int(stream)] = []
    return _OK, stream


def cudaStreamSynchronize(stream):
    queue = _streams[int(stream)]
    while queue:
        queue.pop(0)()
    return (_OK,)


def cudaStreamDestroy(stream):
    del _streams[int(stream)]
    return (_OK,)


def cudaMalloc(size):
    if _Machine().has("GPU memory is full"):
        return cudaError_t.cudaErrorMemoryAllocation, None
    address = next(_handles) << 8 if size else 0
    _device[address] = bytearray(b"\xff" * size)
    _allocations.append(size)
    return _OK, address


def cudaMallocHost(size):
    memory = _ctypes.create_string_buffer(size)
    _pinned[_ctypes.addressof(memory)] = memory
    return _OK, _ctypes.addressof(memory)


def cudaFree(devPtr):
    del _device[devPtr]
    return (_OK,)


def cudaFreeHost(ptr):
    del _pinned[ptr]
    return (_OK,)


def cudaMemcpyAsync(dst, src, count, kind, stream):
    upward = kind is cudaMemcpyKind.cudaMemcpyHostToDevice
    target = (_device if upward else _pinned).get(dst)
    source = (_pinned if upward else _device).get(src)
    if target is None or source is None or count > min(len(target), len(source)):
        return (cudaError_t.cudaErrorInvalidValue,)
    _streams[int(stream)].append(lambda: target.__setitem__(slice(count), bytes(source[:count])))
    return (_OK,)
