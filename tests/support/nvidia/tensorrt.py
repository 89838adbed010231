"""TensorRT's Python package, with only the names that the client uses, per version.

`.ci/tensorrt-bindings` checks each public name and annotated signature against the real bindings.
As there, a failure is a False or a None, with the reason in the log. Which graphs parse and build
is left to the real builder (`trials.py`), except for plugins and TensorRT 8's ways.
"""

from __future__ import annotations

import enum as _enum
import json as _json
import os as _os
import signal as _signal
import time as _time
from pathlib import Path as _Path

import numpy as _np

from tests.support.nvidia import Machine as _Machine
from tests.support.nvidia import cudart as _cuda
from tests.support.nvidia import graphs as _graphs
from tests.support.nvidia.strict import binding as _binding
from tests.support.nvidia.strict import typed as _typed

_machine = _Machine()
__version__ = _machine.settings["tensorrt"]
_VERSION = tuple(map(int, __version__.split(".")[:2]))
_MAJOR = _VERSION[0]
_KINDS = {name: name.upper() for name in ("int8", "uint8", "int32", "int64", "bool")}
_KINDS.update(float32="FLOAT", float16="HALF", int64="INT32" if _MAJOR == 8 else "INT64")
_LAYER_TYPES = {"QuantizeLinear": "QUANTIZE", "DequantizeLinear": "DEQUANTIZE"}
_LAYER_TYPES.update(Relu="ACTIVATION", Add="ELEMENTWISE", Mul="ELEMENTWISE", MaxPool="POOLING")
_NUMPY = {"FLOAT": "float32", "HALF": "float16"}
_TACTIC_SKIPPED = (
    "Tactic Device request: 538MB Available: 166MB. Device memory is insufficient to use tactic."
)
_NO_KERNEL = "Internal Error (Could not find any implementation for node Conv_0"
_BUILD_ERRORS = {
    "build lacks memory": "Error Code 2: OutOfMemory (no further information)",
    "build lacks workspace": f"Error Code 4: {_NO_KERNEL} due to insufficient workspace.)",
    "a layer has no kernel": f"Error Code 10: {_NO_KERNEL}.)",
    "network is invalid": "Error Code 4: Internal Error (Network validation failed.)",
}

DataType = _enum.Enum("DataType", sorted(set(_KINDS.values())))
MemoryPoolType = _enum.Enum("MemoryPoolType", "WORKSPACE")
if _MAJOR == 8:
    NetworkDefinitionCreationFlag = _enum.IntEnum("Flag", {"EXPLICIT_BATCH": 0})
    BuilderFlag = _enum.Enum("BuilderFlag", "FP16 INT8 OBEY_PRECISION_CONSTRAINTS")
    LayerType = _enum.Enum(
        "LayerType",
        "QUANTIZE DEQUANTIZE IDENTITY ACTIVATION CONCATENATION "
        "ELEMENTWISE POOLING RESIZE SHUFFLE SLICE",
    )
elif _MAJOR == 10:
    NetworkDefinitionCreationFlag = _enum.IntEnum("Flag", {"STRONGLY_TYPED": 1})


class ILogger:
    Severity = _enum.Enum("Severity", "INTERNAL_ERROR ERROR WARNING")

    def _fail(self, message, result=None):
        self.log(self.Severity.WARNING, "Nothing to worry about.")
        self.log(self.Severity.ERROR, message)
        return result


class IOutputAllocator:
    pass


@_typed
def init_libnvinfer_plugins(logger: ILogger, namespace: str):
    return True


@_binding
class ITensor:
    name = dtype = is_shape_tensor = None

    def __init__(self, name, kind):
        self.name, self.dtype = name, DataType[_KINDS[kind]]


if _MAJOR == 8:

    @_binding
    class ILayer:
        type = precision = num_inputs = num_outputs = None

        def __init__(self, node, types):
            self._inputs = [ITensor(name, types[name]) if name else None for name in node.input]
            self._outputs = [ITensor(name, types[name]) for name in node.output]
            self._output_types = {}
            self.num_inputs, self.num_outputs = len(node.input), len(node.output)
            self.type = LayerType[_LAYER_TYPES.get(node.op_type, "IDENTITY")]

        def get_input(self, index: int):
            return self._inputs[index]

        def get_output(self, index: int):
            return self._outputs[index]

        def set_output_type(self, index: int, dtype: DataType):
            self._output_types[index] = dtype


@_binding
class INetworkDefinition:
    num_inputs = 0

    def get_input(self, index: int):
        name = self._model.graph.input[index].name
        return ITensor(name, self._types[name])

    if _MAJOR == 8:
        num_layers = property(lambda self: len(self._layers))

        def get_layer(self, index: int):
            return self._layers[index]


