"""The FLOPs utilisation ratio of each width: what it harms to drop an equal share of the MACs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from slimcast_server.pruning.widths import Knobs, Scores
from slimcast_server.training import evaluating
from slimcast_server.training.loop import Loss

# The authors' settings.
MEAN_RATE = 0.05
PASSES = 5
HIGHEST_RATE = 0.5


def exits(knobs: Knobs) -> list[list[str]]:
    """For each knob, the layers after which its channels are dropped: its producers' norms."""
    layers = knobs.channels.layers

    def exit_of(producer: str) -> str:
        norms = (layer for layer in layers.values() if layer.kind == "norm")
        made = layers[producer].outputs.strands
        return next((n.name for n in norms if np.array_equal(n.outputs.strands, made)), producer)

    return [[exit_of(name) for name in knob.producers] for knob in knobs.each]


@contextmanager
def dropping(model: nn.Module, rates: Mapping[str, float]) -> Iterator[None]:
    """Drop whole channels at random after the named layers, in training and evaluation alike."""

    def drop(_: nn.Module, __: Any, output: Tensor, rate: float) -> Tensor:
        kept = output.new_empty(*output.shape[:2], *[1] * (output.ndim - 2)).bernoulli_(1 - rate)
        return output * (kept / (1 - rate))

    with ExitStack() as hooks:
        for name, rate in rates.items():
            hook = partial(drop, rate=rate)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        yield


def mean_loss(model: nn.Module, loss: Loss, batches: Sequence[Any]) -> float:
    place = partial(tree_map_only, Tensor, lambda x: x.to(next(model.parameters()).device))
    with evaluating(model):
        return float(np.mean([loss(model, place(batch)).item() for batch in batches]))


def utilisation(
    model: nn.Module, knobs: Knobs, widths: list[int], loss: Loss, batches: Sequence[Any]
) -> Scores:
    """The loss on `batches` with each knob's channels dropped. The highest is the best used."""
    spent = knobs.slopes(widths)[0] * widths
    rates = np.minimum(MEAN_RATE * spent.mean() / spent, HIGHEST_RATE)
    losses: list[float] = []
    for names, rate in zip(exits(knobs), rates, strict=True):
        torch.manual_seed(len(losses))
        with dropping(model, dict.fromkeys(names, float(rate))):
            losses.append(mean_loss(model, loss, [*batches] * PASSES))
    return np.array(losses)
