"""timm's pretrained ResNet-18 as an ONNX model, written straight from its weights."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from slimcast_codec.errors import SlimcastError
from slimcast_server.errors import gist
from slimcast_server.graphs import Floats, Notes, write_notes

MODEL = "timm/resnet18.a1_in1k"
NAMED_MODEL = "microsoft/resnet-50"  # whose settings name ImageNet's classes, as timm's do not
SIDE = 224


def pretrained() -> tuple[dict[str, Floats], list[str]]:
    """Return the weights and the class names. They are fetched once, and then cached."""
    try:
        weights = hf_hub_download(MODEL, "model.safetensors")
        settings = hf_hub_download(NAMED_MODEL, "config.json")
    except Exception as error:  # those of the hub's HTTP library share no base class with its own
        raise SlimcastError(
            f"The demo cannot fetch {MODEL} from huggingface.co ({gist(error)}); check the "
            "connection."
        ) from error
    labels = json.loads(Path(settings).read_bytes())["id2label"]
    return load_file(weights), [labels[str(i)].partition(",")[0] for i in range(len(labels))]


def resnet(
    weights: Mapping[str, Floats], class_names: Sequence[str], side: int = SIDE
) -> onnx.ModelProto:
    """Build a ResNet of basic blocks, from weights that are named as timm and torchvision do."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def layer(x: str, conv: str, norm: str, stride: int = 1) -> str:
        pads = [weights[f"{conv}.weight"].shape[2] // 2] * 4
        x = add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=pads)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", layer("image", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({name.partition(".conv1")[0] for name in weights if ".conv1" in name}):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = add("Relu", layer(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = layer(y, f"{block}.conv2", f"{block}.bn2")
        if stride > 1:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = add("Relu", add("Add", x, y))
    add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    nodes[-1].output[0] = "scores"

    read = (name for node in nodes for name in node.input if name in weights)
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, side, side])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", len(class_names)])],
        [numpy_helper.from_array(weights[name], name) for name in read],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    write_notes(model, Notes(class_names=tuple(class_names), task="classifier"))
    return model
