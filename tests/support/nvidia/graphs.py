"""What the stand-ins need to know about an ONNX graph."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession, SessionOptions  # the real ones, taken before any pretence

# Only the schema: importing all of onnx would cost each of many child processes over a second.
_SCHEMA = runpy.run_path(str(Path(find_spec("onnx").origin).with_name("onnx_ml_pb2.py")))
parse = _SCHEMA["ModelProto"].FromString
_FLOAT, _FLOAT16 = _SCHEMA["TensorProto"].FLOAT, _SCHEMA["TensorProto"].FLOAT16


def cpu_session(data):
    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return InferenceSession(data, options, providers=["CPUExecutionProvider"])


def is_runtime_check(model):
    """Whether this is the client's own convolution, which the faults of a release must spare."""
    return model.graph.name == "check"


def tensor_types(model):
    """numpy's name for the type of every tensor."""
    exposed = parse(model.SerializeToString())
    graph = exposed.graph
    names = {name for node in graph.node for name in (*node.input, *node.output) if name}
    for name in names - {value.name for value in graph.output}:
        graph.output.add(name=name)
    outputs = cpu_session(exposed.SerializeToString()).get_outputs()
    kinds = {value.name: value.type[len("tensor(") : -1] for value in outputs}
    return {name: "float32" if kind == "float" else kind for name, kind in kinds.items()}


def sizes(value):
    return [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim]


def sized_by_data(model):
    tensors = set()
    for node in model.graph.node:
        if node.op_type in ("NonZero", "NonMaxSuppression") or tensors.intersection(node.input):
            tensors.update(node.output)
    return tensors


def dynamic_partition_inputs(model):
    """The tensors of unknown size that enter the parts of the graph that the provider takes.

    It leaves NonZero and the operators of other domains to CUDA.
    """
    graph = model.graph
    entering = {value.name for value in graph.input if -1 in sizes(value)}
    dynamic, taken = entering | sized_by_data(model), set()
    for node in graph.node:
        if dynamic.intersection(node.input):
            dynamic.update(node.output)
        if node.domain or node.op_type == "NonZero":
            entering.update(node.output)
        else:
            taken.update(node.input)
    return entering & dynamic & taken


def overflow_as_fp16(model, names):
    """Make these FP32 tensors infinite wherever they pass 2**16."""
    graph = model.graph
    graph.initializer.add(name="/lift", data_type=_FLOAT, float_data=[2.0**112])
    for node in [node for node in graph.node if node.output[0] in names]:
        name, node.output[0] = node.output[0], f"{node.output[0]}/exact"
        graph.node.add(op_type="Mul", input=[f"{name}/exact", "/lift"], output=[f"{name}/lifted"])
        graph.node.add(op_type="Div", input=[f"{name}/lifted", "/lift"], output=[name])


def read_instance_norm_weights_as_fp32(model):
    """Garble FP16 scales and biases, as TensorRT 8's parser does by taking their bytes for FP32."""
    norms = [node for node in model.graph.node if node.op_type == "InstanceNormalization"]
    names = {name for node in norms for name in node.input[1:]}
    for tensor in model.graph.initializer:
        if tensor.name in names and tensor.data_type == _FLOAT16:
            data = tensor.raw_data or np.array(tensor.int32_data, np.uint16).tobytes()
            misread = np.frombuffer(data + bytes(len(data)), np.float32)  # it reads past the end
            tensor.ClearField("int32_data")
            tensor.raw_data = misread.clip(-65504, 65504).astype(np.float16).tobytes()
