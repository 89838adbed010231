"""Altered views of frames, which make a few scenes stand for more."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from functools import lru_cache
from random import Random
from statistics import mean

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from slimcast_client.vision import Placement
from slimcast_codec.packages.description import Preprocessing
from slimcast_server.samples.files import SampleFiles
from slimcast_server.samples.footage import is_frame
from slimcast_server.samples.unreadable import ImageReader

Size = tuple[int, int]  # width and height

CACHED_BYTES = 1 << 30
DETAIL = 1.5  # frames are kept at up to this many times the size at which the model sees them
JPEG_QUALITY = 92  # finer than a camera's video
# With this few frames or fewer they are altered most, and with this many or more, least.
FEW, MANY = 2000, 50_000
LEAST_BOLDNESS = 0.15
MOST_TURNS = 11  # in a pass: a frame has one, and two more for each object
# At their boldest: the share of mosaics, the greatest zoom, and the greatest change of colour.
MOSAICS, ZOOM, TINT = 0.6, 1.8, 0.3

# A collage has up to so many pieces. With a quarter as many, rounding costs half as much again.
MOST_PIECES = 60
PIECE_SIDES, PIECE_ZOOMS = (0.06, 0.7), (0.1, 3.0)  # the sides are shares of the input's
RECOLOURED = 0.85  # of the pieces; the others keep the scene's own look
# A recoloured piece has a mean and a deviation between these, in grey levels, as photos have.
MEANS, DEVIATIONS, MOST_GAIN = (50, 190), (25, 75), 8.0


class Views:
    """Draws views of frames, each decided by its seed. Only a bounded cache is in memory."""

    def __init__(
        self,
        files: SampleFiles,
        how: Preprocessing,
        flip: bool = True,
        objects: Mapping[str, int] | None = None,
    ) -> None:
        """A frame with more `objects` is drawn more often. One not listed counts as a usual one."""
        turns = {name: min(1 + 2 * n, MOST_TURNS) for name, n in (objects or {}).items()}
        usual = round(mean(turns.values())) if turns else 1
        self.pool = [name for name in files.names for _ in range(turns.get(name, usual))]
        self._names, self._how, self._flip = files.names, how, flip
        self._reader = ImageReader(files.root, len(files.names))
        # A video is slow to read out of order, so its frames are read once, and kept as JPEGs.
        self._filmed = {name: _jpeg(self._shrunk(name)) for name in files.names if is_frame(name)}
        usual_bytes = 4 * DETAIL**2 * how.height * how.width
        self._frame = lru_cache(int(CACHED_BYTES / usual_bytes) + 1)(self._read)
        self._boldness = float(
            np.interp(math.log(len(files.names)), np.log([FEW, MANY]), [1, LEAST_BOLDNESS])
        )

    @property
    def tint(self) -> float:
        """The greatest change of light, as a share of a pixel's value."""
        return TINT * self._boldness

    def view(self, name: str, seed: int, relit: bool = True) -> Image.Image:
        """Return a crop of the frame, or a mosaic of it and three others, in another light."""
        rng, how = Random(seed), self._how
        if rng.random() < MOSAICS * self._boldness**2:
            view = Image.new("RGB", (how.width, how.height))
            x, y = (round(side * rng.uniform(0.25, 0.75)) for side in view.size)
            names = [name, *rng.choices(self.pool, k=3)]
            for left, right in ((0, x), (x, how.width)):
                for top, bottom in ((0, y), (y, how.height)):
                    size = max(right - left, 1), max(bottom - top, 1)
                    view.paste(self._crop(names.pop(), size, rng, (1 / ZOOM, ZOOM)), (left, top))
        elif rng.random() < self._boldness / 2:
            view = self._crop(name, (how.width, how.height), rng, (1.0, ZOOM))
        else:
            view = self._nearly_whole(name, rng)
        return _relit(view, self.tint, rng) if relit else view

    def collage(self, name: str, seed: int) -> Image.Image:
        """Return a view under cut-outs of any shape, size and colour, the smallest on top.

        Such pictures have the edges, scales and contrasts of photos, whatever the frames show.
        They follow the dead leaves model of natural images (Lee, Mumford and Huang, 2001).
        """
        rng = Random(seed)
        canvas = self.view(name, rng.getrandbits(64))
        place = Placement.of(canvas.size, self._how)
        canvas = canvas.resize((round(place.width), round(place.height)), Image.Resampling.BILINEAR)
        if rng.random() < RECOLOURED:
            canvas = _recoloured(canvas, rng)
        shares = [_between(PIECE_SIDES, rng) for _ in range(rng.randint(0, MOST_PIECES))]
        for share in sorted(shares, reverse=True):
            width, height = (
                max(round(s * share * _between((0.55, 1.8), rng)), 2) for s in canvas.size
            )
            piece = self._crop(rng.choice(self.pool), (width, height), rng, PIECE_ZOOMS)
            if rng.random() < RECOLOURED:
                piece = _recoloured(piece, rng).rotate(rng.choice((0, 0, 90, 270)), expand=True)
            piece.putalpha(_outline(piece.size, rng))
            piece = piece.rotate(rng.gauss(0, 25), Image.Resampling.BILINEAR, expand=True)
            left = round(rng.random() * canvas.width - piece.width / 2)
            top = round(rng.random() * canvas.height - piece.height / 2)
            canvas.paste(piece, (left, top), piece)
        return canvas

    def report(self) -> None:
        self._reader.report()

    def _nearly_whole(self, name: str, rng: Random) -> Image.Image:
        """The frame less a margin, which the model's own preprocessing then pads or crops."""
        frame, margin = self._some_frame(name, rng), 0.1
        width, height = frame.size
        left, top, right, bottom = (round(s * margin * rng.random() ** 2) for s in 2 * frame.size)
        return self._flipped(frame.crop((left, top, width - right, height - bottom)), rng)

    def _crop(self, name: str, size: Size, rng: Random, zooms: tuple[float, float]) -> Image.Image:
        """A part of the frame that fills `size`. At a zoom of 1, the model sees it as usual."""
        frame = self._some_frame(name, rng)
        place = Placement.of(frame.size, self._how)
        zoom = _between(zooms, rng) ** self._boldness
        zoom = max(zoom, size[0] / place.width, size[1] / place.height)
        shares = size[0] / (zoom * place.width), size[1] / (zoom * place.height)
        width, height = (
            min(share, 1) * side for share, side in zip(shares, frame.size, strict=True)
        )
        left, top = rng.random() * (frame.width - width), rng.random() * (frame.height - height)
        box = left, top, left + width, top + height
        return self._flipped(frame.resize(size, Image.Resampling.BILINEAR, box), rng)

    def _flipped(self, image: Image.Image, rng: Random) -> Image.Image:
        return ImageOps.mirror(image) if self._flip and rng.random() < 0.5 else image

    def _some_frame(self, name: str, rng: Random) -> Image.Image:
        while (frame := self._frame(name)) is None:
            name = rng.choice(self._names)
        return frame

    def _read(self, name: str) -> Image.Image | None:
        if name not in self._filmed:
            return self._shrunk(name)
        return Image.open(io.BytesIO(data)).convert("RGB") if (data := self._filmed[name]) else None

    def _shrunk(self, name: str) -> Image.Image | None:
        if (frame := self._reader.read(name)) is None:
            return None
        frame = frame.convert("RGB")
        place = Placement.of(frame.size, self._how)
        share = DETAIL * max(place.width / frame.width, place.height / frame.height)
        size = max(round(frame.width * share), 1), max(round(frame.height * share), 1)
        return frame.resize(size, Image.Resampling.BILINEAR, reducing_gap=2) if share < 1 else frame