@_binding
class ParserError:
    def desc(self):
        return "Plugin not found, are the plugin name, version, and namespace correct?"

    def node(self):
        return self._index

    if _MAJOR > 8:

        def node_name(self):
            return self._node.name

        def node_operator(self):
            return self._node.op_type


@_binding
class OnnxParser:
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network: INetworkDefinition, logger: ILogger):
        self._network, self._errors = network, []

    def parse_from_file(self, model: str):
        network, parsed = self._network, _graphs.parse(_Path(model).read_bytes())
        assert _MAJOR > 8 or network._flags & 1, "it supports only explicit batch networks"
        self._errors = [
            (index, node)
            for index, node in enumerate(parsed.graph.node)
            if node.domain or (node.op_type == "LayerNormalization" and _VERSION < (8, 6))
        ]
        if self._errors:
            return False
        network._model, network._types = parsed, _graphs.tensor_types(parsed)
        network.num_inputs = len(parsed.graph.input)
        if _MAJOR == 8:
            _graphs.read_instance_norm_weights_as_fp32(parsed)
            network._layers = [ILayer(node, network._types) for node in parsed.graph.node]
        return True

    def get_error(self, index: int):
        error = ParserError()
        error._index, error._node = self._errors[index]
        return error


@_binding
class IOptimizationProfile:
    def set_shape(self, input: str, min: Dims, opt: Dims, max: Dims):  # noqa: F821
        if not all(a <= b <= c for a, b, c in zip(min, opt, max)):
            raise RuntimeError("Shape provided for opt is inconsistent with other shapes.")
        self._shapes[input] = [min, opt, max]


@_binding
class ITimingCache:
    def serialize(self):
        return memoryview(_json.dumps(self._contents).encode())


@_binding
class IBuilderConfig:
    def __init__(self):
        self._flags, self._shapes, self._workspace, self._cache = set(), {}, None, None

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int):
        self._workspace = pool_size

    def add_optimization_profile(self, profile: IOptimizationProfile):
        self._shapes = profile._shapes
        return 0

    def create_timing_cache(self, serialized_timing_cache: buffer):  # noqa: F821
        cache = ITimingCache()
        cache._contents = _json.loads(serialized_timing_cache or _json.dumps([_platform(), 0]))
        return cache

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool):
        suits = cache._contents[0] == _platform() and not (
            cache._contents[1] and _machine.has("timing cache is refused")
        )
        self._cache = cache if suits else None
        return suits

    if _MAJOR == 8:

        def set_flag(self, flag: BuilderFlag):
            self._flags.add(flag.name)


@_binding
class Builder:
    def __init__(self, logger: ILogger):
        self._logger = logger

    def create_network(self, flags: int):
        network = INetworkDefinition()
        network._flags = flags
        return network

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        profile = IOptimizationProfile()
        profile._shapes = {}
        return profile

    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig):
        model = network._model
        if not _graphs.is_runtime_check(model):
            _machine.record_build(
                runtime="tensorrt",
                flags=sorted(config._flags),
                strongly_typed=_MAJOR > 10 or bool(network._flags & 2),
                workspace=config._workspace,
                profiles=config._shapes,
                known_timings=config._cache._contents[1],
            )
        if problem := _suffer_faults(model, self._logger) or _contradiction(network, config):
            return self._logger._fail(problem)
        if "FP16" in config._flags:
            _graphs.overflow_as_fp16(model, _lowered_to_fp16(network, config))
        config._cache._contents[1] += 1
        header = _json.dumps([_platform(), config._shapes]).encode()
        return memoryview(header + b"\n" + model.SerializeToString())


def _platform():
    return f"{__version__} on {_machine.settings['gpu']}"


def _suffer_faults(model, logger):
    if _machine.has("every build crashes"):
        _os.kill(_os.getpid(), _signal.SIGSEGV)
    if _graphs.is_runtime_check(model):
        return None
    for fault, number in (("build is killed", "SIGKILL"), ("build crashes", "SIGSEGV")):
        if _machine.has(fault):
            _os.kill(_os.getpid(), _signal.Signals[number])
    if _machine.has("build hangs"):
        _time.sleep(120)
    if _machine.has("tactics lack memory"):
        logger.log(ILogger.Severity.WARNING, _TACTIC_SKIPPED)
    return next((error for fault, error in _BUILD_ERRORS.items() if _machine.has(fault)), None)


