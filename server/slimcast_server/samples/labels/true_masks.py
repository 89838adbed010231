"""The masks that people labelled: PNG files in which each colour is a class."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from slimcast_server.errors import SamplesError
from slimcast_server.samples.feeds import MAX_SAMPLES
from slimcast_server.samples.files import SampleFiles
from slimcast_server.samples.label_places import label_files
from slimcast_server.samples.labels.class_lists import GREY, ClassList, mask_classes
from slimcast_server.samples.labels.class_numbers import LEFT_OUT, class_numbers
from slimcast_server.samples.labels.unused_labels import warn_of_unmatched, warn_of_unused

log = logging.getLogger(__name__)

BLACK, WHITE = 0, 0xFFFFFF
VOC_BORDER = 0xE0E0C0
UNLABELLED = {WHITE: LEFT_OUT, VOC_BORDER: LEFT_OUT}  # by custom
DEEP = 1 << 24  # added to a 16-bit value over 255, which no colour holds

Legend = Mapping[int, int]  # each colour's class, or -1 if it is ignored


@dataclass(frozen=True)
class _Picture:
    colours: NDArray[np.int32]  # (height, width)
    palette: tuple[int, ...]  # empty unless the file stores one


def find_masks(files: SampleFiles) -> dict[str, Path]:
    """Find the mask of each image that has one."""
    found = label_files(files.root, files.names, files.labels, ".png")
    if files.labels and not found:
        raise SamplesError(f"{files.labels} has a mask for none of the images; check --labels.")
    if not found:
        warn_of_unused(files, "PNG masks that are named as the images are")
    elif len(found) < len(files.names):
        log.info("%d of %d images have masks.", len(found), len(files.names))
        warn_of_unmatched(files, found)
    return found


def mask_legend(paths: Sequence[Path], names: Sequence[str], classes: int) -> Legend:
    """Decide what each colour means, once for a whole set, since one mask seldom shows it."""
    examples: dict[int, Path] = {}
    palettes = set()
    for path in paths[:: -(-len(paths) // MAX_SAMPLES)]:
        picture = _decode(path)
        examples = dict.fromkeys(_distinct(picture.colours).tolist(), path) | examples
        palettes.add(picture.palette)
    if listed := _list_for(paths):
        return _listed(listed, examples, names, classes)
    if classes > 2 and examples.keys() == {BLACK, WHITE} and len(paths) > 1:
        raise SamplesError(
            f"Masks such as {examples[WHITE]} are only black and white, and the model has "
            f"{classes} classes; save each class's number as its grey level."
        )
    legends = [{BLACK: 0, WHITE: 1}] if classes == 2 else []
    legends += [_greys(classes), UNLABELLED | {_voc_colour(i): i for i in range(min(classes, 255))}]
    if len(palettes) == 1 and any(colour % GREY for colour in examples):
        legends.append(_by_palette(palettes.pop(), classes))
    for legend in legends:
        if examples.keys() <= legend.keys():
            return legend
    odd = max(examples.keys() - _greys(classes).keys())
    raise _no_class(examples[odd], odd, classes)


def read_mask(path: Path, size: tuple[int, int], classes: int, legend: Legend) -> NDArray[np.int32]:
    """Return each pixel's class by the `legend` of its set, or -1 where it is ignored."""
    colours = _decode(path).colours
    if colours.shape != size[::-1]:
        raise SamplesError(
            f"{path} is not of its image's size, {size[0]}x{size[1]}; export it at that size."
        )
    distinct = _distinct(colours)
    if odd := set(distinct.tolist()) - legend.keys():
        raise _no_class(path, max(odd), classes)
    meanings = np.array([legend[colour] for colour in distinct.tolist()], np.int32)
    return meanings[np.searchsorted(distinct, colours)]


def _list_for(paths: Sequence[Path]) -> ClassList | None:
    lists = [each for each in map(mask_classes, sorted({p.parent for p in paths})) if each]
    if other := next((each for each in lists if each.names != lists[0].names), None):
        raise SamplesError(f"{lists[0].path} and {other.path} list different classes; use one set.")
    return lists[0] if lists else None


def _listed(
    listed: ClassList, examples: Mapping[int, Path], names: Sequence[str], classes: int
) -> Legend:
    """CVAT's masks may have the list's colours, or their places in it as greys."""
    as_greys = {_grey(place): name for place, name in enumerate(listed.names.values())}
    known = min(listed.names, as_greys, key=lambda each: len(examples.keys() - each.keys()))
    if odd := sorted(examples.keys() - known.keys() - UNLABELLED.keys()):
        raise SamplesError(f"{examples[odd[0]]} has {_name(odd[0])}, which {listed.path} lacks.")
    by_place = dict(zip(known, range(classes), strict=True)) if len(known) == classes else {}
    used = examples.keys() & known.keys()
    return UNLABELLED | class_numbers(listed.path, known, used, names, by_place)


def _greys(classes: int) -> dict[int, int]:
    return UNLABELLED | {_grey(index): index for index in range(classes)}


def _grey(value: int) -> int:
    return value * GREY if value < 256 else DEEP + value


def _voc_colour(index: int) -> int:
    """Pascal VOC deals a class number's bits to red, green and blue in turn, from the top down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


def _by_palette(palette: Sequence[int], classes: int) -> dict[int, int]:
    """Other colours are numbered by a palette, if every mask has the same one."""
    ignored = dict.fromkeys(palette[255:], LEFT_OUT)
    first = list(palette[:classes])
    return ignored | {colour: i for i, colour in enumerate(first) if first.count(colour) == 1}


def _decode(path: Path) -> _Picture:
    """Read the colours that a viewer shows, however the file stores them."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            if image.mode.startswith("I"):
                values = np.array(image, np.int32)
                greys = np.where(values < 256, values * GREY, DEEP + values)
                return _Picture(np.where(values == 0xFFFF, WHITE, greys).astype(np.int32), ())
            stored = image.getpalette() if image.mode == "P" else None
            pixels = np.asarray(image.convert("RGBA")).view(">u4")[..., 0]
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise SamplesError(f"{path} cannot be read as a PNG mask; replace it.") from error
    colours = (pixels >> 8).astype(np.int32)
    if colours.min() == colours.max() and pixels.min() != pixels.max():
        raise SamplesError(f"{path} is drawn in its transparency alone; give each class a colour.")
    palette = np.reshape(stored or [], (-1, 3)).astype(int) @ (1 << 16, 1 << 8, 1)
    return _Picture(colours, tuple(palette.tolist()))


def _distinct(colours: NDArray[np.int32]) -> NDArray[np.int32]:
    """Look only where a run of one colour ends, which is far quicker than sorting every pixel."""
    flat = colours.ravel()
    return np.unique(np.append(flat[:-1][flat[:-1] != flat[1:]], flat[-1]))


def _name(colour: int) -> str:
    if colour >= DEEP:
        return f"class {colour - DEEP}"
    return f"the colour #{colour:06x}" if colour % GREY else f"class {colour // GREY}"


def _no_class(path: Path, colour: int, classes: int) -> SamplesError:
    return SamplesError(
        f"{path} has {_name(colour)}, and the model has {classes} classes. Save each class's "
        "number as its grey level, or name the colours in a labelmap.txt, as in road:128,64,128."
    )
