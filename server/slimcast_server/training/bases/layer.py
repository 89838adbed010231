"""A convolution whose kernels are combinations of a few basis filters."""

import copy
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from slimcast_server.training.bases.kinds import Bases, make_bases, project

M = TypeVar("M", bound=nn.Module)


class BasisConv2d(nn.Conv2d):
    """`nn.Conv2d`, with `weight[o, i] = sum_k coefficients[o, i, k] * bases[k]`.

    It takes `nn.Conv2d`'s arguments, and `bases`. Only `weight` differs, and it is computed on
    each read, so writing to it has no effect.
    """

    coefficients: nn.Parameter  # (out, in / groups, count)
    bases: Tensor  # (count, height, width): a parameter when learned, otherwise a buffer
    choice: Bases
    _dense_type: type[nn.Conv2d]

    def __init__(self, *args: Any, bases: Bases | int = 3, **kwargs: Any) -> None:
        choice = Bases(bases) if isinstance(bases, int) else bases
        dense = nn.Conv2d(*args, **kwargs)
        filters, coefficients = factorise(dense.weight, choice, trained=False)
        vars(self).update(vars(adopt(dense, choice, filters, coefficients)))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return torch.unflatten(self.coefficients @ self.bases.flatten(1), 2, self.kernel_size)

    def reset_parameters(self) -> None:
        """Draw new coefficients and a new bias, at `nn.Conv2d`'s scale."""
        inputs = self.in_channels // self.groups
        fresh = nn.Conv2d(inputs, self.out_channels, cast(Any, self.kernel_size)).to(self.bases)
        with torch.no_grad():
            self.coefficients.copy_(_project_at_full_size(fresh.weight, self.bases))
            if self.bias is not None:
                self.bias.copy_(cast(Tensor, fresh.bias))

    def extra_repr(self) -> str:
        dense = super().extra_repr()  # type: ignore[no-untyped-call]
        return f"{dense}, bases={self.choice.count} {self.choice.kind}"


@torch.no_grad()
def factorise(
    kernels: Tensor, choice: Bases, *, trained: bool, metric: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return bases and coefficients that stand in for `kernels`."""
    bases = make_bases(choice, kernels, trained=trained, metric=metric).to(kernels).contiguous()
    if trained:
        return bases, project(kernels, bases, metric)
    return bases, _project_at_full_size(kernels, bases)


def adopt(layer: nn.Conv2d, choice: Bases, bases: Tensor, coefficients: Tensor) -> BasisConv2d:
    """Turn `layer` itself into a `BasisConv2d`.

    Its class changes, as in `torch.nn.utils.parametrize`, so that its hooks, its other users and
    a subclass's `forward` (timm's "same" padding, for one) all carry on.
    """
    make_dense(layer)
    dense_type, trainable = type(layer), layer.weight.requires_grad
    del layer.weight
    if dense_type is nn.Conv2d:
        layer.__class__ = BasisConv2d
    else:
        layer.__class__ = type(f"Basis{dense_type.__name__}", (BasisConv2d, dense_type), {})
    assert isinstance(layer, BasisConv2d)
    layer._dense_type, layer.choice = dense_type, choice
    layer.coefficients = nn.Parameter(coefficients.contiguous(), trainable)
    if choice.kind == "learned":
        layer.bases = nn.Parameter(bases, trainable)
    else:
        layer.register_buffer("bases", bases)
    return layer


def make_dense(layer: nn.Module) -> None:
    """Undo `adopt`, keeping what the layer computes. Any other layer is left as it is."""
    if isinstance(layer, BasisConv2d):
        weight = nn.Parameter(layer.weight.detach(), layer.coefficients.requires_grad)
        layer.__class__ = layer._dense_type  # type: ignore[assignment]
        del layer.coefficients, layer.bases, layer.choice, layer._dense_type
        layer.register_parameter("weight", weight)


def dense_copy(model: M) -> M:
    """A copy that computes the same with ordinary convolutions."""
    model = copy.deepcopy(model)
    return model.apply(make_dense)


def basis_layers(model: nn.Module) -> dict[str, BasisConv2d]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, BasisConv2d)}


def _project_at_full_size(kernels: Tensor, bases: Tensor) -> Tensor:
    """Project, and restore the variance that the kernels' initialisation was chosen for."""
    coefficients = project(kernels, bases)
    kept = (coefficients @ bases.flatten(1)).square().sum().sqrt()
    return coefficients * (kernels.square().sum().sqrt() / kept if kept > 0 else 1)