def _contradiction(network, config):
    for layer in network._layers if _MAJOR == 8 else ():
        if layer.type is LayerType.DEQUANTIZE and "INT8" not in config._flags:
            return "Int8 precision has been set for a layer, but int8 is not configured."
        if layer.type is LayerType.QUANTIZE and layer.precision is DataType.FLOAT:
            return "No implementation obeys the precision constraints of a quantising layer."
        if layer.get_output(0).dtype is DataType.HALF and "FP16" not in config._flags:
            return "fp16 precision has been set for a layer, but fp16 is not configured."
    return None


def _lowered_to_fp16(network, config):
    obeys = "OBEY_PRECISION_CONSTRAINTS" in config._flags
    return {
        layer.get_output(0).name
        for layer in network._layers
        if layer.get_output(0).dtype is DataType.FLOAT
        and not (obeys and layer.precision is layer._output_types.get(0) is DataType.FLOAT)
    }


@_binding
class Runtime:
    def __init__(self, logger: ILogger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine: buffer):  # noqa: F821
        header, _, data = bytes(serialized_engine).partition(b"\n")
        platform, shapes = _json.loads(header)
        if platform != _platform() or len(_machine.builds) < _machine.settings.get(
            "refuse_until_builds", 0
        ):
            return self._logger._fail("The engine plan file is not compatible with this version.")
        engine = ICudaEngine()
        engine._logger, engine._shapes, engine._data = self._logger, shapes, data
        engine._model = _graphs.parse(data)
        engine._types = _graphs.tensor_types(engine._model)
        return engine


@_binding
class ICudaEngine:
    def get_tensor_dtype(self, name: str):
        return DataType[_KINDS[self._types[name]]]

    def create_execution_context(self):
        if _machine.has("GPU memory is full"):
            return self._logger._fail("Cuda Runtime (out of memory)")
        return IExecutionContext(self)


@_binding
class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._fail = engine, engine._logger._fail
        self._session = _graphs.cpu_session(engine._data)
        self._inputs = {value.name: _graphs.sizes(value) for value in engine._model.graph.input}
        self._outputs = [value.name for value in engine._model.graph.output]
        self._sized_by_data = _graphs.sized_by_data(engine._model).intersection(self._outputs)
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        self._kept_alive = []  # pybind11's keep_alive adds an entry for each call

    def set_input_shape(self, name: str, shape: Dims):  # noqa: F821
        low, _, high = self._engine._shapes.get(name, [self._inputs[name]] * 3)
        if len(shape) != len(low) or not all(a <= b <= c for a, b, c in zip(low, shape, high)):
            return self._fail("Set dimension does not satisfy any optimization profiles.", False)
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name: str, memory: int):
        self._addresses[name] = memory
        return memory in _cuda._device

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator):
        self._allocators[name] = output_allocator
        self._kept_alive.append(output_allocator)
        return True

    def get_tensor_shape(self, name: str):
        outputs = self._compute(lambda name: _np.zeros(self._shapes[name]))
        return [-1] if outputs is None or name in self._sized_by_data else list(outputs[name].shape)

    def execute_async_v3(self, stream_handle: int):
        if self._compute(lambda name: _np.zeros(self._shapes[name])) is None:
            return self._fail("Shape calculation failed: dimensions are not conformable.", False)
        if {*self._inputs, *self._outputs} - {*self._addresses, *self._allocators}:
            return self._fail("Neither address or allocator is set for a tensor.", False)
        if not self._sized_by_data:
            _cuda._streams[stream_handle].append(self._execute)
            return True
        _cuda.cudaStreamSynchronize(stream_handle)
        return self._execute()

    def _dtype(self, name):
        kind = self._engine.get_tensor_dtype(name).name
        return _np.dtype(_NUMPY.get(kind, kind.lower()))

    def _compute(self, read):
        types = {name: self._engine._types[name] for name in self._inputs}
        try:
            outputs = self._session.run(None, {n: read(n).astype(t) for n, t in types.items()})
        except Exception:
            return None
        return dict(zip(self._outputs, outputs))

    def _read(self, name):
        memory = _cuda._device[self._addresses[name]]
        return _np.ndarray(self._shapes[name], self._dtype(name), memory)

    def _execute(self):
        wrong = _machine.has("wrong answers") and not _graphs.is_runtime_check(self._engine._model)
        for name, output in self._compute(self._read).items():
            output, address = (output + wrong).astype(self._dtype(name)), self._addresses.get(name)
            if allocator := self._allocators.get(name):
                request = (name, address or 0, output.nbytes, 256)
                if _MAJOR == 8:
                    address = allocator.reallocate_output(*request)
                else:
                    address = allocator.reallocate_output_async(*request, 0)
                if not address:
                    return self._fail("The output allocator returned nullptr.", False)
                allocator.notify_shape(name, list(output.shape))
            _np.ndarray(output.shape, output.dtype, _cuda._device[address])[...] = output
        return True
