"""Losses. Each takes the model and a batch, runs the one on the other, and returns a scalar."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from slimcast_server.fidelity import Spread
from slimcast_server.training.bases import BasisConv2d
from slimcast_server.training.models import holding_choices, noting_choices
from slimcast_server.training.observation import watching_inputs

Loss = Callable[[nn.Module, Any], Tensor]
Criterion = Callable[[Any, Any], Tensor]  # of the model's outputs and what they should be

# Luo and Wu's (CURL, 2020).
TEMPERATURE = 2.0
TEACHER_SHARE = 0.7
FEATURE_WEIGHT = 4.0  # of the inner features' error, beside the outputs' loss
LEAST_VARIANCE = 1e-4  # or a class that never comes up would outweigh all others


def supervised(criterion: Criterion) -> Loss:
    """Make the loss for batches of (inputs, targets), from a criterion such as `nn.MSELoss()`."""
    return lambda model, batch: criterion(model(batch[0]), batch[1])


classification = supervised(functional.cross_entropy)


def class_divergence(logits: Tensor, teacher: Tensor, temperature: float = TEMPERATURE) -> Tensor:
    """Return KL(teacher || student) of softened probabilities, with its gradient's size kept."""
    student, teacher = ((x.float() / temperature).log_softmax(1) for x in (logits, teacher))
    divergence = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
    return divergence * temperature**2


def feature_error(values: Tensor, teacher: Tensor) -> Tensor:
    """Return the squared error over the teacher's energy, so that every layer counts alike."""
    energy = teacher.square().mean().float()
    return (values - teacher).square().mean().float() / (energy + 1e-8)


def output_error(outputs: Any, teacher: Any) -> Tensor:
    """Return the squared error between two models' outputs, relative to each channel's spread.

    That scaling keeps large values, such as boxes, from outweighing small ones, such as scores. The
    outputs may be nested, and may have their channels on any axis but the batch's.
    """
    errors = []
    for got, wanted in zip(tree_leaves(outputs), tree_leaves(teacher), strict=True):
        if isinstance(wanted, Tensor) and wanted.is_floating_point() and wanted.ndim:
            wanted = wanted.float().reshape(*wanted.shape, *[1] * (wanted.ndim < 2))
            values = wanted.detach().cpu().numpy()
            least = min(max(float(values.var()), 1e-12), LEAST_VARIANCE)
            spread = Spread.of(values[:, None], least=least)
            weights = torch.as_tensor(spread.weights(values, 1.0) / len(spread.fields)).to(wanted)
            errors.append((weights * (got.float().reshape(wanted.shape) - wanted).square()).sum())
    return torch.stack(errors).mean()


class Distillation(nn.Module):
    """Make a converted or pruned model behave like `original`, inside as well as at its output.

    It matches the inputs of some `layers`, which gives far more to learn from each image than a
    label does. By default they are every basis layer and fully connected layer. Each may come with
    the places that its input's channels had before a cut. If `balanced`, `feature_weight` is
    relative to the rest of the loss, whatever the scale of that.

    `divergence(outputs, original's outputs)` matches the outputs, unless it is None. Labels are
    used only if there is a `criterion` for them. A batch is the inputs, or a sequence of the
    inputs and then their targets.
    """

    def __init__(
        self,
        original: nn.Module,
        divergence: Criterion | None = class_divergence,
        criterion: Criterion | None = None,
        feature_weight: float = FEATURE_WEIGHT,
        layers: Mapping[str, Tensor | None] | None = None,
        balanced: bool = False,
    ) -> None:
        super().__init__()
        self.original = original.eval()
        self.divergence, self.criterion, self.feature_weight = divergence, criterion, feature_weight
        self._layers, self._balanced = layers, balanced

    def forward(self, model: nn.Module, batch: Any) -> Tensor:
        inputs, places = batch if isinstance(batch, Tensor) else batch[0], self._layers
        if places is None:
            modules = model.named_modules()
            places = {n: None for n, m in modules if isinstance(m, BasisConv2d | nn.Linear)}
        layers = {name: model.get_submodule(name) for name in places}
        originals = {name: self.original.get_submodule(name) for name in places}
        wanted: defaultdict[str, deque[Tensor]] = defaultdict(deque)  # a layer may run twice
        errors = []

        def remember(name: str, features: Tensor) -> None:
            """Keep a copy, as the model may go on to change it in place."""
            axis, kept = -1 if isinstance(layers[name], nn.Linear) else 1, places[name]
            if kept is None:
                wanted[name].append(features.clone())
            else:
                last = features.movedim(axis, -1)
                chosen = last.flatten(0, -2).gather(
                    1, kept.to(last.device).expand(last[..., 0].numel(), -1)
                )
                wanted[name].append(chosen.view(*last.shape[:-1], -1).movedim(-1, axis))

        def compare(name: str, features: Tensor) -> None:
            if wanted[name]:  # an auxiliary head runs only in training
                errors.append(feature_error(features, wanted[name].popleft()))

        with (
            torch.no_grad(),
            watching_inputs(originals, remember),
            noting_choices(self.original) as made,
        ):
            teacher = self.original(inputs)
        with watching_inputs(layers, compare), holding_choices(model, made):
            outputs = model(inputs)

        terms = []
        share = TEACHER_SHARE if self.divergence else 0.0
        if self.divergence:
            terms.append(share * self.divergence(outputs, teacher))
        if self.criterion:
            terms.append((1 - share) * self.criterion(outputs, batch[1]))
        if errors:
            inner = torch.stack(errors).mean()
            scale = (sum(terms) / (inner + 1e-12)).detach() if self._balanced else 1
            terms.append(self.feature_weight * scale * inner)
        return torch.stack(terms).sum()
