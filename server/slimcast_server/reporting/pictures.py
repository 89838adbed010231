"""The page's small images, as addresses that hold their own data."""

import base64
import io
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from slimcast_client.serving import batch_of, drawn, seen_in
from slimcast_client.vision import THRESHOLD
from slimcast_codec.packages.description import Description
from slimcast_codec.packages.package import Package
from slimcast_codec.weights.quantised import Quantised
from slimcast_server.graphs import Runner, emulate_half
from slimcast_server.reporting.subjects import Subject
from slimcast_server.samples import read_sample

MOST_LAYERS, MOST_BASES = 12, 9
THUMBNAIL_SIDE, DRAWING_SIDE = 96, 440


@dataclass(frozen=True)
class Filters:
    layer: str
    count: int
    images: tuple[str, ...]


def basis_filters(package: Package) -> list[Filters]:
    """Draw the bases of convolutions from all through the model: red above zero, blue below."""
    layers = [
        (part, tensor)
        for part, tensor in enumerate(package.manifest.tensors, 1)
        if tensor.grid and len(tensor.shape) == 4 and tensor.grid.taps > 1
    ]
    found = []
    for part, tensor in layers[:: math.ceil(len(layers) / MOST_LAYERS) or 1]:
        block = package.block(package.indices(part)[0])
        assert isinstance(block, Quantised)
        bases = block.bases[:MOST_BASES].reshape(-1, *tensor.shape[2:]).astype(np.float64)
        signed = bases / np.abs(bases).max((1, 2), keepdims=True).clip(min=1)
        colours = 1 - np.stack([-signed, np.abs(signed) * 0.7, signed], -1).clip(min=0)
        images = tuple(_address((255 * each).astype(np.uint8), "png") for each in colours)
        found.append(Filters(tensor.name, len(block.bases), images))
    return found


def side_by_side(
    root: Path, samples: Collection[str], subjects: Sequence[Subject], described: Description
) -> dict[str, list[str]]:
    """Show each image or frame with each model's answer on it, or once if that cannot be drawn.

    Only pixels are copied, so a photo's place and time stay behind.
    """
    names = [port.name for port in described.outputs if port.dtype != "other"]
    shown = subjects if samples and (described.head or described.maps) else ()
    runs = [(s, Runner(emulate_half(s.model), [s.aliases.get(n, n) for n in names])) for s in shown]
    found = {}
    for name in samples:
        image = read_sample(root, name)
        zoom = (DRAWING_SIDE if runs else THUMBNAIL_SIDE) / max(image.size)
        small = image.resize([max(1, round(zoom * side)) for side in image.size])
        pictures = []
        for subject, run in runs:
            feed = batch_of(described, image)
            answer = run({subject.aliases.get(n, n): array for n, array in feed.items()})
            outputs = dict(zip(names, answer.values(), strict=True))
            seen = seen_in(described, outputs, small.size, THRESHOLD, top=1)
            pictures.append(drawn(described, small, seen))
        found[name] = [_address(np.asarray(picture), "jpeg") for picture in pictures or [small]]
    return found


def _address(pixels: np.ndarray, kind: str) -> str:
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
