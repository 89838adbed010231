"""Losses. Each takes the model and a batch, runs the one on the other, and returns a scalar."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from slimcast_server.fidelity import Spread
from slimcast_server.training.bases import BasisConv2d
from slimcast_server.training.observation import watching_inputs

Loss = Callable[[nn.Module, Any], Tensor]
Criterion = Callable[[Any, Any], Tensor]  # of the model's outputs and what they should be

# Luo and Wu's (CURL, 2020).
TEMPERATURE = 2.0
TEACHER_SHARE = 0.7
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
    """Return the squared error in each channel's own spread, so boxes do not drown the scores.

    The outputs may be nested, and have their channels on any axis but the batch's.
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
    """Make a converted model behave like `original`, inside as well as at its output.

    It matches the input of every basis layer and fully connected layer, which gives far more to
    learn from each image than a label does. `divergence(outputs, original's outputs)` matches the
    outputs, unless it is None. Labels are used only if there is a `criterion` for them. A batch
    is the inputs, or a sequence of the inputs and then their targets.
    """

    def __init__(
        self,
        original: nn.Module,
        divergence: Criterion | None = class_divergence,
        criterion: Criterion | None = None,
        feature_weight: float = 4.0,
    ) -> None:
        super().__init__()
        self.original = original.eval()
        self.divergence, self.criterion, self.feature_weight = divergence, criterion, feature_weight

    def forward(self, model: nn.Module, batch: Any) -> Tensor:
        inputs = batch if isinstance(batch, Tensor) else batch[0]
        layers = {n: m for n, m in model.named_modules() if isinstance(m, BasisConv2d | nn.Linear)}
        originals = {name: self.original.get_submodule(name) for name in layers}
        wanted: defaultdict[str, deque[Tensor]] = defaultdict(deque)  # a layer may run twice
        errors = []

        def remember(name: str, features: Tensor) -> None:
            wanted[name].append(features.clone())  # the model may go on to change it in place

        def compare(name: str, features: Tensor) -> None:
            if wanted[name]:  # an auxiliary head runs only in training
                errors.append(feature_error(features, wanted[name].popleft()))

        with torch.no_grad(), watching_inputs(originals, remember):
            teacher = self.original(inputs)
        with watching_inputs(layers, compare):
            outputs = model(inputs)

        terms = [self.feature_weight * error / len(errors) for error in errors]
        share = TEACHER_SHARE if self.divergence else 0.0
        if self.divergence:
            terms.append(share * self.divergence(outputs, teacher))
        if self.criterion:
            terms.append((1 - share) * self.criterion(outputs, batch[1]))
        return torch.stack(terms).sum()
