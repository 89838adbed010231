"""A device's folder of models: what the `slimcast-device` commands and applications call."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Optional

from slimcast_client.errors import DamagedError, NotInstalledError
from slimcast_client.install.folder import CACHE, ModelFolder
from slimcast_client.install.state import Failure, Installed, State
from slimcast_client.paths import local_path
from slimcast_client.release_files import MODEL_FILE
from slimcast_client.runtimes import Skipped
from slimcast_client.stores import Link, open_store
from slimcast_codec.records import check_name, short
from slimcast_codec.redaction import refuse_secret

if TYPE_CHECKING:
    from slimcast_client.install.health import HealthCheck
    from slimcast_client.install.updater import Update
    from slimcast_client.keyfiles import KeyFiles
    from slimcast_client.live import LiveModel
    from slimcast_client.stores.download import Progress

Standing = Literal["current", "pending", "held", "failed", "damaged"]


@dataclass(frozen=True)
class Status:
    name: str
    standing: Standing
    channel: Optional[str]
    sequence: Optional[int]
    release: Optional[str]
    model_sha256: Optional[str]
    path: Optional[Path]
    runtime: Optional[str]
    skipped: tuple[Skipped, ...]  # why no faster runtime is used
    previous: Optional[str]  # what a rollback would go to
    wanted: Optional[str]
    error: Optional[str]
    failures: tuple[Failure, ...]
    saved_bytes: int


class Device:
    """Any number of processes may use one folder at once. Only updating needs to write to it."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = local_path(directory).absolute()
        self.cache = self.directory / CACHE

    def load(self, name: str, runtime: str = "auto") -> LiveModel:
        """The active release, ready to call. "auto" is the runtime that its update prepared."""
        from slimcast_client.live import LiveModel

        refuse_secret(runtime)
        return LiveModel(self.folder(name), runtime)

    def path(self, name: str) -> Path:
        """The active release's ONNX file, verified. It stays until the second update from now."""
        from slimcast_client.install.contents import verified_active

        folder = self.folder(name)
        return folder.release(verified_active(folder).id) / MODEL_FILE

    def update(
        self,
        store: str | Path,
        name: str,
        *,
        trust: KeyFiles = (),
        root: KeyFiles = (),
        channel: Optional[str] = None,
        runtime: str = "auto",
        device_id: Optional[str] = None,
        health: Optional[HealthCheck] = None,
        link: Optional[Link] = None,
        retry: bool = False,
        progress: Optional[Progress] = None,
    ) -> Update:
        """Move to the release that the channel names for this device.

        `trust` is the publishers' `.pub` files, and `root` that of the key which may replace them.
        `channel` and `device_id` are remembered, and at first are "stable" and the serial number.
        `retry` takes a release that was rolled back or has failed here. If this raises, the
        model that was being served still is.
        """
        from slimcast_client.install.channel import Subscription
        from slimcast_client.install.updater import Updater

        refuse_secret(runtime)
        if device_id is not None:
            check_name(device_id, "device id")
        link = link or Link()
        subscription = Subscription(
            open_store(store, link), name, channel, trust=trust, root=root, link=link
        )
        updater = Updater(self.folder(name), subscription, device_id, runtime, health, progress)
        return updater.update(retry=retry)

    def rollback(self, name: str) -> Status:
        """Go back to the previous release, offline, and stay until the channel names a new one."""
        from slimcast_client.install.contents import mend

        folder = self.folder(name)
        previous = self._rollback_target(name, folder.state())
        if not mend(folder, previous.id, previous.model):
            raise DamagedError(
                f"The previous release of {name} is damaged; use `slimcast rollback` to roll back "
                "the channel."
            )

        def go_back(state: State) -> State:
            if self._rollback_target(name, state) != previous:
                raise NotInstalledError(
                    f"An update changed {name} just now; see `slimcast-device status`, and roll "
                    "back again if that is still needed."
                )
            return state.rolled_back()

        folder.change(go_back)
        return self.status(name, verify=False)

    def _rollback_target(self, name: str, state: State) -> Installed:
        if state.previous and not state.fallback:
            raise NotInstalledError(
                f"The previous release of {name}, {short(state.previous.id)}, was withdrawn by its "
                "channel; use `slimcast rollback` to roll back the channel."
            )
        if state.fallback is None or state.fallback.id == state.held:
            raise NotInstalledError(
                f"{self.directory} has no earlier release of {name} to go back to; use "
                "`slimcast rollback` to roll back the channel."
            )
        return state.fallback

    def names(self) -> list[str]:
        return [folder.name for folder in ModelFolder.all_in(self.directory)]

    def status(self, name: str, *, verify: bool = True) -> Status:
        """Nothing is changed. `verify` hashes the active release, to notice damage."""
        from slimcast_client.install.contents import has_model, has_package

        folder = self.folder(name)
        if not folder.path.is_dir():
            raise folder.not_installed()
        state = folder.state()
        active, seen = state.active, state.seen.get(state.channel or "")
        standing, failure = _standing(state), state.failure_of(state.wanted)
        if verify and active:
            place = folder.release(active.id)
            if not (has_model(place, active.model) and has_package(place, active.model)):
                standing = "damaged"
        return Status(
            name=name,
            standing=standing,
            channel=state.channel,
            sequence=seen.sequence if seen else None,
            release=active.id if active else None,
            model_sha256=active.model.sha256 if active else None,
            path=folder.release(active.id) / MODEL_FILE if active else None,
            runtime=active.prepared.runtime if active else None,
            skipped=active.prepared.skipped if active else (),
            previous=state.fallback.id if state.fallback else None,
            wanted=state.wanted,
            error=state.error or (failure.cause if failure and standing == "failed" else None),
            failures=state.failures,
            saved_bytes=state.saved_bytes,
        )

    def folder(self, name: str) -> ModelFolder:
        return ModelFolder(self.directory, name)


def _standing(state: State) -> Standing:
    if state.damaged:
        return "damaged"
    if state.active and state.active.id == state.wanted and not state.error:
        return "current"
    if state.error or state.failure_of(state.wanted):
        return "failed"
    return "held" if state.held and state.held == state.wanted else "pending"
