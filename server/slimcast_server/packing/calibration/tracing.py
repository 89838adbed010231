"""One batch forward and back: some of a model's tensors, and how much some others matter."""

from __future__ import annotations

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import TypeVar

import numpy as np
import onnx

from slimcast_codec.packages.parallel import MOST_THREADS
from slimcast_server.errors import ModelError
from slimcast_server.fidelity import Measure, floored
from slimcast_server.graphs import Backward, Floats, Runner, Tensors
from slimcast_server.packing.resources.cores import on_every_core
from slimcast_server.packing.resources.paging import page_out, trim_heap

T = TypeVar("T")
# Takes one batch's tensors and gradients, and its own source of chance.
Digest = Callable[[Tensors, dict[str, Floats], np.random.Generator], T]

MOST_COPIED = 64 << 20  # bytes of matrices, of which the two passes each keep a copy
# Batches are traced side by side for as long as they fit in this many bytes, beside so many copies
# of the model's weights.
TRACED_BYTES, WEIGHT_COPIES = 2200 << 20, 5

log = logging.getLogger(__name__)


class Trace:
    """Gives the tensors in `reads`, and the gradients of those in `starts`.

    The gradients are of a random mix of the values that the measure reads, each by the root of its
    weight. So a gradient times a small error, squared, is on average the loss from that error.
    The model is not kept, as it may be large, so `make` gives it whenever it is needed.
    """

    def __init__(
        self,
        make: Callable[[], onnx.ModelProto],
        starts: Sequence[str],
        reads: Sequence[str],
        measure: Measure | None,
    ) -> None:
        self._measure, model = measure, make()
        page_out()
        weights = sum(4 * math.prod(tensor.dims) for tensor in model.graph.initializer)
        self._room = TRACED_BYTES - WEIGHT_COPIES * weights
        self._backward = Backward(model, set(starts), measure.reads if measure else ())
        matrices = self._backward.matrices
        lent = matrices if sum(each.nbytes for each in matrices.values()) > MOST_COPIED else None
        self._run = Runner(
            model,
            [*reads, *self._backward.reads],
            place="gpu if any",
            lent=lent,
            shapes=self._backward.shapes,
        )
        self._run_plainly = cache(lambda: Runner(make(), reads, place="gpu if any"))
        self._complain = cache(log.info)
        self.unknown = self._backward.unknown
        if lent:  # a graph's nodes refer to each other, so only a collection frees its model
            del model
            gc.collect()
            trim_heap()

    def over(self, feeds: Sequence[Tensors], digest: Digest[T], seed: int = 0) -> Iterator[T]:
        """Trace the batches on every core, and yield what `digest` keeps of each, in order."""

        sizes, batches = [1], enumerate(feeds, seed)

        def trace(numbered: tuple[int, Tensors]) -> T:
            rng = np.random.default_rng(numbered[0])
            tensors, gradients = self._trace(numbered[1], rng)
            held = (*tensors.values(), *gradients.values())
            sizes.append(sum(each.nbytes for each in held if any(each.strides)))
            return digest(tensors, gradients, rng)

        yield from on_every_core(trace, islice(batches, 1), 1)
        threads = min(max(self._room // (2 * max(sizes)), 1), MOST_THREADS)  # with temporary arrays
        yield from on_every_core(trace, batches, threads)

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
