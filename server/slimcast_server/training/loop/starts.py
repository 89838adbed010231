"""A torch model's layers as `pack` has rounded them, which is where training for a size starts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
from torch import Tensor, nn

from slimcast_codec.weights.quantised import Quantised
from slimcast_server.graphs import Floats, Layer
from slimcast_server.training.bases import BasisConv2d
from slimcast_server.training.models import Convolution

TOLERANCE = 1e-3  # of a layer's largest weight


@dataclass(frozen=True)
class Start:
    name: str  # of the layer, among the model's modules
    form: Quantised  # in the layer's own scale, with a row for each output
    bias_shift: Floats | None


def find_starts(
    model: nn.Module, forms: Mapping[Layer, Quantised], rebuilt: onnx.ModelProto
) -> Iterator[Start]:
    """An export keeps no names and folds batch norm, so a layer is known by its filters.

    A weight that is computed has no start.
    """
    tensors = {tensor.name: tensor for tensor in rebuilt.graph.initializer}
    left = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, Convolution | nn.Linear) and isinstance(weight_of(each), nn.Parameter)
    }
    for layer, form in forms.items():
        filters = layer.stored(layer.weights)
        if layer.role.inputs_first:
            filters, form = filters.swapaxes(0, 1), form.turned()
        for name, module in left.items():
            if (gains := _gains(module, filters)) is not None:
                shift = None
                if layer.bias_name and layer.bias is not None and module.bias is not None:
                    bias = onnx.numpy_helper.to_array(tensors[layer.bias_name])
                    shift = (bias - layer.bias) / gains
                steps = form.row_factors / gains
                yield Start(name, replace(form, row_factors=steps), shift)
                left = {n: m for n, m in left.items() if weight_of(m) is not weight_of(module)}
                break


def weight_of(layer: nn.Module) -> Tensor:
    """Return the tensor that a layer learns its weights in."""
    weight: Tensor = getattr(layer, "coefficients" if isinstance(layer, BasisConv2d) else "weight")
    return weight


def is_transposed(layer: nn.Module) -> bool:
    return bool(getattr(layer, "transposed", False))


def _gains(module: Convolution | nn.Linear, filters: Floats) -> Floats | None:
    """Return what each output's filter was scaled by, if `filters` are this layer's."""
    weight, side = module.weight, int(is_transposed(module))
    if (len(weight), weight.numel()) != (filters.shape[side], filters.size):
        return None
    wide = weight.detach().cpu().double().numpy()  # or a nearly dead filter's squares would vanish
    own = wide.reshape(len(weight), -1, filters.shape[2]).swapaxes(0, side)
    gains = (own * filters).sum((1, 2)) / np.maximum(np.square(own).sum((1, 2)), 1e-300)
    if np.abs(own * gains[:, None, None] - filters).max() > TOLERANCE * np.abs(filters).max():
        return None
    return np.asarray(np.where(gains == 0, 1, gains))
