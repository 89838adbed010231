"""CURL's two steps of recovery: distillation with mixup, then with refined labels."""

import logging
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn
from torch.nn import functional

from slimcast_server.pruning.methods.expansion import Expanded
from slimcast_server.pruning.trainer import Trainer
from slimcast_server.training import World, joined_world
from slimcast_server.training.data import Images
from slimcast_server.training.loop import TEACHER_SHARE, Criterion, class_divergence
from slimcast_server.training.models import predict, weights_of

log = logging.getLogger(__name__)

# The second step beside the first, as in the paper: 16 epochs to 200, and 1e-4 to 0.01.
REFINING_EPOCHS, REFINING_RATE = 0.08, 0.01
LABEL_RATE = 1.0
# Mixup and the second step cure overfitting. A shorter recovery has none, and does better without.
LONG_RECOVERY = 7  # epochs
# It is meant for small data sets, and the paper's largest is of about this size.
MOST_REFINED_IMAGES = 8000


class MixupDistillation(nn.Module):
    """Learn `original`'s outputs on mixes of two images, and their labels too if `labelled`.

    A batch is the inputs, or a sequence that starts with them and their labels.
    """

    def __init__(
        self,
        original: nn.Module,
        divergence: Criterion | None = None,
        labelled: bool = False,
        mixing: bool = True,
    ) -> None:
        super().__init__()
        self.original, self.labelled, self.mixing = original.eval(), labelled, mixing
        self.divergence = divergence or class_divergence

    def forward(self, model: nn.Module, batch: Any) -> Tensor:
        images = batch if isinstance(batch, Tensor) else batch[0]
        share = torch.rand(()).item() if self.mixing else 0.0  # Beta(1, 1)
        mixed = images.lerp(images.roll(1, 0), share)
        with torch.no_grad():
            teacher = self.original(mixed)
        outputs = model(mixed)
        distilled = self.divergence(outputs, teacher)
        if not self.labelled:
            return distilled
        first, second = (functional.cross_entropy(outputs, batch[1].roll(n)) for n in (0, 1))
        return first.lerp(second, share).lerp(distilled.float(), TEACHER_SHARE)


class RefinedLabels:
    """A loss against stored logits, which themselves descend it once an epoch."""

    def __init__(self, logits: Tensor, labelled: bool, world: World) -> None:
        self.logits, self.labelled, self._world = logits.to(world.device), labelled, world
        self._gradients = torch.zeros_like(self.logits)

    def __call__(self, model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        images, labels, positions = batch
        outputs, stored = model(images).float(), self.logits[positions].requires_grad_()
        distilled = class_divergence(stored, outputs, 1.0)  # KL(student || stored)
        (gradients,) = torch.autograd.grad(distilled, stored, retain_graph=True)
        self._gradients[positions] = TEACHER_SHARE * gradients
        if not self.labelled:
            return distilled
        return functional.cross_entropy(outputs, labels).lerp(distilled, TEACHER_SHARE)

    def descend(self, _epoch: int) -> None:
        self.logits -= LABEL_RATE * self._world.sum(self._gradients)
        self._gradients.zero_()


def refine(
    model: nn.Module,
    original: nn.Module,
    images: Images,
    trainer: Trainer,
    batch_size: int,
    labelled: bool = True,
) -> bool:
    """Run CURL's second step of recovery on a classifier, in place, and return whether it helped.

    It is undone if it lowers the trainer's score. If interrupted, it starts again from the
    beginning, because the refined labels are not saved.
    """
    recipe = structs.replace(
        trainer.recipe,
        epochs=max(1, round(REFINING_EPOCHS * trainer.recipe.epochs)),
        learning_rate=REFINING_RATE * trainer.recipe.learning_rate,
    )
    with joined_world() as world:
        expanded = Expanded(images.spread(MOST_REFINED_IMAGES))
        log.info("Refining the labels of %d altered images.", len(expanded))
        batches = (batch[:2] for batch in expanded.in_order(batch_size))
        labels = RefinedLabels(predict(original.to(world.device), batches)[0], labelled, world)
        loader = expanded.shuffled(batch_size, recipe.seed, world)

        def rate() -> float:
            return world.from_leader(lambda: trainer.score(model) if trainer.score else 0.0)

        weights, before = weights_of(model), rate()
        step = replace(trainer, loader=loader, recipe=recipe, loss=labels, folder=None)
        step.fit(model, "refinement", after_epoch=labels.descend)
        if rate() >= before:
            return True
    log.info("That did not help on the validation images, so it is undone.")
    model.load_state_dict(weights)
    return False
