"""Whether the images' labels are classes that a torch model knows, or new ones for it to learn."""

import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest

import torch

from slimcast_server.errors import SamplesError
from slimcast_server.fidelity import true_classes
from slimcast_server.samples import plain
from slimcast_server.training.data import Images, Splits
from slimcast_server.training.errors import DataError
from slimcast_server.training.models import EVALUATION_BATCH, predict
from slimcast_server.training.settings import Settings
from slimcast_server.training.sources.torch.heads import class_count, replace_head
from slimcast_server.training.sources.torch.networks import Network

log = logging.getLogger(__name__)

# A model is taken to know classes that it has no names for, or other names, if its mean recall of
# them is this far from chance to perfect, and it misses no class on so many images.
FAMILIAR, TELLING_IMAGES = 1 / 3, 5
TRIED_IMAGES = 128  # show whether the model knows the labels


def settle_classes(
    network: Network, splits: Splits, settings: Settings, shrinks: bool
) -> tuple[Network, dict[str, int], bool]:
    """Return the network with the right head, each image's class, and whether it knows them."""
    count, classes = class_count(network.module, network.preprocessing), splits.classes
    as_it_is = replace(network, classes=network.classes or tuple(map(str, range(count))))
    keeps = network.trained and shrinks and not settings.new_classes
    if network.trained and len(classes) > 1 and not settings.new_classes:
        truth = _own_classes(network, splits, count)
        called = {index: splits.labels[name] for name, index in truth.items()}
        if len(called) < count == len(classes) and _knows_by_other_names(network, splits):
            truth, called = splits.targets, dict(enumerate(classes))
        in_table = any(label not in name.split("/") for name, label in splits.labels.items())
        keeps_names = settings.new_classes is False or in_table
        if len(called) == count and not (keeps_names and network.classes):
            return replace(network, classes=tuple(called[n] for n in range(count))), truth, True
        if truth and (
            len(called) == count or settings.new_classes is False or (shrinks and in_table)
        ):
            return as_it_is, truth, True
    if keeps and (len(classes) < 2 or settings.new_classes is False):
        return as_it_is, {}, True
    if len(classes) < 2 or settings.new_classes is False:
        raise DataError(
            f"The images in {splits.train.root} have no labels of two or more classes, and "
            "unlabelled images can only make a trained model smaller; sort them into a folder "
            "for each class, or give --labels."
        )
    if keeps:
        raise DataError(
            f"The {len(classes)} labels in {splits.train.root}, such as {classes[0]} and "
            f"{classes[1]}, are not the model's {count} classes, or it gets them wrong. To learn "
            "them in place of its own, add --new-classes. To keep its own, as when folders only "
            "group the frames, add --no-new-classes."
        )
    if count != len(classes) or network.classes:
        log.info("The model gets a new head, for the images' %d classes.", len(classes))
        replace_head(network.module, network.preprocessing, len(classes))
    elif network.trained and not settings.new_classes:
        log.warning("The weights do poorly on these images; check their size, mean and std.")
    return replace(network, classes=classes), splits.targets, False


def _own_classes(network: Network, splits: Splits, count: int) -> dict[str, int]:
    """Read the labels as `pack` does, if they are the model's classes and it is above chance."""
    own, labels = {*map(plain, network.classes)}, {*map(plain, splits.labels.values())}
    with suppress(SamplesError), torch.random.fork_rng([]):
        if labels <= own or all(label[:1].isdecimal() for label in labels):
            names = splits.train.names[:: -(-len(splits.train.names) // TRIED_IMAGES)]
            tried = Images(replace(splits.train, names=names), network.preprocessing)
            logits, _ = predict(network.module, tried.in_order(EVALUATION_BATCH))
            answers = dict(zip(tried.names, logits.argmax(1).tolist(), strict=True))
            return true_classes(splits.labels, network.classes, answers, count, to_train_on=True)
    return {}


def _knows_by_other_names(network: Network, splits: Splits) -> bool:
    pairs = zip_longest(network.classes, splits.classes, fillvalue="")
    doubted = torch.tensor([plain(own) != plain(label) for own, label in pairs])
    if not doubted.any():
        return True
    members = defaultdict(list)
    for name in filter(splits.targets.__contains__, splits.train.names):
        members[splits.targets[name]].append(name)
    each = max(TRIED_IMAGES // len(doubted), TELLING_IMAGES)
    tried = replace(splits.train, names=tuple(n for some in members.values() for n in some[:each]))
    images = Images(tried, network.preprocessing, splits.targets)
    logits, labels = predict(network.module, images.in_order(EVALUATION_BATCH))
    shown, right = (
        some.bincount(minlength=len(doubted))[doubted]
        for some in (labels, labels[logits.argmax(1) == labels])
    )
    recall, chance = (right / shown).nanmean(), 1 / len(doubted)
    missed = (right == 0) & (shown >= TELLING_IMAGES)
    return bool(recall >= chance + FAMILIAR * (1 - chance) and not missed.any())
