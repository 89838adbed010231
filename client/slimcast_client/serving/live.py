"""Loaded models and bundles that can take up a new release between two inferences."""

from __future__ import annotations

import copy
import logging
import math
import threading
import time
from dataclasses import dataclass
from typing import Callable, Dict, Iterator, Mapping, Optional, Sequence, Tuple, TypeVar
from weakref import WeakValueDictionary

from slimcast_client.errors import NotInstalledError
from slimcast_client.install.contents import find_slot, slots_of, verified_active
from slimcast_client.install.folder import ModelFolder
from slimcast_client.install.state import Installed
from slimcast_client.runtimes import ReleaseRejectedError
from slimcast_client.serving.model import Model
from slimcast_client.usage.meter import meter_for
from slimcast_codec.errors import SelfTestError, SlimcastError
from slimcast_codec.releases.records import SOLE

PROMPT_TRIES = 3  # of a release that does not load, before there are pauses between them
PAUSE = 20  # times as long as the try took, for each one beyond those, so that few frames are lost

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class _Setback:
    """How loading has gone since the device's last switch."""

    switch: Optional[Tuple[int, Optional[Installed]]] = None  # its number and its release
    tries: int = 0
    next_try: float = -math.inf  # by the monotonic clock
    logged: str = ""


class _Follower:
    """Loads whichever release is active, and knows when that has become another."""

    def __init__(self, folder: ModelFolder, runtime: str) -> None:
        self.folder, self._runtime = folder, runtime
        self._loaded: Optional[Installed] = None
        self._setback = _Setback()

    def load(self, loader: Callable[[Installed], T]) -> Tuple[Installed, T]:
        while True:
            active = verified_active(self.folder)
            try:
                loaded = loader(active)
            except (SlimcastError, OSError):
                if self.folder.state().active == active:  # else it went while loading
                    raise
            else:
                self._loaded = active
                return active, loaded

    def load_newer(self, loader: Callable[[Installed], T]) -> Optional[Tuple[Installed, T]]:
        """Load the active release if it is another one. Each cause of failure is logged once.

        A release that the runtime rejects is not tried again until the device switches.
        """
        began = time.monotonic()
        try:
            state = self.folder.state()
            if (state.switches, state.active) != self._setback.switch:
                self._setback = _Setback((state.switches, state.active))
            if state.active in (None, self._loaded) or began < self._setback.next_try:
                return None
            return self.load(loader)
        except (SlimcastError, OSError, MemoryError) as error:
            self._note(error, began)
            return None

    def _note(self, error: Exception, began: float) -> None:
        setback, cause = self._setback, str(error) or "Memory ran out."
        setback.tries += 1
        if isinstance(error, (ReleaseRejectedError, SelfTestError)):
            setback.next_try = math.inf
        elif setback.tries > PROMPT_TRIES:
            took = time.monotonic() - began
            setback.next_try = began + PAUSE * (setback.tries - PROMPT_TRIES) * took
        if cause != setback.logged:
            log.warning("%s stays on the release that it has. %s", self.folder.name, cause)
        setback.logged = cause

    def model(self, active: Installed, part: str) -> Model:
        slot = find_slot(self.folder, active, part, model=True)
        prepared = active.runtimes[slot.member.name].runtime
        runtime = prepared if self._runtime == "auto" else self._runtime
        meter = meter_for(self.folder.usage, active.place, slot.member.name)
        return Model(slot.place, runtime=runtime, cache=self.folder.cache, meter=meter)


class LiveModel(Model):
    """A loaded model that keeps its release, whatever happens on disk, until `refresh`."""

    release: str
    label: Optional[str]

    def __init__(self, folder: ModelFolder, runtime: str = "auto", part: str = SOLE) -> None:
        self._follower, self._part = _Follower(folder, runtime), part
        self._become(*self._follower.load(self._load))

    def refresh(self) -> bool:
        """Switch to the device's active release if it has changed, and return whether it did.

        It is cheap enough to call between inferences: with nothing new, it reads one small file.
        During a switch, both releases are briefly in memory. If the new release cannot be loaded,
        the cause is logged, the old release keeps serving, and later calls retry.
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


class _Parts(Dict[str, Model]):
    """Models by name, which adds each name that is looked up to `used`."""

    def __init__(self, models: Mapping[str, Model], used: set[str]) -> None:
        super().__init__(models)
        self._used = used

    def __getitem__(self, part: str) -> Model:
        self._used.add(part)
        return super().__getitem__(part)


class LiveBundle:
    """A loaded bundle. `bundle[PART]` is one of its models, and `files` has its plain files.

    `refresh` switches all of them to a new release together, or none of them, including any model
    that the application holds in a variable. Once loaded, the bundle needs no file on disk.
    """

    def __init__(
        self, folder: ModelFolder, runtime: str = "auto", parts: Optional[Sequence[str]] = None
    ) -> None:
        self._follower = _Follower(folder, runtime)
        self._chosen = [parts] if isinstance(parts, str) else parts
        self._handles: WeakValueDictionary[str, Model] = WeakValueDictionary()
        self._handling = threading.Lock()
        self._used: set[str] = set()
        self._first_parts: frozenset[str] = frozenset()
        self._closed = False
        self._snapshot = self._follower.load(self._load)[1]
        self._first_parts = frozenset(self._snapshot)

    def __getitem__(self, part: str) -> Model:
        if part not in self._snapshot.parts:
            raise NotInstalledError(
                f"{self._follower.folder.name} has no loaded part {part!r}; name one of "
                f"{', '.join(self.parts)}."
            )
        with self._handling:
            return self._handles.setdefault(part, copy.copy(self._snapshot[part]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    @property
    def parts(self) -> Tuple[str, ...]:
        return tuple(self._snapshot)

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
        """Return the current models and files, which `refresh` on another thread cannot change."""
        return self._snapshot

    def refresh(self) -> bool:
        """Switch to the device's active release if it has changed, and return whether it did.

        During a switch, both releases are briefly in memory. If any of the new release cannot be
        loaded, or it lacks a part that the application needs, the cause is logged, the whole of the
        old release keeps serving, and later calls retry.
        """
        newer = not self._closed and self._follower.load_newer(self._load)
        if newer:
            self._become(newer[1])
        return bool(newer)

    def close(self) -> None:
        """Free the models' memory now, without waiting for garbage collection."""
        self._closed = True
        for model in self._snapshot.parts.values():
            model.close()
        self._become(self._snapshot)

    def __enter__(self) -> LiveBundle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, active: Installed) -> Snapshot:
        folder = self._follower.folder
        if not active.bundled:
            raise NotInstalledError(f"{folder.name} is one model, not a bundle; use `load`.")
        # The application has run without any part that came later, unless it now holds on to it.
        with self._handling:
            needed = {*self._handles, *(self._used & self._first_parts), *(self._chosen or ())}
        names = dict.fromkeys([*(needed - set(active.parts)), *(self._chosen or active.parts)])
        parts = {name: self._follower.model(active, name) for name in names}
        plain = (slot for slot in slots_of(folder, active) if not slot.member.model)
        files = {slot.member.name: slot.served.read_bytes() for slot in plain}
        return Snapshot(active.id, active.label, _Parts(parts, self._used), files)

    def _become(self, snapshot: Snapshot) -> None:
        with self._handling:
            for name, model in snapshot.parts.items():
                if handle := self._handles.get(name):
                    vars(handle).update(vars(model))
            self._snapshot = snapshot
