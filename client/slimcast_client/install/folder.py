"""One model's folder on a device. Replacing `state.json` is the switch; all else leads up to it.

models/NAME/state.json, state.copy.json, current
models/NAME/releases/ID/package.slim, manifest.json.zst, model.onnx, runtime/, and *.part
models/NAME/releases/ID/parts/PART/ and files/, in a bundle
models/NAME/releases/ID-MARK/, the same for one choice of a release's variants
models/NAME/usage/, where applications leave their figures
"""

from __future__ import annotations

import hashlib
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Callable, ClassVar, ContextManager, Optional

import msgspec

from slimcast_client.errors import NotInstalledError
from slimcast_client.install.links import CURRENT, point_links
from slimcast_client.install.state import Installed, State
from slimcast_client.runtimes.release_files import FILES, MODEL_FILE, PARTS, RELEASE_FOLDER
from slimcast_client.system.disk import locked, replace_or_overwrite
from slimcast_client.usage import Figures
from slimcast_client.usage.handed_in import collect
from slimcast_client.usage.ledgers import UsageFolder
from slimcast_codec.files import TEMPORARY_SUFFIX
from slimcast_codec.releases.documents import Document, DocumentError, NewerDocumentError, decode
from slimcast_codec.releases.records import NAME, check_name

MODELS, CACHE = "models", "cache"
PARTIAL_SUFFIX = ".part"
MAX_STATE_BYTES = 8_000_000  # three bundles of the most parts, with long reasons for each runtime
SPARE_STATE_BYTES = 2_000  # of trailing spaces, into which the state can grow on a full disk

log = logging.getLogger(__name__)


class StateFile(Document, frozen=True):
    # 2 names a bundle and 3 a variant, which the readers of the formats before would drop.
    NEWEST_FORMAT: ClassVar[int] = 3

    state: msgspec.Raw
    sha256: str  # of `state`, since a flipped bit can leave valid JSON