def _jpeg(image: Image.Image | None) -> bytes:
    file = io.BytesIO()
    if image:
        image.save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()


def _between(ends: tuple[float, float], rng: Random) -> float:
    """Draw a scale, evenly in its logarithm."""
    return math.exp(rng.uniform(*map(math.log, ends)))


def _relit(image: Image.Image, reach: float, rng: Random) -> Image.Image:
    light = rng.uniform(-1, 1)
    gains = [1 + reach * (light + rng.uniform(-1, 1) / 3) for _ in range(3)]
    return _mapped(image, np.diag(gains), np.zeros(3))


def _recoloured(image: Image.Image, rng: Random) -> Image.Image:
    """Mix the colours at random, and give them a photo's contrast, however dull they were."""
    noise, pixels = np.random.default_rng(rng.getrandbits(64)), np.asarray(image)[::4, ::4]
    means = pixels.mean((0, 1))
    mix = np.eye(3) + noise.normal(0, 0.25, (3, 3))
    mix *= min(rng.uniform(*DEVIATIONS) / ((pixels - means).std() + 1e-3), MOST_GAIN)
    if rng.random() < 0.5:
        mix = noise.permutation(mix)
    if rng.random() < 0.2:
        mix = -mix
    return _mapped(image, mix, rng.uniform(*MEANS) + noise.normal(0, 25, 3) - mix @ means)


def _mapped(image: Image.Image, matrix: np.ndarray, offsets: np.ndarray) -> Image.Image:
    return image.convert("RGB", tuple(np.column_stack([matrix, offsets]).ravel().tolist()))


def _outline(size: Size, rng: Random) -> Image.Image:
    """Return the mask of an ellipse, a polygon or the whole rectangle."""
    draw, kind = ImageDraw.Draw(mask := Image.new("L", size)), rng.random()
    if kind < 0.4:
        draw.ellipse((0, 0, *size), fill=255)
    elif kind < 0.8:
        angles = sorted(rng.uniform(0, math.tau) for _ in range(rng.randint(5, 12)))
        corners = np.array([rng.uniform(0.5, 1) * np.array([np.cos(a), np.sin(a)]) for a in angles])
        draw.polygon(((1 + corners) * size / 2).ravel().tolist(), fill=255)
    else:
        draw.rectangle((0, 0, *size), fill=255)
    return mask
