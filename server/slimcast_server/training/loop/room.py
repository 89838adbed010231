"""Which weights the codec rounds, and how many bytes a ratio leaves for their integers."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from torch import Tensor, nn

from slimcast_codec import frames
from slimcast_server.errors import TargetError
from slimcast_server.graphs import MIN_WEIGHTS, find_layers, fold, kernel_taps
from slimcast_server.training.bases import BasisConv2d
from slimcast_server.training.models import Convolution

# What a package takes beside its graph and its integers: for its description and self-test, for
# a layer's entry and frames, for a row's factor and bias, and for an entry of a basis.
FIXED_BYTES, LAYER_BYTES, ROW_BYTES, BASIS_BYTES = 1000, 70, 3.1, 2
LEAST_BITS = 0.25  # a weight, on average


@dataclass(frozen=True)
class Coded:
    name: str
    layer: Convolution | nn.Linear

    @property
    def path(self) -> str:
        """Of `tensor`, among the model's parameters."""
        kind = "coefficients" if isinstance(self.layer, BasisConv2d) else "weight"
        return f"{self.name}.{kind}".lstrip(".")

    @property
    def tensor(self) -> Tensor:
        return self.layer.get_parameter(self.path.rpartition(".")[2])

    @property
    def grid(self) -> Tensor:
        """`tensor` as (outputs, inputs, taps or bases)."""
        tensor = self.tensor
        if isinstance(self.layer, BasisConv2d):
            return tensor
        tensor = tensor.transpose(0, 1) if self._is_turned else tensor
        return tensor.reshape(len(tensor), -1, kernel_taps(tensor.shape))

    def as_tensor(self, grid: Tensor) -> Tensor:
        """Undo `grid`."""
        if self._is_turned:
            return grid.view(self.tensor.transpose(0, 1).shape).transpose(0, 1)
        return grid.view(self.tensor.shape)

    @property
    def _is_turned(self) -> bool:
        return bool(getattr(self.layer, "transposed", False) and self.layer.groups == 1)

    def kernels(self, mixes: Tensor) -> Tensor:
        """Turn mixes of the grid's last axis into mixes of the taps."""
        return mixes @ self.layer.bases.flatten(1) if isinstance(self.layer, BasisConv2d) else mixes


def coded_layers(model: nn.Module) -> list[Coded]:
    """A weight that is computed, or that an earlier layer shares, is not among them."""
    kinds, own = Convolution | nn.Linear, dict(model.named_parameters())
    layers = (Coded(name, each) for name, each in model.named_modules() if isinstance(each, kinds))
    return [x for x in layers if x.path in own and x.layer.weight.numel() >= MIN_WEIGHTS]


def room_for(
    model: nn.Module, exported: onnx.ModelProto, class_names: Sequence[str], ratio: float
) -> float:
    """Return the bytes for the integers, in a package `ratio` times smaller than `exported`."""
    coded, graph = coded_layers(model), fold(exported)
    if not coded:
        raise TargetError(f"No layer has {MIN_WEIGHTS} weights to round; leave out --ratio.")
    layers = find_layers(graph)
    rounded = {name for layer in layers for name in (layer.name, layer.bias_name)}
    for tensor in graph.graph.initializer:
        if tensor.name in rounded:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims))
    # `pack` rounds the weights of other operators itself, to about a byte each.
    others = sum(x.weights.size for x in layers) - sum(x.layer.weight.numel() for x in coded)
    names = ",".join(class_names).encode()  # in the graph, and in the description
    texts = (graph.SerializeToString(), names, names)
    rest: float = FIXED_BYTES + max(others, 0) + sum(len(frames.compress([t], 19)) for t in texts)
    for each in coded:
        rows, columns, bases = each.grid.shape
        taps = each.layer.weight.numel() // (rows * columns)
        rest += LAYER_BYTES + ROW_BYTES * rows + BASIS_BYTES * bases * taps
    whole, least = exported.ByteSize(), LEAST_BITS / 8 * sum(x.tensor.numel() for x in coded)
    if whole / ratio - rest < least:
        most = whole / (rest + least)
        raise TargetError(f"At --ratio {ratio:g} no bits are left; ask for well under {most:.0f}.")
    return float(whole / ratio - rest)