class ModelFolder:
    """Reading takes no lock and no write permission."""

    def __init__(self, device: Path, name: str) -> None:
        self.device, self.name = device, name
        self.path = device / MODELS / check_name(name, "model name")
        self.cache = device / CACHE
        self.current = self.path / CURRENT
        self.usage = UsageFolder(self.path / "usage")
        self._releases = self.path / "releases"
        self._copies = (self.path / "state.json", self.path / "state.copy.json")

    @classmethod
    def all_in(cls, device: Path) -> list[ModelFolder]:
        paths = sorted((device / MODELS).glob("*"))
        return [cls(device, p.name) for p in paths if NAME.fullmatch(p.name) and p.is_dir()]

    def release(self, place: str) -> Path:
        return self._releases / place

    def served_folder(self, installed: Installed) -> Path:
        """Return the folder that `current` leads to while this release is active."""
        place = self.release(installed.place)
        return place / FILES if installed.bundled else place

    def served_path(self, installed: Installed) -> Path:
        """Return a release's ONNX file, or a bundle's folder of models and files."""
        folder = self.served_folder(installed)
        return folder if installed.bundled else folder / MODEL_FILE

    def not_installed(self) -> NotInstalledError:
        return NotInstalledError(
            f"{self.device} has no active release of {self.name}; run `slimcast-device update`, or "
            "check the name and the folder."
        )

    def updating(self) -> ContextManager[None]:
        """The lock that is held for a whole update."""
        return locked(self.path / "update.lock", f"Waiting for another update of {self.name}.")

    def changing(self) -> ContextManager[None]:
        """The lock that is held for moments, so that a rollback never waits for a download."""
        return locked(self.path / "state.lock")

    def state(self) -> State:
        return self._read(self._copies[0]) or self._read(self._copies[1]) or State()

    def change(self, transition: Callable[[State], State]) -> State:
        """Apply `transition` durably. Nothing is written if nothing changes, to spare the flash."""
        with self.changing():
            before = self.state()
            state = transition(before)
            self._save(state)
            if state.switches != before.switches:
                with suppress(OSError):  # the switch stands, and `settle_links` tells of this
                    self._point_links(state)
            return state

    def settle_links(self) -> None:
        """Make `current` agree with the state, as it may not after a kill or in an older folder."""
        with self.changing():
            self._point_links(self.state())

    def clean_up(self) -> None:
        """Remove what no kept or wanted release needs. The caller holds `updating`."""
        with self.changing():
            state = self.state()
            self._save(state)  # or the copy could name a release that is about to go
            with suppress(OSError):
                self._point_links(state)
            failure = state.failure_of(state.wanted)
            coming = None if failure and failure.fault == "release" else state.wanted
            for folder in self._releases.glob("*"):
                named = RELEASE_FOLDER.fullmatch(folder.name)
                if named and named[1] != coming and not self.uses(folder):
                    shutil.rmtree(folder, ignore_errors=True)
            for parent in (".", "releases/*", f"releases/*/{FILES}", f"releases/*/{PARTS}/*"):
                for leftover in list(self.path.glob(f"{parent}/.*{TEMPORARY_SUFFIX}")):
                    leftover.unlink()

    def tend_usage(self) -> None:
        """Count the figures that programs have handed in, and drop those of releases that went."""
        kept = {release.place: release.runtimes for release in self.state().kept}
        if kept:
            with suppress(OSError):
                self.usage.make()
            collect(self.usage, kept)
            self.usage.keep_only(kept)

    def figures(self, installed: Installed) -> Figures:
        usage = self.usage.read(installed.place)
        parts = {part: usage[part] for part in installed.runtimes if part in usage}
        runtime = installed.prepared.runtime
        return Figures(installed.id, installed.label, runtime, installed.cost, parts)

    def uses(self, place: Path) -> bool:
        """Say whether this is a kept release's folder, or one that `current` could not leave."""
        kept = (release.place for release in self.state().kept)
        return place.name in (*kept, *self.current.resolve().parts[-2:])

    def _point_links(self, state: State) -> None:
        active, previous = (
            self.served_folder(each).relative_to(self.path) if each else None
            for each in (state.active, state.previous)
        )
        point_links(self.path, active, previous)

    def _read(self, path: Path) -> Optional[State]:
        """Read one copy. A newer format that only this one states, of the same state, is damage."""
        try:
            return _read_state(path)
        except NewerDocumentError:
            (other,) = set(self._copies) - {path}
            if _read_state(other) and len({_before_format(each) for each in self._copies}) == 1:
                return None
            raise

    def _save(self, state: State) -> None:
        """Write the copies in turn, a damaged one first, so that one is always whole."""
        contents = msgspec.json.encode(state)
        digest = hashlib.sha256(contents).hexdigest()
        version = max((3 if r.variant else 2 if r.bundled else 1 for r in state.kept), default=1)
        file = StateFile(msgspec.Raw(contents), digest, format=version)
        stored = {path: self._read(path) for path in self._copies}
        for path in sorted(stored, key=lambda path: stored[path] is not None):
            if stored[path] != state:
                if stored[path] is None and path.exists():
                    log.warning("%s was damaged, and is being written again.", path)
                replace_or_overwrite(path, msgspec.json.encode(file), SPARE_STATE_BYTES)


def _before_format(path: Path) -> bytes:
    """Return the state and its checksum, which come first in the file."""
    return path.read_bytes().rpartition(b'"format"')[0]


def _read_state(path: Path) -> Optional[State]:
    """None if the file is missing or damaged."""
    try:
        with path.open("rb") as source:
            file = decode(source.read(MAX_STATE_BYTES), StateFile, str(path))
        contents = bytes(file.state)
        if hashlib.sha256(contents).hexdigest() == file.sha256:
            return decode(contents, State, str(path))
    except (NewerDocumentError, PermissionError):
        raise
    except (OSError, DocumentError):
        pass
    return None
