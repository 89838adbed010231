"""Building an engine from the ONNX file, at the precision that the graph states, without CUDA."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable

from slimcast_client.runtimes.engines.options import EngineOptions
from slimcast_client.runtimes.errors import ReleaseRejectedError, explain
from slimcast_client.runtimes.native.bindings import FOR_RTX, LOGGER, NAME, VERSION, plainly, trt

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
_NODES_NAMED = 3
_ADVICE = "use the cuda runtime, or export the model with operators that this TensorRT has"


def build_plan(onnx: Path, options: EngineOptions, timings: Path | None) -> Any:
    """Return the engine, as a buffer. `timings` is the file of a timing cache, which it updates."""
    LOGGER.forget()
    trt.init_libnvinfer_plugins(LOGGER, "")  # 8.x needs them for some standard operators
    builder = trt.Builder(LOGGER)
    network = builder.create_network(_network_flags())
    parser = trt.OnnxParser(network, LOGGER)  # it owns the weights until the build is over
    _parse(parser, onnx)
    _refuse_shape_inputs(network)
    config = _configure(builder, options)
    if not _STRONGLY_TYPED:
        _hold_to_the_graphs_types(network, config)
    timing_cache = _attach_timing_cache(config, timings) if timings else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise LOGGER.failure(ReleaseRejectedError, "cannot build the engine", _ADVICE)
    if timings and timing_cache is not None:
        timings.write_bytes(timing_cache.serialize())
    return plan


def _configure(builder: Any, options: EngineOptions) -> Any:
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_bytes)
    if options.profiles:
        shapes = builder.create_optimization_profile()
        for profile in options.profiles:
            shapes.set_shape(profile.name, profile.smallest, profile.usual, profile.largest)
        config.add_optimization_profile(shapes)
    if FOR_RTX:  # a trial reports each kernel's types
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    return config


def _network_flags() -> int:
    if VERSION >= (11, 0):
        return 0  # every network is strongly typed
    if _STRONGLY_TYPED:
        return 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)


def _parse(parser: Any, onnx: Path) -> None:
    if not parser.parse_from_file(str(onnx)):
        detail = _complaints(map(parser.get_error, range(parser.num_errors)))
        what = f"{NAME} cannot read the model"
        raise explain(ReleaseRejectedError, what, detail or "it gave no reason", _ADVICE)


def _complaints(errors: Iterable[Any]) -> str:
    """Say each of the parser's reasons once, after the nodes that it holds for.

    A reason seldom names its node, and for an operator that TensorRT lacks it is just "false".
    """
    nodes: dict[str, list[str]] = {}
    for error in errors:
        reason = plainly(error.desc())
        found = nodes.setdefault("not supported" if reason == "false" else reason, [])
        if error.node() >= 0:
            found.append(_node_of(error))
    return "; ".join(_some(found) + reason for reason, found in nodes.items())


def _node_of(error: Any) -> str:
    if VERSION < (10, 0):  # which knows only its place in the graph
        return f"node {error.node()}"
    return f"{error.node_operator()} node {error.node_name() or error.node()!r}"


def _some(nodes: list[str]) -> str:
    more = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
    return f"{', '.join(nodes[:_NODES_NAMED])}{more}: " if nodes else ""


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
