"""A classifier's head: the last layer to run that has one output for each class."""

import copy

import torch
from torch import Tensor, nn

from slimcast_codec.packages.description import Preprocessing
from slimcast_server.errors import ModelError, gist
from slimcast_server.training.bases import make_dense
from slimcast_server.training.observation import evaluating, watching_inputs


def class_count(model: nn.Module, how: Preprocessing) -> int:
    """Run the model on blank images, which also proves that it is a classifier of that size."""
    try:
        with evaluating(model):
            scores = model(_blank_images(how))
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise ModelError(
            f"The model does not run on {how.width}x{how.height} {how.channels} images "
            f"({gist(error)}); set the size and channels that it expects."
        ) from error
    if not isinstance(scores, Tensor) or scores.ndim != 2 or scores.shape[1] < 2:
        raise ModelError(
            "The model does not return one score for each of two or more classes; "
            "train it with slimcast_server.training.fit and a loss of your own."
        )
    return scores.shape[1]


@torch.no_grad()
def check_classifier(model: nn.Module, how: Preprocessing) -> None:
    class_count(model, how)
    with torch.random.fork_rng([]):
        outputs = copy.deepcopy(model).train()(_blank_images(how))
    if not isinstance(outputs, Tensor):
        raise ModelError(
            "In training, the model returns more than its scores; build it without auxiliary "
            "heads, or train it with slimcast_server.training.fit and a loss of your own."
        )


def head_name(model: nn.Module, how: Preprocessing) -> str | None:
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    order: list[str] = []
    with watching_inputs(layers, lambda name, _: order.append(name)):
        classes = class_count(model, how)
    return order[-1] if order and len(layers[order[-1]].weight) == classes else None


def replace_head(model: nn.Module, how: Preprocessing, classes: int) -> None:
    """Give the head `classes` outputs, newly initialised."""
    name = head_name(model, how)
    if name is not None:
        _resize(model.get_submodule(name), classes)
    if name is None or class_count(model, how) != classes:
        raise ModelError(
            "The model does not end in a linear or convolutional head that can be replaced; "
            f"build it with {classes} classes."
        )


def _blank_images(how: Preprocessing) -> Tensor:
    return torch.zeros(2, 1 if how.channels == "grey" else 3, how.height, how.width)


def _resize(head: nn.Module, outputs: int) -> None:
    make_dense(head)
    assert isinstance(head, nn.Linear | nn.Conv2d)
    head.weight = nn.Parameter(torch.empty(outputs, *head.weight.shape[1:]))
    if head.bias is not None:
        head.bias = nn.Parameter(torch.empty(outputs))
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", outputs)
    head.reset_parameters()
