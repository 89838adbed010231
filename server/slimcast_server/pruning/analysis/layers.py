"""The layers whose channels can be cut, and where their tensors keep those channels."""

import copy
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from slimcast_server.pruning.analysis.strands import Indices, Layout
from slimcast_server.training.models import (
    NORMS,
    PIECES,
    Convolution,
    agree,
    groups_of,
    holds_only_vectors,
    library_name,
    own_tensors,
    reshape_layer,
)

# A mixing layer makes each output from all inputs. A depthwise one or a norm keeps its input's
# channels apart. A statistic, such as LayerNorm's, is over however many channels there are.
Kind = Literal["mixing", "depthwise", "norm", "statistic"]

_MIXING = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.Linear)
_NORMS = (nn.BatchNorm2d, nn.InstanceNorm2d, nn.SyncBatchNorm, nn.PReLU)


@dataclass(frozen=True, eq=False)
class PrunableLayer:
    name: str
    kind: Kind
    outputs: Layout
    inputs: Layout | None  # a mixing layer's; of a grouped convolution, one group's
    taps: int  # weights for each pair of an input and an output
    vectors: int  # further parameters for each output, such as its bias
    parts: Indices | None = None  # of a split: the one that each strand goes to


def kind_of(module: nn.Module) -> Kind | None:
    """None for any other module, and for one that changes the stock layer's arithmetic."""
    if library_name(module) in NORMS:
        has_more = any(any(child.parameters()) for child in module.children())
        return None if has_more else "norm"
    if _is_stock(module, _NORMS) or isinstance(module, nn.GroupNorm):
        return "norm"
    if isinstance(module, nn.LayerNorm):
        return "statistic" if filters_of(module).ndim == 1 and own_tensors(module) else None
    if holds_only_vectors(module) and not isinstance(module, (*PIECES, *_MIXING)):
        return "norm"
    stock = _is_stock(module, _MIXING) or library_name(module) in ("Conv2dSame", "Linear")
    if not stock or not {"weight", "coefficients"} & set(own_tensors(module)):
        return None
    if isinstance(module, Convolution) and module.groups > 1:
        if module.transposed:
            return None
        if module.groups == module.in_channels:
            return "depthwise"
    return "mixing"


def filters_of(module: nn.Module) -> Tensor:
    """A view of its weights, or of their coefficients, as (outputs, inputs, ...)."""
    tensors = own_tensors(module)
    return outputs_first(module, tensors.get("coefficients", tensors.get("weight", Tensor())))


def outputs_first(module: nn.Module, tensor: Tensor) -> Tensor:
    """Applied twice, it gives `tensor` back."""
    transposed = isinstance(module, Convolution) and module.transposed and tensor.ndim > 1
    return tensor.transpose(0, 1) if transposed else tensor


def selected(
    module: nn.Module, kind: Kind, width: int, outputs: Tensor, inputs: Tensor | None = None
) -> nn.Module:
    """Leave a layer of this `width` with only some `outputs` and `inputs`, in place."""
    tensors = {}
    for name, tensor in own_tensors(module).items():
        if kind in ("norm", "statistic"):
            if tensor.numel() == width and tensor.ndim:
                tensors[name] = tensor.index_select(
                    tensor.shape.index(width), outputs.to(tensor.device)
                )
        elif tensor.ndim and name != "bases":
            tensor = outputs_first(module, tensor)[outputs]
            tensor = tensor[:, inputs] if inputs is not None and tensor.ndim > 1 else tensor
            tensors[name] = outputs_first(module, tensor).contiguous()
    groups = groups_of(module)
    reshape_layer(
        module, tensors, groups * len(outputs) // width if kind in ("depthwise", "norm") else groups
    )
    return module


def survives_cut(module: nn.Module, kind: Kind, inputs: Tensor, axis: int) -> bool:
    """Try a norm, which may be hand-written, on every other channel of its real inputs."""
    width = inputs.shape[axis]
    kept = torch.arange(width)[1::2]
    try:
        whole = copy.deepcopy(module)(inputs.clone()).index_select(axis, kept)
        half = selected(copy.deepcopy(module), kind, width, kept)(inputs.index_select(axis, kept))
    except Exception:  # the user's own code
        return False
    return half.shape == whole.shape and (kind == "statistic" or agree(half.numpy(), whole))


def _is_stock(module: nn.Module, types: tuple[type[nn.Module], ...]) -> bool:
    return any(type(module).forward is stock.forward for stock in types)
