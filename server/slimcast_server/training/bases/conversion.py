"""Giving a whole model bases, by the paper's three parts or layer by layer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn

from slimcast_server.training.bases.kinds import Bases
from slimcast_server.training.bases.layer import BasisConv2d, adopt, factorise
from slimcast_server.training.errors import BasesError
from slimcast_server.training.observation import evaluating, watching_inputs

# The paper's last part is 3 of VGG-16's 13 convolutions and 4 of ResNet-18's 17.
LAST_SHARE = 0.23
# Of the mean variance. It keeps the metric invertible when an input is smaller than the kernel.
DAMPING = 1e-3


@dataclass(frozen=True)
class Parts:
    """Bases for the first, middle and last convolutions. A part with None stays dense.

    Only kernels larger than 1x1 count, in the order in which the model defines them. Unless a
    size is given, the first part is one layer (or the model's `first_part_layers` attribute),
    and the last part is 23% of the layers.
    """

    first: Bases | None = None
    middle: Bases | None = None
    last: Bases | None = None
    first_layers: int | None = None
    last_layers: int | None = None


Plan = int | Bases | Parts | Mapping[str, int | Bases]


def convert(
    model: nn.Module, plan: Plan = 3, *, trained: bool = True, samples: Tensor | None = None
) -> dict[str, BasisConv2d]:
    """Give `model`'s convolutions bases, in place, and return the converted layers by name.

    `plan` is a count or `Bases` for all but the first part, or `Parts`, or a mapping from layer
    names. Trained kernels are projected onto their bases. Given `samples`, a batch of inputs,
    the fit and the projection minimise the error in each layer's output instead of its weights.
    Pass `trained=False` for a model that has only been initialised.

    Raises `BasesError`, with the model unchanged, if any layer cannot take its bases.
    """
    layers = _convertible_layers(model)
    choices = _choices(model, layers, plan)
    chosen = {name: layers[name] for name in choices}
    metrics = {} if samples is None else _input_metrics(model, chosen, samples)
    factors = {}
    for name, choice in choices.items():
        kernels = layers[name].weight
        try:
            factors[name] = factorise(kernels, choice, trained=trained, metric=metrics.get(name))
        except BasesError as error:
            raise BasesError(f"Layer {name}: {error}") from error
    return {name: adopt(layers[name], choices[name], *factors[name]) for name in choices}


def _convertible_layers(model: nn.Module) -> dict[str, nn.Conv2d]:
    """Convolutions larger than 1x1 whose weight is theirs alone: not tied, computed or lazy."""
    owners = Counter(id(p) for layer in model.modules() for p in layer.parameters(recurse=False))
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Conv2d)
        and not isinstance(layer, nn.LazyConv2d)
        and max(layer.kernel_size) > 1
        and (isinstance(layer, BasisConv2d) or owners[id(layer.weight)] == 1)
    }


def _choices(model: nn.Module, layers: Mapping[str, nn.Conv2d], plan: Plan) -> dict[str, Bases]:
    names = list(layers)
    if isinstance(plan, int | Bases):
        plan = Parts(None, _as_bases(plan), _as_bases(plan))
    if isinstance(plan, Parts):
        plan = _divide(names, plan, getattr(model, "first_part_layers", 1))
        # A kernel too small for its count, such as 1x3 for three, stays dense, unless all are.
        plan = {n: b for n, b in plan.items() if b.count < prod(layers[n].kernel_size)} or plan
    for name in plan:
        if name not in names:
            raise BasesError(
                f"{name!r} is not a convolution larger than 1x1 with a weight of its own; "
                "take the names from the model's named_modules()."
            )
    if not plan:
        raise BasesError(
            f"None of the model's {len(names)} convolutions larger than 1x1 would get bases; "
            "give the first part bases too, or leave the model dense."
        )
    return {name: _as_bases(choice) for name, choice in plan.items()}


def _divide(names: list[str], parts: Parts, usual_first_layers: int) -> dict[str, Bases]:
    first = usual_first_layers if parts.first_layers is None else parts.first_layers
    last = round(len(names) * LAST_SHARE) if parts.last_layers is None else parts.last_layers
    middle = max(0, len(names) - first - last)
    choices = [parts.first] * first + [parts.middle] * middle + [parts.last] * last
    return {name: choice for name, choice in zip(names, choices, strict=False) if choice}


def _as_bases(choice: int | Bases) -> Bases:
    return Bases(choice) if isinstance(choice, int) else choice


def _input_metrics(
    model: nn.Module, layers: Mapping[str, nn.Conv2d], samples: Tensor
) -> dict[str, Tensor]:
    """Per layer, M of shape (taps, taps) such that `M @ M.T` is its input patches' covariance.

    Neighbouring pixels are alike, so an error in a kernel's smooth part costs far more than one
    of the same size in its fine detail.
    """
    metrics = {}

    def measure(name: str, inputs: Tensor) -> None:
        layer = layers[name]
        reach = tuple(d * (k // 2) for d, k in zip(layer.dilation, layer.kernel_size, strict=True))
        covariance = torch.zeros(2 * [layer.weight[0, 0].numel()]).to(inputs.device, torch.float64)
        for image in inputs - inputs.mean((0, 2, 3), keepdim=True):  # singly, to bound memory
            patches = nn.functional.unfold(image[:, None], layer.kernel_size, layer.dilation, reach)
            covariance += (patches @ patches.mT).sum(0)  # patches: (in, taps, positions)
        if (variance := covariance.diagonal().mean()) > 0:
            damping = DAMPING * torch.eye(len(covariance)).to(covariance)
            metrics[name] = torch.linalg.cholesky(covariance / variance + damping)

    with evaluating(model), watching_inputs(layers, measure):
        model(samples)
    return metrics
