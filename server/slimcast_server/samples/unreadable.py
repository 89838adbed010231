"""Reading images and frames by name. A few unreadable are passed over, and more are an error."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from PIL.Image import Image

from slimcast_client.vision import ImageError, is_video, read_image
from slimcast_server.errors import SamplesError
from slimcast_server.samples.footage import Footage, FrameName

log = logging.getLogger(__name__)

FEW, FEW_SHARE = 5, 0.01  # whichever is more
NAMED = 10


def read_sample(root: Path, name: str) -> Image:
    """Read one image or frame by its name."""
    if frame := FrameName.parse(name):
        with closing(Footage(root, frame.video)) as footage:
            return footage.read(frame)
    return read_image(root / name)


@dataclass
class ImageReader:
    """Reads `total` images in the folder `root`, from any number of threads.

    Each thread keeps its place in a video, so frames are quickest to read in their order.
    """

    root: Path
    total: int
    _causes: dict[str, str] = field(default_factory=dict)
    _thread: threading.local = field(default_factory=threading.local)

    def read(self, name: str, least: int | None = None) -> Image | None:
        """An image may be reduced to sides of `least` pixels, if that is quicker."""
        with self.passing_over(name):
            if frame := FrameName.parse(name):
                return self._footage(frame.video).read(frame)
            return read_image(self.root / name, least)
        return None

    @contextmanager
    def passing_over(self, name: str) -> Iterator[None]:
        """Count this file as unreadable, if the block fails to read it."""
        try:
            yield
            return
        except ImageError as error:
            self._causes[name] = str(error)
        except OSError as error:
            self._causes[name] = f"{self.root / name}: {error.strerror}."
        if len(self._causes) > max(FEW, FEW_SHARE * self.total):
            raise SamplesError(f"Too many {self._kind()} cannot be read: {self.listed()}")

    def report(self) -> None:
        if self._causes:
            what = f"{len(self._causes)} unreadable {self._kind()}"
            log.warning("Skipped %s: %s", what, self.listed())

    def listed(self) -> str:
        names = sorted(self._causes.copy())
        more = " and more" if len(names) > NAMED else ""
        return f"{', '.join(names[:NAMED])}{more}. {self._causes[names[0]]}"

    def _kind(self) -> str:
        return "files" if any(map(is_video, self._causes.copy())) else "images"

    def _footage(self, video: str) -> Footage:
        footage: Footage | None = getattr(self._thread, "footage", None)
        if footage is None or footage.name != video:
            self._thread.footage = opened = Footage(self.root, video)
            if footage:
                footage.close()
            return opened
        return footage
