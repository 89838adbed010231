"""What a package's model computes in, as every command names it."""

from slimcast_codec.packages.description import Description
from slimcast_codec.packages.manifest import Manifest, Tensor

_INT8_FORMS = {None: "INT8", "cpu": "INT8 for a CPU", "tensorrt": "INT8 for TensorRT"}


def precision_name(manifest: Manifest) -> str:
    """Return "FP32", "FP16", or a name such as "INT8 for TensorRT, the rest FP16"."""
    described, floats = manifest.description, manifest.description.precision.upper()
    layers = (tensor for tensor in manifest.tensors if len(tensor.shape) > 1)
    if described.int8 or any(layer_precision(each, described) == "int8" for each in layers):
        return f"{_INT8_FORMS[described.int8]}, the rest {floats}"
    return floats


def layer_precision(weights: Tensor, described: Description) -> str:
    """Return "fp32", "fp16" or "int8"."""
    if weights.dtype in ("int8", "uint8") or weights.name in described.int8_layers:
        return "int8"
    return "fp16" if weights.dtype == "float16" and described.precision == "fp16" else "fp32"
