"""Sorting samples into scenes as they are read, in a time and memory that do not grow with them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from slimcast_server.samples.looks import SKETCH_VALUES, Look

REMEMBERED = 2048  # samples, about 60 KB each. A view that is not among these last ones is new.
COMPARED = 3  # of them, those with the nearest sketches, beside the very last
# A sample need resemble its scene's first only this much. Were there no such test, a camera that
# turns slowly would stay in one scene, and were it as strict as the other, dusk would begin one.
FIRST_LIKENESS = 0.7


@dataclass(frozen=True)
class _Seen:
    look: Look
    scene: int
    first: Look  # of its scene
    folder: str


class SceneFinder:
    """A scene is one view. Samples that are near one another in time should come together."""

    def __init__(self) -> None:
        self._seen: list[_Seen] = []  # a ring
        self._sketches = np.empty((REMEMBERED, SKETCH_VALUES), np.float32)
        self._squares = np.empty(REMEMBERED, np.float32)
        self._count = 0

    def add(self, look: Look) -> int:
        """Return the sample's scene: that of an earlier sample, or else its own place in order."""
        return self._add(look, self._similar(look))

    def add_picture(self, look: Look, folder: str) -> tuple[int, float] | None:
        """Return its scene and how unlike all earlier ones it is, or None for a near copy.

        Pictures in two folders are never copies: a faint mark may be what makes a part faulty.
        """
        similar = self._similar(look)
        if any(each.folder == folder and look.is_copy(each.look) for each in similar):
            return None
        scene = self._add(look, similar, folder)
        known = (look.difference(each.look) for each in similar if each.scene == scene)
        return scene, min(known, default=np.inf)

    def _similar(self, look: Look) -> list[_Seen]:
        if not (size := len(self._seen)):
            return []
        distances = self._squares[:size] - 2 * (self._sketches[:size] @ look.sketch)
        nearest = np.argpartition(distances, min(COMPARED, size - 1))[:COMPARED]
        places = sorted({*nearest.tolist(), (self._count - 1) % REMEMBERED})
        return [self._seen[place] for place in places]

    def _add(self, look: Look, similar: list[_Seen], folder: str = "") -> int:
        """Of several scenes that fit it joins the oldest, so that a stray one stays small."""
        seen = _Seen(look, self._count, look, folder)
        for each in sorted(similar, key=lambda each: each.scene):
            if look.likeness(each.look) >= 1 and look.likeness(each.first) >= FIRST_LIKENESS:
                seen = _Seen(look, each.scene, each.first, folder)
                break
        place = self._count % REMEMBERED
        self._seen[place : place + 1] = [seen]
        self._sketches[place], self._squares[place] = look.sketch, look.sketch @ look.sketch
        self._count += 1
        return seen.scene
