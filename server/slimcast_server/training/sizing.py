"""What training for a size takes from `pack`: a rounding to start from, and a result to beat."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import onnx
from torch import nn

from slimcast_codec.packages.description import Change, Preprocessing
from slimcast_server.errors import OptionError, SamplesError, TargetError
from slimcast_server.fidelity import Original, Spec, load_original
from slimcast_server.graphs import (
    MIN_WEIGHTS,
    Floats,
    OnnxFile,
    drop_training_notes,
    find_layers,
    fold,
)
from slimcast_server.packing import Calibrated, Goal, Precision, Verified, calibrate, planned_stages
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import Origin, Sample, SampleFiles, spool_samples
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


@dataclass
class Sizing:
    """Its models are exports with the notes that `pack` reads."""

    ratio: float
    samples: Floats
    scratch: IO[bytes]
    original_bytes: int | None = None  # of the file that the run was given, if one was
    _calibrated: Calibrated | None = None  # the original, until the training starts

    def untrained_cost(
        self,
        original: onnx.ModelProto,
        measure: Callable[[onnx.ModelProto], Change],
        progress: Progress = silent,
    ) -> Change:
        log.info("Packing the original, to see what this size costs with no training.")
        cost = measure(self._rounded(original, 0, progress, trellis=True)[0].model)
        log.info("`pack` alone has %s, which the training has to beat.", cost)
        return cost

    def start(
        self, model: nn.Module, exported: onnx.ModelProto, progress: Progress = silent
    ) -> tuple[list[Start], int]:
        """Round the model's layers, and say how many bytes that leaves."""
        log.info("Rounding the weights, to train on from there.")
        layers = find_layers(fold(exported))
        kept = NOTE_BYTES + BIAS_BYTES * sum(math.prod(each.weights.shape[:2]) for each in layers)
        # Without a trellis, any integer can change alone.
        rounded, spare = self._rounded(exported, kept, progress, trellis=False)
        self._calibrated = None
        forms = {layer: each.quantised for layer, each in rounded.rounding.items()}
        if not (starts := list(find_starts(model, forms, rounded.model))):
            raise TargetError(f"No layer has {MIN_WEIGHTS} weights to round; leave out --ratio.")
        return starts, spare

    def _rounded(
        self, model: onnx.ModelProto, kept: float, progress: Progress, trellis: bool
    ) -> tuple[Verified, int]:
        """Return the rounded model, and the bytes that it leaves of the size."""
        drop_training_notes(model)  # an earlier run's
        # The ratio must hold against the given file, and for `pack` against the trained one too.
        whole = min(size := model.ByteSize(), self.original_bytes or size)
        goal = Goal(size=(most := max(int(whole / self.ratio - kept), 1)))
        progress.plan(*planned_stages(goal))
        try:
            if self._calibrated is None or self._calibrated.original.model != model:
                self._calibrated = calibrate(self._with_samples(model, progress), goal)
            shipped = self._calibrated.in_precision(Precision(), goal)
            rounded = self._calibrated.round(shipped, goal, progress, trellis)
        except TargetError as error:
            raise TargetError(f"{error} Leave a margin of a tenth for the training.") from error
        except (OptionError, SamplesError) as error:
            raise DataError(
                "--ratio needs at least 64 different images to train on, in which the model "
                "finds what it looks for; add some."
            ) from error
        return rounded, most - rounded.size

    def _with_samples(self, model: onnx.ModelProto, progress: Progress) -> Original:
        original = load_original(OnnxFile(model, model.ByteSize()), Spec(), None, self.scratch)
        (port,) = ports = original.described.inputs
        images = self.samples[:, None].astype(port.dtype, copy=False)  # each a batch of one
        rows = (
            Sample(Origin("", scene=number), {port.name: image})
            for number, image in enumerate(images)
        )
        feeds, unlabelled = spool_samples(rows, ports, self.scratch), SampleFiles(Path(), (), False)
        return replace(original, feeds=feeds, files=unlabelled, progress=progress)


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
