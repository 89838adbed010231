"""One batch forward and back: some of a model's tensors, and how much some others matter."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TypeVar

import numpy as np
import onnx

from slimcast_server.errors import ModelError
from slimcast_server.fidelity import Measure, floored
from slimcast_server.graphs import Backward, Floats, Runner, Tensors
from slimcast_server.packing.cores import on_every_core

T = TypeVar("T")
# Takes one batch's tensors and gradients, and its own source of chance.
Digest = Callable[[Tensors, dict[str, Floats], np.random.Generator], T]

log = logging.getLogger(__name__)


class Trace:
    """Gives the tensors in `reads`, and the gradients of those in `starts`.

    The gradients are of a random mix of the values that the measure reads, each by the root of its
    weight. So a gradient times a small error, squared, is on average the loss from that error.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        starts: Sequence[str],
        reads: Sequence[str],
        measure: Measure | None,
    ) -> None:
        self._measure = measure
        self._backward = Backward(model, set(starts), measure.reads if measure else ())
        runner = partial(Runner, model, place="gpu if any")
        self._run = runner([*reads, *self._backward.reads])
        self._run_plainly = cache(partial(runner, reads))
        self._complain = cache(log.info)
        self.unknown = self._backward.unknown

    def over(self, feeds: Sequence[Tensors], digest: Digest[T], seed: int = 0) -> Iterator[T]:
        """Trace the batches on every core, and yield what `digest` keeps of each, in order."""

        def trace(numbered: tuple[int, Tensors]) -> T:
            rng = np.random.default_rng(numbered[0])
            return digest(*self._trace(numbered[1], rng), rng)

        return on_every_core(trace, enumerate(feeds, seed))

    def _trace(self, feed: Tensors, rng: np.random.Generator) -> tuple[Tensors, dict[str, Floats]]:
        if self._measure is None:
            return self._run(feed), {}
        try:
            tensors = self._run(feed)
            tensors |= floored({name: tensors[name] for name in self._measure.reads})
            seeds = {
                name: np.sqrt(weight, dtype=np.float32) * _signs(tensors[name].shape, rng)
                for name, weight in self._measure.weights(tensors).items()
            }
            with np.errstate(all="ignore"):
                return tensors, self._backward(tensors, seeds)
        except (ModelError, ArithmeticError, ValueError) as error:  # an operator's rarer forms
            log.debug("The backward pass failed: %s", error)
            self._complain("This graph gives no gradients, so the package will be a little larger.")
            return self._run_plainly()(feed), {}


def _signs(shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    return np.asarray(2 * rng.integers(0, 2, shape, np.int8) - 1, np.float32)
