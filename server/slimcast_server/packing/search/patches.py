"""Roundings that stay on the previous release's grids, from the smallest patch to the largest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache, partial

from slimcast_server.graphs import Layer
from slimcast_server.packing.assembly import Rounding
from slimcast_server.packing.quantiser.anchoring import Anchored
from slimcast_server.packing.quantiser.rounding import Rounded
from slimcast_server.packing.search.allocation import Allocation, round_each
from slimcast_server.progress import Progress

# How far an integer may be from its value, in steps, before it moves.
SLACKS = (3.0, 1.4, 1.1, 0.9, 0.8)
# No rounding on the old grids helps a model that retraining has made more sensitive. Then these
# shares of the weights get half the step, which costs a third of what new grids would.
REFINED_SHARES = (0.02, 0.04, 0.07, 0.1, 0.13, 0.16, 0.2, 0.26, 0.34, 0.45)
REFINED_SLACK = 0.6
LAST_SLACKS = (0.7, 0.6, 0.5)  # these move many integers, but cost less than new grids


def on_old_steps(old: Mapping[Layer, Anchored], progress: Progress) -> Iterator[Rounding]:
    return (_with_slack(old, slack, progress) for slack in SLACKS)


def on_half_steps(
    old: Mapping[Layer, Anchored], allocation: Allocation, progress: Progress
) -> Iterator[Rounding]:
    """Halve the steps of ever more layers, first those that add the most drift for their size."""
    rounding = _with_slack(old, SLACKS[-1], progress)
    harm = {
        q.layer: sensitivity * q.error(rounding[q.layer].quantised) / q.values.size
        for q, sensitivity in allocation.sensitivities.items()
        if q.layer in old
    }
    ranked = sorted(harm, key=harm.__getitem__, reverse=True)
    refined = cache(lambda layer: old[layer].round(REFINED_SLACK, split=2))
    before: list[Layer] = []
    for share in REFINED_SHARES:
        if (chosen := _first_that_fit(ranked, share)) != before:
            yield rounding | {layer: refined(layer) for layer in chosen}
        before = chosen
    for slack in LAST_SLACKS:
        yield _with_slack(old, slack, progress) | {layer: refined(layer) for layer in before}


def _with_slack(
    old: Mapping[Layer, Anchored], slack: float, progress: Progress
) -> dict[Layer, Rounded]:
    return round_each({layer: partial(each.round, slack) for layer, each in old.items()}, progress)


def _first_that_fit(layers: list[Layer], share: float) -> list[Layer]:
    room, chosen = share * sum(layer.weights.size for layer in layers), []
    for layer in layers:
        if layer.weights.size <= room:
            chosen.append(layer)
            room -= layer.weights.size
    return chosen
