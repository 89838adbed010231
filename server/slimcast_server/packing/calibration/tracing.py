"""One batch forward and back: some of a model's tensors, and how much some others matter."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
import onnx

from slimcast_server.errors import ModelError
from slimcast_server.fidelity import Measure
from slimcast_server.graphs import Backward, Floats, Runner, Tensors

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
        self._model, self._reads, self._measure = model, reads, measure
        self._backward = Backward(model, set(starts), measure.reads if measure else ())
        self._run = Runner(model, [*reads, *self._backward.reads])
        self.unknown = self._backward.unknown

    def __call__(
        self, feed: Tensors, rng: np.random.Generator
    ) -> tuple[Tensors, dict[str, Floats]]:
        if self._measure is None:
            return self._run(feed), {}
        try:
            tensors = self._run(feed)
            seeds = {
                name: np.sqrt(weight, dtype=np.float32) * _signs(tensors[name].shape, rng)
                for name, weight in self._measure.weights(tensors).items()
            }
            with np.errstate(all="ignore"):
                return tensors, self._backward(tensors, seeds)
        except (ModelError, ArithmeticError, ValueError) as error:  # an operator's rarer forms
            log.debug("The backward pass failed: %s", error)
            log.info("This graph gives no gradients, so the package will be a little larger.")
            self._measure, self._run = None, Runner(self._model, self._reads)
            return self(feed, rng)


def _signs(shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    return np.asarray(2 * rng.integers(0, 2, shape, np.int8) - 1, np.float32)
