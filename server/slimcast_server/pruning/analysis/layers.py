"""The layers whose channels can be cut, and where their tensors keep those channels."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from slimcast_server.pruning.analysis.strands import Layout
from slimcast_server.training.models import NORMS, Convolution, library_name, own_tensors

# A mixing layer makes each output from all inputs. The others keep their input's channels apart.
Kind = Literal["mixing", "depthwise", "norm"]

_MIXING = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.Linear)
_NORMS = (nn.BatchNorm2d, nn.InstanceNorm2d, nn.SyncBatchNorm, nn.PReLU)


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    kind: Kind
    outputs: Layout
    inputs: Layout | None  # a mixing layer's; of a grouped convolution, one group's
    taps: int  # weights for each pair of an input and an output
    vectors: int  # further parameters for each output, such as its bias


def kind_of(module: nn.Module) -> Kind | None:
    """None for any other module, and for one that changes the stock layer's arithmetic."""
    if library_name(module) in NORMS:
        has_more = any(any(child.parameters()) for child in module.children())
        return None if has_more else "norm"
    if _is_stock(module, _NORMS):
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


def _is_stock(module: nn.Module, types: tuple[type[nn.Module], ...]) -> bool:
    return any(type(module).forward is stock.forward for stock in types)
