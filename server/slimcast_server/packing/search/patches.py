"""Choosing for each layer between its old grid and a new one, by the bytes that devices fetch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.packages.patch import PATCH_PAYS, encode_change
from slimcast_codec.weights import blocks
from slimcast_codec.weights.quantised import Quantised
from slimcast_server.graphs import Layer
from slimcast_server.packing.assembly import Rounding
from slimcast_server.packing.quantiser.anchoring import Anchored, Cost, OldGrid, Rule
from slimcast_server.packing.quantiser.rounding import Quantiser, Rounded
from slimcast_server.packing.resources.cores import on_every_core
from slimcast_server.packing.search.allocation import Allocation
from slimcast_server.progress import Progress

# The rules to try, with their prices in squared steps of a new grid.
RULES = (
    *(Rule(step, 1, price) for step in (2, 1) for price in (0.1, 0.3, 0.8, 2.5, 10)),
    *(Rule(0.5, 2, price) for price in (0.1, 0.4)),
)
# Only new devices fetch the whole package, so its bytes count for the first of these shares of a
# patch's. Where it would grow too large they count for more, up to the second.
PACKAGE_WEIGHTS = (0.15, 100.0)
# A package may grow by the first factor over its base, but not past the second over a fresh one.
MOST_GROWTH, MOST_EXCESS = 1.095, 1.35
BISECTIONS = 16
LEAST_SAVING = 1e-3  # of a plan's cost, for which a layer changes its way
CORRECTIONS = 3  # of the package's estimated size, by its real one

Plan = NDArray[np.intp]  # each layer's way


@dataclass(frozen=True, eq=False)
class _Ways:
    """The ways to round one layer: on its new grid first, and then on its old one by each rule."""

    quantiser: Quantiser
    fresh: Rounded
    costs: Sequence[Cost]
    anchored: Anchored | None = None
    rules: Sequence[Rule] = ()

    @staticmethod
    def new(quantiser: Quantiser, fresh: Rounded, old: OldGrid | None) -> _Ways:
        layer, form = quantiser.layer, fresh.quantised
        size = stored_bytes(layer, form)
        patch = min(_change_bytes(layer, old.form, form), size) if old else size
        return _Ways(quantiser, fresh, [Cost(quantiser.error(form), patch, size)])

    def with_old(self, old: OldGrid | None, step: float) -> _Ways:
        if old is None:
            return self
        anchored = Anchored.of(self.quantiser, old.form, self.quantiser.likely_error(step))
        rules = [replace(rule, price=rule.price * step**2) for rule in RULES]
        costs = [*self.costs, *anchored.costs(rules, old.bytes)]
        return replace(self, costs=costs, anchored=anchored, rules=rules)

    def round(self, way: int) -> tuple[Rounded, float]:
        """Return the layer rounded in this way, and the bytes that it takes in a package."""
        if not (way and self.anchored):
            return self.fresh, self.costs[0].package_bytes
        rounded = self.anchored.round(self.rules[way - 1])
        return rounded, stored_bytes(self.quantiser.layer, rounded.quantised)


class Patcher:
    """Rounds a model for the smallest patch at any loss, in default budgets.

    `fresh` is the rounding that a pack with no base would give. A layer may take it too.
    """

    def __init__(
        self,
        old: Mapping[Layer, OldGrid],
        fresh: Rounding,
        allocation: Allocation,
        progress: Progress,
    ) -> None:
        sensitivities = {q: s for q, s in allocation.sensitivities.items() if q.layer in fresh}
        new = list(
            on_every_core(lambda q: _Ways.new(q, fresh[q.layer], old.get(q.layer)), sensitivities)
        )
        self.fresh_bytes = sum(each.costs[0].package_bytes for each in new)
        self.fresh_patch_bytes = sum(each.costs[0].patch_bytes for each in new)
        loss = sum(each.costs[0].error * sensitivities[each.quantiser] for each in new)
        # Weights that were trained on their grids have no error, so their size bounds the level.
        rounded = Allocation(sensitivities)
        level = max(rounded.level_for(loss), rounded.level_for_bits(8 * self.fresh_bytes) / 2)
        self.fresh_loss = rounded.likely_loss(level)

        def with_old(ways: _Ways) -> _Ways:
            step = level / math.sqrt(sensitivities[ways.quantiser])
            return ways.with_old(old.get(ways.quantiser.layer), step)

        self._layers = list(
            progress(on_every_core(with_old, new), "Trying the old grids", len(new))
        )
        self._old, self._fresh, self._progress = old, fresh, progress
        self._made: dict[_Ways, tuple[int, Rounded, float]] = {}  # each layer's latest
        # (layers, ways). A layer with no old grid has its one way many times.
        table = [np.resize([*map(astuple, e.costs)], (1 + len(RULES), 3)) for e in self._layers]
        errors, self._patches, self._packages = np.moveaxis(np.array(table), 2, 0)
        self._losses = errors * [[each] for each in sensitivities.values()]
        self._costs = self._patches + PACKAGE_WEIGHTS[0] * self._packages
        self._excess = 1.0  # of the package's real size over its estimate

    @property
    def loss_range(self) -> tuple[float, float]:
        """The losses beyond which no layer's way changes."""
        least = self._total(self._losses, self._losses.argmin(1))
        most = self._total(self._losses, self._costs.argmin(1))
        return max(least, 1e-3 * self.fresh_loss), max(1.001 * most, 1e-3 * self.fresh_loss)

    @property
    def usual_room(self) -> float:
        """The bytes that the layers may take, so that a chain of releases cannot keep growing."""
        pairs = ((self._old.get(e.quantiser.layer), e.costs[0]) for e in self._layers)
        before = sum(old.bytes if old else fresh.package_bytes for old, fresh in pairs)
        grown = min(MOST_GROWTH * before, MOST_EXCESS * self.fresh_bytes)
        return max(grown, before, self.fresh_bytes)

    def at(self, loss: float, room: float) -> Rounding | None:
        """Return None unless the layers fit in `room` bytes, and a patch is likely to pay."""
        for _ in range(CORRECTIONS):
            plan = self._plan(loss, room / self._excess)
            patch, package = (self._total(each, plan) for each in (self._patches, self._packages))
            if patch > PATCH_PAYS * self.fresh_bytes or package * self._excess > room:
                return None
            size = self._make(plan)
            self._excess = size / package
            if size <= room:
                made = {each.quantiser.layer: self._made[each][1] for each in self._layers}
                return {**self._fresh, **made}
            self._excess *= 1.003  # so that the next is not just over too
        return None

    def patch_bytes(self, rounding: Rounding) -> int:
        """Return what the layers really take in a patch."""

        def of_layer(ways: _Ways) -> float:
            if rounding[layer := ways.quantiser.layer] is ways.fresh:
                return ways.costs[0].patch_bytes
            return _change_bytes(layer, self._old[layer].form, rounding[layer].quantised)

        return round(sum(on_every_core(of_layer, self._layers)))

    def _plan(self, loss: float, room: float) -> Plan:
        """Weigh the package's bytes just enough to keep it within `room`."""

        def plan(weight: float) -> Plan:
            return self._cheapest(self._patches + weight * self._packages, loss)

        found = _first(plan, lambda p: self._total(self._packages, p) <= room, *PACKAGE_WEIGHTS)
        return self._spending(found, loss, room)

    def _spending(self, plan: Plan, loss: float, room: float) -> Plan:
        """Spend what a plan leaves of both limits, which is much where a few layers are most."""

        def changes(table: NDArray[np.float64]) -> NDArray[np.float64]:
            return np.asarray(table - np.take_along_axis(table, plan[:, None], 1))

        while True:
            allowed = changes(self._losses) <= loss - self._total(self._losses, plan)
            allowed &= changes(self._packages) <= room - self._total(self._packages, plan)
            saved = np.where(allowed, -changes(self._costs), 0)
            layer, way = np.unravel_index(saved.argmax(), saved.shape)
            if saved[layer, way] < LEAST_SAVING * self._total(self._costs, plan):
                return plan
            plan[layer] = way

    def _cheapest(self, costs: NDArray[np.float64], loss: float) -> Plan:
        """Raise the price of loss, in bytes, until the layers' cheapest ways are within `loss`."""
        usual = self.fresh_bytes / loss

        def plan(price: float) -> Plan:
            return np.asarray((costs + price * self._losses).argmin(1))

        return _first(
            plan, lambda p: self._total(self._losses, p) <= loss, 1e-5 * usual, 1e4 * usual
        )

    def _make(self, plan: Plan) -> float:
        """Round the layers whose way has changed, and return the bytes that all take."""
        ways = dict(zip(self._layers, plan.tolist(), strict=True))
        stale = [e for e in ways if e not in self._made or self._made[e][0] != ways[e]]
        made = on_every_core(lambda each: (ways[each], *each.round(ways[each])), stale)
        self._made.update(
            zip(stale, self._progress(made, "Rounding layers", len(stale)), strict=True)
        )
        return sum(size for _, _, size in self._made.values())

    @staticmethod
    def _total(table: NDArray[np.float64], plan: Plan) -> float:
        return float(table[np.arange(len(plan)), plan].sum())


def stored_bytes(layer: Layer, form: Quantised) -> int:
    return sum(len(blocks.encode(block)) for block in _blocks(layer, form))


def _change_bytes(layer: Layer, old: Quantised, new: Quantised) -> int:
    pairs = zip(_blocks(layer, old), _blocks(layer, new), strict=True)
    return sum(len(encode_change(*pair)[1]) for pair in pairs)


def _blocks(layer: Layer, form: Quantised) -> list[Quantised]:
    starts = range(0, len(form.row_factors), layer.block_rows)
    return [form.part(start, start + layer.block_rows) for start in starts]


def _first(
    plan: Callable[[float], Plan], is_enough: Callable[[Plan], bool], low: float, high: float
) -> Plan:
    """Return the plan for the least number that is enough, or else for `high`."""
    if is_enough(lowest := plan(low)):
        return lowest
    for _ in range(BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(plan(middle)) else (middle, high)
    return plan(high)
