"""Loaded models and bundles that can take up a new release between two inferences."""

from __future__ import annotations

import copy
import logging
from dataclasses import dataclass
from typing import Callable, Iterator, Mapping, Optional, Sequence, Tuple, TypeVar

from slimcast_client.errors import NotInstalledError
from slimcast_client.install.contents import find_slot, slots_of, verified_active
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.state import Installed
from slimcast_client.model import Model
from slimcast_codec.errors import SlimcastError
from slimcast_codec.records import SOLE

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Follower:
    """Loads whichever release is active, and knows when that has become another."""

    def __init__(self, folder: ModelFolder, runtime: str) -> None:
        self.folder, self._runtime = folder, runtime
        self._considered: Optional[Installed] = None

    def load(self, loader: Callable[[Installed], T]) -> Tuple[Installed, T]:
        while True:
            self._considered = active = verified_active(self.folder)
            try:
                return active, loader(active)
            except (SlimcastError, OSError):
                if self.folder.state().active == active:  # else it went while loading
                    raise

    def load_newer(self, loader: Callable[[Installed], T]) -> Optional[Tuple[Installed, T]]:
        """Load the active release if it is a new one. A failure is logged, and only once."""
        try:
            active = self.folder.state().active
            if active is None or active == self._considered:
                return None
            self._considered = active
            return self.load(loader)
        except (SlimcastError, OSError) as error:
            log.warning("%s stays on the release that it has. %s", self.folder.name, error)
            return None

    def model(self, active: Installed, part: str) -> Model:
        slot = find_slot(self.folder, active, part, model=True)
        prepared = active.runtimes[slot.member.name].runtime
        runtime = prepared if self._runtime == "auto" else self._runtime
        return Model(slot.place, runtime=runtime, cache=self.folder.cache)


class LiveModel(Model):
    """It stays on the release that it loaded, whatever happens on disk, until `refresh`."""

    release: str
    label: Optional[str]

    def __init__(self, folder: ModelFolder, runtime: str = "auto", part: str = SOLE) -> None:
        self._follower, self._part = _Follower(folder, runtime), part
        self._become(*self._follower.load(self._load))

    def refresh(self) -> bool:
        """Move to the active release if that is another one, and say whether it did.

        With nothing new, this reads one small file. Both releases are in memory for a moment. If
        the new one cannot be loaded, that is logged once and the old one goes on serving.
        """
        newer = self._session is not None and self._follower.load_newer(self._load)
        if newer:
            self._become(*newer)
        return bool(newer)

    def _load(self, active: Installed) -> Model:
        return self._follower.model(active, self._part)

    def _become(self, active: Installed, model: Model) -> None:
        vars(self).update(vars(model), release=active.id, label=active.label)


@dataclass(frozen=True)
class Snapshot:
    """A bundle's models and files, all of one release. Nothing changes it."""

    release: str
    label: Optional[str]
    parts: Mapping[str, Model]
    files: Mapping[str, bytes]

    def __getitem__(self, part: str) -> Model:
        return self.parts[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)


class LiveBundle:
    """A bundle's models and files, which `refresh` moves to a new release together or not at all.

    A model that was taken from it moves too. It needs no file once it is constructed.
    """

    def __init__(
        self, folder: ModelFolder, runtime: str = "auto", parts: Optional[Sequence[str]] = None
    ) -> None:
        self._follower = _Follower(folder, runtime)
        self._chosen = [parts] if isinstance(parts, str) else parts
        self._handles: dict[str, Model] = {}
        self._closed = False
        self._become(self._follower.load(self._load)[1])

    def __getitem__(self, part: str) -> Model:
        if part not in self._handles:
            raise NotInstalledError(
                f"{self._follower.folder.name} has no loaded part {part!r}; name one of "
                f"{', '.join(self._handles)}."
            )
        return self._handles[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    @property
    def parts(self) -> Tuple[str, ...]:
        return tuple(self._handles)

    @property
    def files(self) -> Mapping[str, bytes]:
        return self._snapshot.files

    @property
    def release(self) -> str:
        return self._snapshot.release

    @property
    def label(self) -> Optional[str]:
        return self._snapshot.label

    def snapshot(self) -> Snapshot:
        """Return the release in use, for a thread that works on while another one refreshes."""
        return self._snapshot

    def refresh(self) -> bool:
        """Move to the active release if that is another one, and say whether it did.

        Both releases are in memory for a moment. If any of the new one cannot be loaded, or it
        lacks a part that is in use, that is logged once and all of the old one goes on serving.
        """
        newer = not self._closed and self._follower.load_newer(self._load)
        if newer:
            self._become(newer[1])
        return bool(newer)

    def close(self) -> None:
        """Free the models' memory now. Otherwise it goes when the bundle is collected."""
        self._closed = True
        for name, model in self._snapshot.parts.items():
            model.close()
            vars(self._handles[name]).update(vars(model))

    def __enter__(self) -> LiveBundle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, active: Installed) -> Snapshot:
        folder = self._follower.folder
        if not active.bundled:
            raise NotInstalledError(f"{folder.name} is one model, not a bundle; use `load`.")
        names = dict.fromkeys([*self._handles, *(self._chosen or active.parts)])
        parts = {name: self._follower.model(active, name) for name in names}
        plain = (slot for slot in slots_of(folder, active) if not slot.member.model)
        files = {slot.member.name: slot.served.read_bytes() for slot in plain}
        return Snapshot(active.id, active.label, parts, files)

    def _become(self, snapshot: Snapshot) -> None:
        for name, model in snapshot.parts.items():
            vars(self._handles.setdefault(name, copy.copy(model))).update(vars(model))
        self._snapshot = snapshot
