"""Layers that take on other widths, and what a run keeps so that a pruned model can be rebuilt."""

from collections.abc import Mapping

from msgspec import Struct
from torch import Tensor, nn

from slimcast_server.training.models.padded_sums import with_padded_sums
from slimcast_server.training.models.pieces import Split
from slimcast_server.training.models.weights import Weights

Convolution = nn.modules.conv._ConvNd


class Pruning(Struct, frozen=True):
    """How a model differs from its source. The rest is in the shapes of its weights."""

    widths_before: dict[str, int]  # by layer name, as are the groups
    groups: dict[str, int]  # of the convolutions and norms that have several
    padded_sums: bool


def widths(model: nn.Module) -> dict[str, int]:
    """The outputs of every convolution and fully connected layer."""
    return {
        name: layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
        for name, layer in model.named_modules()
        if isinstance(layer, Convolution | nn.Linear)
    }


def groups(model: nn.Module) -> dict[str, int]:
    layers = model.named_modules()
    return {name: groups_of(layer) for name, layer in layers if groups_of(layer) > 1}


def groups_of(layer: nn.Module) -> int:
    if isinstance(layer, nn.GroupNorm):
        return layer.num_groups
    return layer.groups if isinstance(layer, Convolution) else 1


def own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    return dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))


def reshape_layer(layer: nn.Module, tensors: Mapping[str, Tensor], groups: int = 1) -> None:
    """Replace the layer's own parameters and buffers by `tensors`, whatever their shapes."""
    for name, tensor in tensors.items():
        old = getattr(layer, name)
        trainable = isinstance(old, nn.Parameter)
        setattr(layer, name, nn.Parameter(tensor, old.requires_grad) if trainable else tensor)
    if isinstance(layer, Convolution):
        sides = len(layer.weight), layer.weight.shape[1] * groups
        layer.out_channels, layer.in_channels = sides[::-1] if layer.transposed else sides
        layer.groups = groups
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = len(layer.weight)
    elif isinstance(layer, nn.GroupNorm):
        layer.num_groups = groups
    elif isinstance(layer, nn.LayerNorm):
        layer.normalized_shape = tuple(layer.weight.shape)
    elif isinstance(layer, Split):
        layer.sizes = layer.parts.bincount(minlength=len(layer.sizes)).tolist()
    elif isinstance(layer, nn.modules.batchnorm._NormBase) and tensors:
        layer.num_features = max(tensor.numel() for tensor in tensors.values())


def as_pruned(model: nn.Module, pruning: Pruning, weights: Weights) -> nn.Module:
    """The source's `model`, with the shapes that `weights` have."""
    if pruning.padded_sums:
        model = with_padded_sums(model)
    for path, layer in model.named_modules():
        own = own_tensors(layer)
        new = {name: weights.get(f"{path}.{name}", old).to(old.dtype) for name, old in own.items()}
        changed = {name for name in own if new[name].shape != own[name].shape}
        # Weights of another rank are of another model, as loading them will say.
        if (changed or isinstance(layer, nn.GroupNorm)) and all(
            new[name].ndim == own[name].ndim for name in own
        ):
            reshape_layer(layer, new, pruning.groups.get(path, 1))
    return model
