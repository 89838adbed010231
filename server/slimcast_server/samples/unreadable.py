"""Images that cannot be read: a few are passed over and counted, and more are an error."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path

from PIL.Image import Image

from slimcast_client.vision import ImageError, read_image
from slimcast_server.errors import SamplesError

log = logging.getLogger(__name__)

FEW, FEW_SHARE = 5, 0.01  # whichever is more
NAMED = 10


@dataclass
class ImageReader:
    """Reads `total` images in the folder `root`, from any number of threads."""

    root: Path
    total: int
    _causes: dict[str, str] = field(default_factory=dict)

    def read(self, name: str) -> Image | None:
        try:
            return read_image(self.root / name)
        except ImageError as error:
            self._causes[name] = str(error)
        except OSError as error:
            self._causes[name] = f"{self.root / name}: {error.strerror}."
        if len(self._causes) > max(FEW, FEW_SHARE * self.total):
            raise SamplesError(f"Too many images cannot be read: {self._listed()}")
        return None

    def report(self) -> None:
        if self._causes:
            log.warning("Passed over %d unreadable images: %s", len(self._causes), self._listed())

    def _listed(self) -> str:
        names = sorted(self._causes.copy())
        more = " and more" if len(names) > NAMED else ""
        return f"{', '.join(names[:NAMED])}{more}. {self._causes[names[0]]}"
