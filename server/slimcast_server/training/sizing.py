"""What training for a size takes from `pack`: a rounding to start from, and a result to beat."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from torch import nn

from slimcast_codec.packages.description import Change, Preprocessing
from slimcast_codec.packages.package import Package
from slimcast_server import packing
from slimcast_server.errors import OptionError, SamplesError, TargetError
from slimcast_server.graphs import MIN_WEIGHTS, Floats, drop_training_notes, find_layers, fold
from slimcast_server.training.errors import DataError
from slimcast_server.training.loop import Start, find_starts

log = logging.getLogger(__name__)

# The least are a few more than `pack` needs, as copies count once.
SAMPLE_PIXELS, FEWEST_SAMPLES, MOST_SAMPLES, FEWEST_BATCHES = 16_000_000, 80, 512, 10
# Kept back from the size: for the notes on what the run cost, and for each slightly longer bias.
NOTE_BYTES, BIAS_BYTES = 200, 0.25


def sample_count(how: Preprocessing, batch: int = 1) -> int:
    least = max(FEWEST_SAMPLES, FEWEST_BATCHES * batch)
    return max(least, min(SAMPLE_PIXELS // (how.height * how.width), MOST_SAMPLES))


@dataclass(frozen=True)
class Sizing:
    """Its models are exports with the notes that `pack` reads."""

    ratio: float
    samples: Floats
    original_bytes: int | None = None  # of the file that the run was given, if one was

    def untrained_cost(
        self, original: onnx.ModelProto, measure: Callable[[onnx.ModelProto], Change]
    ) -> Change:
        log.info("Packing the original, to see what this size costs with no training.")
        with self._packed(original, 0, trellis=True) as (_, rebuilt, _):
            cost = measure(rebuilt)
        log.info("`pack` alone has %s, which the training has to beat.", cost)
        return cost

    def start(self, model: nn.Module, exported: onnx.ModelProto) -> tuple[list[Start], int]:
        """Round the model's layers, and say how many bytes that leaves."""
        log.info("Rounding the weights, to train on from there.")
        layers = find_layers(fold(exported))
        kept = NOTE_BYTES + BIAS_BYTES * sum(math.prod(each.weights.shape[:2]) for each in layers)
        with self._packed(exported, kept, trellis=False) as (package, rebuilt, spare):
            forms = packing.read_grids(package, layers)
        if not (starts := list(find_starts(model, forms, rebuilt))):
            raise TargetError(f"No layer has {MIN_WEIGHTS} weights to round; leave out --ratio.")
        return starts, spare

    @contextmanager
    def _packed(
        self, model: onnx.ModelProto, kept: float, trellis: bool
    ) -> Iterator[tuple[Package, onnx.ModelProto, int]]:
        """Yield the package, its model, and the bytes that it leaves of the size."""
        drop_training_notes(model)  # an earlier run's
        # The ratio must hold against the given file, and for `pack` against the trained one too.
        whole = min(size := model.ByteSize(), self.original_bytes or size)
        most = max(int(whole / self.ratio - kept), 1)
        with TemporaryDirectory() as name:
            source, data, path = (Path(name, each) for each in ("a.onnx", "b.npy", "c.slim"))
            onnx.save(model, source)
            np.save(data, self.samples)
            try:
                with _quietly():
                    packing.pack(
                        source, path, data=data, size=most, max_drift=math.inf, trellis=trellis
                    )
            except TargetError as error:
                raise TargetError(f"{error} Leave a tenth to spare for the training.") from error
            except (OptionError, SamplesError) as error:
                raise DataError(
                    "--ratio needs at least 64 different images to train on, in which the model "
                    "finds what it looks for; add some."
                ) from error
            rebuilt = onnx.load(packing.unpack(path, source, force=True).path)
            with Package(path) as package:
                yield package, rebuilt, most - package.size


def require_better(trained: Change, untrained: Change | None) -> None:
    """Fail unless the gap could be chance, taking each drop for a count of spoilt images."""
    if not untrained:
        return
    chance = math.sqrt(100 * (abs(trained.drop) + abs(untrained.drop)) / trained.samples)
    if round(trained.drop - untrained.drop - chance, 6) > 0:
        raise TargetError(
            f"The result has {trained}, where `pack` alone has {untrained}. Pack the original "
            "with the same --ratio, or train for longer and on more images, in a new folder; or to "
            "accept it, repeat the command with --max-drop."
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """`pack`'s advice is about options that `train` does not have."""
    server = logging.getLogger("slimcast_server")
    level = server.level
    server.setLevel(logging.ERROR)
    try:
        yield
    finally:
        server.setLevel(level)
