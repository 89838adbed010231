"""Building an engine from the ONNX file, at the precision that the graph states."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from slimcast_client.runtimes.engines.options import EngineOptions
from slimcast_client.runtimes.errors import ReleaseRejectedError, explain
from slimcast_client.runtimes.interface import ModelFiles, Session
from slimcast_client.runtimes.names import ENGINE_FILE
from slimcast_client.runtimes.native.bindings import LOGGER, VERSION, trt
from slimcast_client.runtimes.native.memory import describe_gpu
from slimcast_client.runtimes.native.session import TensorRtSession

TIMINGS = "timing.cache"
_STRONGLY_TYPED = VERSION >= (10, 0)
_LIGHT_LAYERS = (
    "ACTIVATION",
    "CONCATENATION",
    "ELEMENTWISE",
    "POOLING",
    "RESIZE",
    "SHUFFLE",
    "SLICE",
)
_ADVICE = "use the cuda runtime, or export the model with operators that this TensorRT has"


class NativeCompiler:
    name = "tensorrt"

    def __init__(self, source: ModelFiles) -> None:
        self._gpu = describe_gpu()
        self.source = source
        self.options = EngineOptions.of(source)
        LOGGER.forget()
        trt.init_libnvinfer_plugins(LOGGER, "")  # 8.x needs them for some standard operators

    def platform(self) -> str:
        return f"TensorRT {trt.__version__}, {self._gpu}"

    def build(self, engine: Path, timings: Path) -> None:
        builder = trt.Builder(LOGGER)
        network = builder.create_network(_network_flags())
        parser = trt.OnnxParser(network, LOGGER)  # it owns the weights until the build is over
        _parse(parser, self.source.onnx)
        _refuse_shape_inputs(network)
        config = self._configure(builder)
        if not _STRONGLY_TYPED:
            _hold_to_the_graphs_types(network, config)
        timing_cache = _attach_timing_cache(config, timings / TIMINGS)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise LOGGER.failure(ReleaseRejectedError, "cannot build the engine", _ADVICE)
        (engine / ENGINE_FILE).write_bytes(plan)
        (timings / TIMINGS).write_bytes(timing_cache.serialize())

    def load(self, engine: Path) -> Session:
        return TensorRtSession(
            (engine / ENGINE_FILE).read_bytes(), self.source.description, self.options
        )

    def _configure(self, builder: Any) -> Any:
        config = builder.create_builder_config()
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.options.workspace_bytes)
        if self.options.profiles:
            shapes = builder.create_optimization_profile()
            for profile in self.options.profiles:
                shapes.set_shape(profile.name, profile.smallest, profile.usual, profile.largest)
            config.add_optimization_profile(shapes)
        return config


def _network_flags() -> int:
    if VERSION >= (11, 0):
        return 0  # every network is strongly typed
    if _STRONGLY_TYPED:
        return 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)


def _parse(parser: Any, onnx: Path) -> None:
    if not parser.parse_from_file(str(onnx)):
        detail = " ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        what = f"TensorRT {trt.__version__} cannot read the model"
        raise explain(ReleaseRejectedError, what, detail or "it gave no reason", _ADVICE)


def _refuse_shape_inputs(network: Any) -> None:
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise ReleaseRejectedError(
                f"The values of input {tensor.name!r} decide a tensor's shape, and TensorRT "
                "would need their range; use the cuda runtime, or make that input a constant."
            )


def _hold_to_the_graphs_types(network: Any, config: Any) -> None:
    """Make TensorRT 8 compute each layer in the type that the graph gives it.

    A precision must be allowed before a graph can use it, and TensorRT may then use it for any
    layer, so the FP32 layers are pinned.
    """
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    if any(layer.type == trt.LayerType.DEQUANTIZE for layer in layers):
        config.set_flag(trt.BuilderFlag.INT8)
    if not any(trt.DataType.HALF in _output_types(layer) for layer in layers):
        return
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    fused = _fused_into_int8(layers)
    for index, layer in enumerate(layers):
        if (
            _output_types(layer) == {trt.DataType.FLOAT}
            and _reads_fp32(layer)
            and index not in fused
        ):
            layer.precision = trt.DataType.FLOAT
            for output in range(layer.num_outputs):
                layer.set_output_type(output, trt.DataType.FLOAT)


def _fused_into_int8(layers: list[Any]) -> set[int]:
    """Find the layers that are FP32 in name only, and would leave INT8 if they were pinned.

    They quantise, or read what was dequantised, or are light ones that lead to a quantiser.
    """
    kinds = [layer.type.name for layer in layers]
    inputs = [{tensor.name for tensor in _inputs(layer)} for layer in layers]
    outputs = [{layer.get_output(i).name for i in range(layer.num_outputs)} for layer in layers]
    dequantised = {
        name for kind, names in zip(kinds, outputs) if kind == "DEQUANTIZE" for name in names
    }
    fused: set[int] = set()
    quantised: set[str] = set()
    for index, kind in reversed(list(enumerate(kinds))):
        if kind == "QUANTIZE" or (kind in _LIGHT_LAYERS and outputs[index] <= quantised):
            quantised |= inputs[index]
            fused.add(index)
        elif kind == "DEQUANTIZE" or inputs[index] & dequantised:
            fused.add(index)
    return fused


def _inputs(layer: Any) -> list[Any]:
    return [
        tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None
    ]


def _output_types(layer: Any) -> set[Any]:
    return {layer.get_output(index).dtype for index in range(layer.num_outputs)}


def _reads_fp32(layer: Any) -> bool:
    return any(tensor.dtype == trt.DataType.FLOAT for tensor in _inputs(layer))


def _attach_timing_cache(config: Any, path: Path) -> Any:
    cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if cache is None or not config.set_timing_cache(cache, False):
        LOGGER.forget()
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    return cache
