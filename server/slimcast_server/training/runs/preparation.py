"""The first steps of `train` and `prune`: a model and images that suit each other."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from slimcast_server.samples import plain
from slimcast_server.training.data import Images, Splits, load_splits
from slimcast_server.training.loop import class_divergence
from slimcast_server.training.models import (
    Network,
    accuracy,
    check_classifier,
    class_count,
    is_factory,
    predict,
    replace_head,
    weights_of,
)
from slimcast_server.training.runs.loading import load_network
from slimcast_server.training.runs.settings import Settings

log = logging.getLogger(__name__)

# The projection estimates one 9x9 matrix a layer, from every channel and position of these.
PROJECTION_IMAGES = 64
EVALUATION_BATCH = 64
# A model is taken to know classes that it has no names for, or other names, if its accuracy on them
# is this far along the way from chance to perfect, and it misses no class on so many images.
FAMILIAR, TELLING_IMAGES = 1 / 3, 5


@dataclass(frozen=True)
class Data:
    train: Images
    validation: Images
    test: Images
    samples: Tensor  # training images of all classes, not augmented
    labelled: bool


def load_inputs(model: Path | str, data: Path | str, settings: Settings) -> tuple[Splits, Network]:
    settings.require_suited(onnx=False)
    splits = load_splits(data)
    torch.manual_seed(settings.recipe_for(trained=False).seed)
    classes = max(2, len(splits.classes))
    network = load_network(model, classes, settings.input, settings.weights, settings.from_scratch)
    check_classifier(network.module, network.preprocessing)
    if not network.trained and is_factory(network.source):
        log.warning("%s counts as untrained; if it is trained, give its --weights.", model)
    return splits, network


def fingerprint(network: Network, splits: Splits, *settings: object) -> str:
    digest = hashlib.sha256()
    if network.trained:
        digest.update(safetensors.torch.save(weights_of(network.module)))
    names = [[sample.name for sample in samples] for samples in (splits.train, splits.validation)]
    digest.update(ascii((names, *settings)).encode())
    return digest.hexdigest()


def decode_images(splits: Splits, network: Network, settings: Settings) -> Data:
    how, flip = network.preprocessing, settings.flip and splits.flip
    counts = len(splits.train), len(splits.validation), len(splits.test)
    log.info("Images: %d to train on, %d to choose the best epoch, %d to test.", *counts)
    log.info("Input: %s; training images are shifted%s.", how, " and mirrored" * flip)
    validation, test = Images(splits.validation, how), Images(splits.test, how)
    training = Images(splits.train, how, settings.shift, flip)
    samples = training.spread(PROJECTION_IMAGES).whole()
    return Data(training, validation, test, samples, labelled=bool(splits.classes))


def fit_head(
    network: Network, classes: tuple[str, ...], original: nn.Module | None, images: Data
) -> tuple[Network, bool]:
    """Return the network with a head for `classes`, and whether it knows them already."""
    count = class_count(network.module, network.preprocessing)
    if not classes:
        return replace(network, classes=network.classes or tuple(map(str, range(count)))), True
    familiar = False
    if original is not None and count == len(classes):
        familiar = _knows(original, network.classes, classes, images.validation)
    if not familiar and (count != len(classes) or network.classes):
        log.info("The classes differ from the model's, so it gets a new head for %d.", len(classes))
        replace_head(network.module, network.preprocessing, len(classes))
    elif not familiar and network.trained:
        log.warning("The weights do poorly on these images; check the size, mean and std above.")
    return replace(network, classes=classes, changes=network.changes * familiar), familiar


def _knows(model: nn.Module, own: Sequence[str], classes: Sequence[str], images: Images) -> bool:
    doubted = torch.tensor(
        [plain(a) != plain(b) for a, b in zip_longest(own, classes, fillvalue="")]
    )
    if not doubted.any():
        return True
    logits, labels = predict(model, images.in_order(EVALUATION_BATCH))
    shown, right = (
        each.bincount(minlength=len(classes))[doubted]
        for each in (labels, labels[logits.argmax(1) == labels])
    )
    chance, missed = 1 / len(classes), (right == 0) & (shown >= TELLING_IMAGES)
    return bool(right.sum() / shown.sum() >= chance + FAMILIAR * (1 - chance) and not missed.any())


def validation_score(original: nn.Module | None, images: Data) -> Callable[[nn.Module], float]:
    """Accuracy, or without labels, the drift from the original with its sign turned."""
    batches = images.validation.in_order(EVALUATION_BATCH)
    if images.labelled or original is None:
        return lambda model: accuracy(model, batches)
    wanted, _ = predict(original, batches)
    return lambda model: -class_divergence(predict(model, batches)[0], wanted, 1.0).item()
