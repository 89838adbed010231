"""Finding a segmenter's maps among its outputs, and proving which axes are the image's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
from msgspec import structs

from slimcast_client.vision import masks_of, planes_of
from slimcast_codec.packages.description import Layout, Maps
from slimcast_server.errors import OptionError
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.fidelity.measures.probabilities import are_probabilities, sums_to_one
from slimcast_server.fidelity.recognising.shifting import Shifter, step_along
from slimcast_server.fidelity.recording import Recording

ASPECT_TOLERANCE = 0.2  # between the input's sides and the maps'
BATCHES = 8  # enough to see which kind of values a map has, and how it moves
BATCHES_RANKED = 64  # to find the masks that show the most
MOST_MISFIT = 0.6  # of the one to beat. DeepLabV3 has under 0.5 read rightly, and over 0.8 wrongly
LARGEST_LOGIT = 1e4  # beyond which a value is a mask's, and would drown the others

Size = tuple[int, int]  # width and height


def find_maps(
    seen: Recording,
    names: Sequence[str],
    size: Size,
    layout: Layout,
    real: bool,
    known: Maps | None = None,
) -> Maps:
    """Return the maps in the first output that moves as the image, of this `layout`, does.

    `known` maps stand for any output that they fit. Inputs that are not `real`, or whose masks are
    all blank, prove little, so they are asked only to choose between readings.
    """
    readings = [maps for name in names for maps in _readings(seen, name, size)]
    if not readings:
        raise OptionError("No output is a map of the image; give another --task.")
    for maps in readings:
        if known and (known.count, known.layout) == (maps.count, maps.layout):
            return structs.replace(known, output=maps.output)
    outputs = list(dict.fromkeys(maps.output for maps in readings))
    shifter = Shifter(seen, outputs, layout)
    for name in outputs:
        rivals = [maps for maps in readings if maps.output == name]
        edges = [_edges(rivals[0], each[name]) for each in seen.outputs[:BATCHES_RANKED]]
        if len(rivals) == 1 and not (real and any(edges)):
            return rivals[0]
        busiest = np.argsort(edges)[::-1][:BATCHES].tolist()
        if proved := _proved(rivals, seen, shifter, busiest, size):
            return proved
    tried = "; ".join(f"{each.output!r} as {each.count} maps in {each.layout}" for each in readings)
    advice = "check --preprocess and the samples, or give --task other" if real else "give --data"
    raise OptionError(
        f"No output's maps move with the image when it is shifted (tried {tried}); {advice}."
    )


def _readings(seen: Recording, name: str, size: Size) -> Iterator[Maps]:
    """Yield each layout in which the output has the image's proportions."""
    output = seen.outputs[0][name]
    for layout in get_args(Layout):
        sides = output.shape[-2:] if layout == "nchw" else output.shape[-3:-1]
        if len(sides) != 2 or min(sides) < 2 or output.ndim > 4:
            continue
        count, rest = divmod(output.size, seen.batch * sides[0] * sides[1])
        if rest or abs(np.log(sides[1] / sides[0] * size[1] / size[0])) >= ASPECT_TOLERANCE:
            continue
        maps = Maps(name, "logits", count, layout)
        planes = np.concatenate([planes_of(maps, each[name]) for each in seen.outputs[:BATCHES]])
        if count == 1 and (planes == np.rint(planes)).all():
            yield structs.replace(maps, values="classes")
        elif sums_to_one(planes, 1):
            yield structs.replace(maps, values="softmax")
        elif output.dtype.kind == "f":
            yield structs.replace(maps, values="sigmoid") if are_probabilities(planes) else maps


def _edges(maps: Maps, output: Array) -> int:
    return int(np.count_nonzero(np.diff(masks_of(maps, output))))


def _proved(
    rivals: Sequence[Maps], seen: Recording, shifter: Shifter, batches: Sequence[int], size: Size
) -> Maps | None:
    """Shift one sample after another, until just one reading follows them along both axes."""
    misfits = np.zeros((len(rivals), 2, 2))  # (readings, axes, the misfit and the one to beat)
    for batch in batches:
        misfits += [
            [_misfits(maps, seen, shifter, batch, axis, side) for axis, side in enumerate(size)]
            for maps in rivals
        ]
        follows = misfits[..., 0] < MOST_MISFIT * misfits[..., 1]
        untested = ~misfits.any(2)  # as across a band that is narrower than the shift
        following = np.flatnonzero((follows | untested).all(1) & follows.any(1))
        if len(following) == 1:
            return rivals[int(following[0])]
    return None


def _misfits(
    maps: Maps, seen: Recording, shifter: Shifter, batch: int, axis: int, side: int
) -> list[float]:
    """Return how far what a second shift changes is from what the first did, moved along with it.

    The second figure is the misfit to beat: that of not moving it, or that of unrelated changes.
    Changes are compared, since they lack all that a model puts at fixed places, such as a road at
    the bottom. `axis` is 0 for x and 1 for y, and `side` is the image's along it.
    """

    def lines(output: Array) -> Array:
        planes = planes_of(maps, output).astype(np.float32).clip(-LARGEST_LOGIT, LARGEST_LOGIT)
        return np.moveaxis(planes, 3 - axis, 0)

    still = lines(seen.outputs[batch][maps.output])
    pixels = max(step_along(side), round(side / len(still)))
    cells = max(round(pixels * len(still) / side), 1)
    once, twice = (
        lines(shifter(batch, (0, far) if axis else (far, 0))[maps.output])
        for far in (pixels, 2 * pixels)
    )
    # Cells that the model masks out never change, so nothing can be followed into or out of them.
    others = (lines(each[maps.output]) for each in seen.outputs[:BATCHES])
    live = np.any([each != still for each in (once, twice, *others)], 0)
    live &= np.roll(live, cells, 0)

    def centred(change: Array) -> Array:
        """A shift keeps each line's mean, but for the model's opinion of the whole scene."""
        return np.asarray(live * (change - (live * change).sum(0) / live.sum(0).clip(1)))

    first, second = centred(once - still), centred(twice - once)
    moved = np.square(second - centred(np.roll(once - still, cells, 0))).sum()
    unrelated = np.square(first).sum() + np.square(second).sum()
    return [float(moved), float(min(np.square(second - first).sum(), unrelated))]
