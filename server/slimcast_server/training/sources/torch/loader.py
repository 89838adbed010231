"""A torch classifier as a run's source. It learns from labels, from its own answers, or both."""

import copy
import hashlib
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
import safetensors.torch
import torch
from msgspec import structs
from torch import Tensor, nn

from slimcast_server.fidelity import Recording, Task, classifier_of
from slimcast_server.graphs import Notes
from slimcast_server.progress import Progress
from slimcast_server.training import run_folder
from slimcast_server.training.bases import basis_layers
from slimcast_server.training.data import Images, Splits
from slimcast_server.training.errors import DataError
from slimcast_server.training.hardware import World
from slimcast_server.training.loop import (
    FINE_TUNING,
    Distillation,
    Loss,
    Recipe,
    class_divergence,
    classification,
)
from slimcast_server.training.models import (
    EVALUATION_BATCH,
    Pruning,
    accuracy,
    groups,
    predict,
    weights_of,
    write_weights,
)
from slimcast_server.training.run_folder import Card
from slimcast_server.training.settings import Settings
from slimcast_server.training.sources.source import Places, Source, Stage
from slimcast_server.training.sources.torch.classes import settle_classes
from slimcast_server.training.sources.torch.export import OUTPUT, checked_onnx
from slimcast_server.training.sources.torch.loading import load_network

log = logging.getLogger(__name__)

BATCH_SIZE = 128
# A quarter of `pack`'s own default, which costs a small model more accuracy than its bases do.
MAX_DRIFT = 0.005


class TorchSource(Source):
    # The projection estimates one 9x9 matrix a layer, from every channel and position of these.
    fitting_samples = 64

    def __init__(
        self,
        model: Path | str,
        splits: Splits,
        settings: Settings,
        world: World,
        shrinks: bool,
        progress: Progress,
    ) -> None:
        """A run that `shrinks` a trained model has that model for its teacher."""
        onnx_file = "an ONNX file, such as RUN/model.onnx"
        settings.refuse(onnx_file, "minutes", "classes", "task", "head", "class_names")
        self.splits = splits.validating()
        torch.manual_seed(settings.recipe_from(Recipe()).seed)
        network = world.leader_first(lambda: load_network(model, len(splits.classes), settings))
        self.trained, how = network.trained, network.preprocessing
        weights = safetensors.torch.save(weights_of(network.module) if self.trained else {})
        self._teacher = copy.deepcopy(network.module).to(world.device) if self.trained else None
        self._distils = self.trained and shrinks
        network, self._labels, known = settle_classes(network, self.splits, settings, shrinks)
        self.module, self.padded_sums = network.module, network.padded_sums

        flip = settings.flip and splits.flip
        log.info("Images: %s; those to train on are shifted%s.", how, " and mirrored" * flip)
        self.labelled = _trains_on_labels(self.splits, self._labels, must=not (known and shrinks))
        labels = self._labels if self.labelled else {}
        self.images = Images(self.splits.train, how, labels, settings.shift, flip, progress)
        self.validation = Images(self.splits.validation, how, labels)
        self.original = self.export(self.module) if known else None

        self.notes = Notes(
            preprocessing=how,
            class_names=network.classes,
            max_drift=MAX_DRIFT,
            widths={self.weight_of(n): (was, was) for n, was in network.widths_before.items()},
            changes=network.changes if known else (),
            task="classifier",
        )
        self.card = Card(
            source=network.source,
            classes=network.classes,
            preprocessing=how,
            recipe=settings.recipe_from(FINE_TUNING if self.trained else Recipe()),
            batch_size=settings.batch_size or BATCH_SIZE,
            fingerprint=hashlib.sha256(
                weights + ascii(sorted(labels.items())).encode()
            ).hexdigest(),
        )
        self.usual_rate = self.card.recipe.learning_rate
        self._batches = self.images.shuffled(self.card.batch_size, self.card.recipe.seed, world)

    def samples(self, count: int, seed: int = 0) -> Tensor:
        return self.images.spread(count).whole()

    def stage(self, module: nn.Module, start: float, end: float, places: Places) -> Stage:
        """A stage has whole epochs, and at least one if the run has any."""
        total = self.card.recipe.epochs
        epochs = max(math.ceil(end * total) - math.ceil(start * total), min(total, 1))
        recipe = structs.replace(self.card.recipe, epochs=epochs)
        return Stage(self._batches, recipe, self._loss(), end - start, self._score())

    def export(self, module: nn.Module) -> onnx.ModelProto:
        return checked_onnx(module, self.samples(3))

    def task_on(self, answers: Recording) -> Task:
        return classifier_of(OUTPUT, self.card.classes, self._labels)

    def save(self, module: nn.Module, notes: Notes, card: Card, folder: Path) -> Card:
        write_weights(module, folder / run_folder.WEIGHTS)
        first = {name.removesuffix(".weight"): was for name, (was, _) in notes.widths.items()}
        pruning = Pruning(first, groups(module), self.padded_sums)
        return structs.replace(
            card,
            bases={name: layer.choice for name, layer in basis_layers(module).items()},
            pruning=pruning if first or self.padded_sums else None,
        )

    def _loss(self) -> Loss:
        if self._teacher is None or not self._distils:
            return classification
        criterion = nn.functional.cross_entropy if self.labelled else None
        return Distillation(self._teacher, class_divergence if self.original else None, criterion)

    def _score(self) -> Callable[[nn.Module], float]:
        """Accuracy, or without labels, the drift from the original with its sign turned."""
        batches = self.validation.in_order(EVALUATION_BATCH)
        if self.labelled or self._teacher is None:
            return lambda model: accuracy(model, batches)
        wanted, _ = predict(self._teacher, batches)
        return lambda model: -class_divergence(predict(model, batches)[0], wanted, 1.0).item()


def _trains_on_labels(splits: Splits, labels: Mapping[str, int], must: bool) -> bool:
    """Where most images have no label, the model's own answers teach more than the labels do."""
    train, validation, test = (
        sum(name in labels for name in each.names) / len(each.names)
        for each in (splits.train, splits.validation, splits.test)
    )
    if must and not (validation and test):
        raise DataError("The images that are held out have no labels; label them as the others.")
    return must or (train >= 0.5 and validation > 0)
