"""What `pack` alone makes of the original, which training for the same size has to beat.

Training starts from a far rougher rounding than `pack`'s, so a short run ends worse than none.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from slimcast_codec.description import Change
from slimcast_server import packing
from slimcast_server.errors import OptionError, SamplesError, TargetError
from slimcast_server.graphs import Floats, Notes, write_notes

log = logging.getLogger(__name__)

SAMPLES, SAMPLE_BATCHES = 80, 10  # a few more than `pack` needs, as copies count once


def untrained_cost(
    original: onnx.ModelProto,
    notes: Notes,
    samples: Floats,
    size: float,
    measure: Callable[[onnx.ModelProto], Change],
) -> Change | None:
    """Pack the original into `size` bytes and `measure` it, or return None if `pack` cannot."""
    log.info("Packing the original, to see what this size costs with no training.")
    (model := onnx.ModelProto()).CopyFrom(original)
    write_notes(model, notes)
    with TemporaryDirectory() as name:
        source, data, package = (Path(name, each) for each in ("a.onnx", "b.npy", "c.slim"))
        onnx.save(model, source)
        np.save(data, samples)
        try:
            with _quietly():
                packing.pack(source, package, data=data, size=int(size))
        except TargetError:
            log.info("`pack` alone cannot reach this size.")
            return None
        except (OptionError, SamplesError):
            log.warning("The images are too few or too empty to compare the result with `pack`'s.")
            return None
        cost = measure(onnx.load(packing.unpack(package, source, force=True).path))
    log.info("`pack` alone has %s, which the training has to beat.", cost)
    return cost


def require_better(trained: Change | None, untrained: Change | None) -> None:
    """Fail unless the gap could be chance, taking each drop for a count of spoilt images."""
    if not trained or not untrained:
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
