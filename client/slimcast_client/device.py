"""A device's folder of models: what the `slimcast-device` commands and applications call."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Mapping, Optional, Sequence

from slimcast_client.errors import DamagedError, NotInstalledError
from slimcast_client.install.folder import CACHE, ModelFolder
from slimcast_client.install.state import Failure, Installed, PassedOver, State
from slimcast_client.runtimes import Prepared, Skipped
from slimcast_client.stores import Link, open_store
from slimcast_client.system.paths import local_path
from slimcast_client.usage import Figures, FrameCheck
from slimcast_codec.redaction import refuse_secret
from slimcast_codec.releases.records import check_name
from slimcast_codec.releases.targets import listed

if TYPE_CHECKING:
    from slimcast_client.install.health import HealthCheck
    from slimcast_client.install.on_switch import OnSwitch
    from slimcast_client.install.updater import Update
    from slimcast_client.serving.live import LiveBundle, LiveModel
    from slimcast_client.stores.download import OnBytes
    from slimcast_client.system.keyfiles import KeyFiles

Standing = Literal["current", "pending", "held", "failed", "damaged"]


@dataclass(frozen=True)
class Status:
    """What a device has of one model, and how its last update went.

    Releases are given by their ids. `release` is the active one, and `wanted` is the one that the
    channel last offered to this device. `standing` is "current" if those are the same, "pending" if
    the wanted one is not yet installed or is on trial, "held" if it was rolled back on this device,
    "failed" if an update failed, and "damaged" if the active release must be fetched again.
    """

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
    label: Optional[str] = None
    note: Optional[str] = None
    previous_label: Optional[str] = None
    wanted_label: Optional[str] = None
    parts: Mapping[str, Prepared] = field(default_factory=dict)  # a bundle's models
    files: tuple[str, ...] = ()  # a bundle's plain files
    target: Optional[str] = None  # what the device is, as stated or found
    variant: Optional[str] = None  # of the active release
    passed_over: tuple[PassedOver, ...] = ()  # why it has no better one
    figures: Optional[Figures] = None  # of the active release
    previous_figures: Optional[Figures] = None  # of the one that it replaced
    frame_check: Optional[FrameCheck] = None  # of the last release that was prepared


class Device:
    """The folder in which a device keeps its models: load them, update them and roll them back.

    Any number of processes may use one folder at once. Loading a model needs no write permission.
    Expected failures raise `SlimcastError`, with a message that gives the cause and the remedy.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = local_path(directory).absolute()
        self.cache = self.directory / CACHE

    def load(self, name: str, runtime: str = "auto") -> LiveModel:
        """Load the active release of a model, verified and ready to call.

        `name` may be NAME/PART for one model of a bundle. To use several of a bundle's models, call
        `load_bundle`. The runtime "auto" is the one that the update chose and prepared. Raises
        `SlimcastError` if no release is installed, or if it is damaged or cannot be loaded.
        """
        from slimcast_client.serving.live import LiveModel

        refuse_secret(runtime)
        folder, part = self._folder_and_part(name)
        return LiveModel(folder, runtime, part)

    def load_bundle(
        self, name: str, runtime: str = "auto", *, parts: Optional[Sequence[str]] = None
    ) -> LiveBundle:
        """Load the active bundle's plain files, and all of its models or only those in `parts`."""
        from slimcast_client.serving.live import LiveBundle

        refuse_secret(runtime)
        return LiveBundle(self.folder(name), runtime, parts)

    def path(self, name: str, *, engine: bool = False) -> Path:
        """Return the path of the active release's ONNX file, after verifying its hash.

        The file is kept until two more releases have been installed. For a bundle, NAME gives the
        folder of its files, and NAME/PART or NAME/FILE gives one of them. With `engine`, the path
        is that of the model's TensorRT engine, which is built first if necessary.
        """
        from slimcast_client.install.contents import find_slot

        if engine:
            from slimcast_client.runtimes.engine_file import engine_file

            return engine_file(self.package_folder(name), self.cache)
        folder, part = self._folder_and_part(name)
        active = self._verified(folder)
        if not part:
            return folder.served_path(active)
        return find_slot(folder, active, part, model=False).served

    def package_folder(self, name: str) -> Path:
        """Return the verified folder of NAME's package, or NAME/PART's, as the runtimes take it."""
        from slimcast_client.install.contents import find_slot

        folder, part = self._folder_and_part(name)
        return find_slot(folder, self._verified(folder), part, model=True).place

    def _folder_and_part(self, name: str) -> tuple[ModelFolder, str]:
        refuse_secret(name)
        model, _, part = name.partition("/")
        return self.folder(model), part

    def _verified(self, folder: ModelFolder) -> Installed:
        """Return the active release, and run the on-switch command if it had to be repaired."""
        from slimcast_client.install.contents import verified_active
        from slimcast_client.install.on_switch import Announcer

        switches, active = folder.state().switches, verified_active(folder)
        if folder.state().switches != switches:
            Announcer(folder).announce()
        return active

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
        progress: Optional[OnBytes] = None,
        secrets: KeyFiles = (),
        on_switch: Optional[OnSwitch] = None,
        target: Optional[str] = None,
        frames: str | Path | None = None,
    ) -> Update:
        """Download, verify and activate the release that the channel offers to this device.

        Whatever this raises, a device that was serving a model still serves a whole, verified one,
        and `status` says which.

        `trust` lists the publishers' `.pub` files, and `root` those of the root keys, which may
        replace the publishers' keys. `secrets` lists the `.secret` files for encrypted releases.

        `channel`, `device_id`, `target` and `on_switch` are remembered for later updates. At first
        the channel is "stable", the id is the hardware's serial number, and the target is "auto",
        which chooses among a release's variants by the hardware and the installed runtimes. A
        target may also be a name or a list, such as "jetpack5" or "jetpack6,cpu".

        With `frames`, a folder of this device's images or videos, a new release is checked on them
        before it is activated. With `health`, it is kept only if that command succeeds. `retry`
        installs a release even though it has failed or been rolled back on this device.
        """
        from slimcast_client.frames import checker_on
        from slimcast_client.install.channel import Subscription
        from slimcast_client.install.targets import stated_targets
        from slimcast_client.install.updater import Updater
        from slimcast_client.system.keyfiles import read_secrets

        refuse_secret(runtime)
        if device_id is not None:
            check_name(device_id, "device id")
        link = (link or Link()).with_environment()
        subscription = Subscription(
            open_store(store, link), name, channel, trust=trust, root=root, link=link
        )
        updater = Updater(
            self.folder(name),
            subscription,
            device_id,
            runtime,
            health,
            progress,
            secrets=read_secrets(secrets),
            on_switch=on_switch,
            targets=stated_targets(target),
            on_frames=checker_on(frames),
        )
        return updater.update(retry=retry)

    def rollback(self, name: str) -> Status:
        """Return to the previous release, with no network, and run any on-switch command.

        Later updates do not reinstall the release that was rolled back, unless they are given
        `retry`. Raises `SlimcastError` if there is no previous release, or it is withdrawn or
        damaged.
        """
        from slimcast_client.install.contents import mend
        from slimcast_client.install.on_switch import Announcer

        folder = self.folder(name)
        previous = self._rollback_target(name, folder.state())
        if not mend(folder, previous):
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
        announcer = Announcer(folder)
        announcer.announce()
        announcer.require_success()
        return self.status(name, verify=False)

    def _rollback_target(self, name: str, state: State) -> Installed:
        if state.previous and not state.fallback:
            raise NotInstalledError(
                f"The previous release of {name}, {state.previous.title}, was withdrawn by its "
                "channel; use `slimcast rollback` to roll back the channel."
            )
        if not state.ways_back:
            raise NotInstalledError(
                f"{self.directory} has no earlier release of {name} to go back to; use "
                "`slimcast rollback` to roll back the channel."
            )
        return state.ways_back[0]

    def names(self) -> list[str]:
        """List the models in the folder."""
        return [folder.name for folder in ModelFolder.all_in(self.directory)]

    def status(self, name: str, *, verify: bool = True) -> Status:
        """Return a model's state, and change nothing. `verify` also hashes it to detect damage."""
        from slimcast_client.install.contents import slots_of

        folder = self.folder(name)
        if not folder.path.is_dir():
            raise folder.not_installed()
        state = folder.state()
        active, seen = state.active, state.seen.get(state.channel or "")
        standing, failure = _standing(state), state.failure_of(state.wanted)
        if verify and active:
            slots = slots_of(folder, active)
            if not all(slot.has_served() and slot.has_content() for slot in slots):
                standing = "damaged"
        return Status(
            name=name,
            standing=standing,
            channel=state.channel,
            sequence=seen.sequence if seen else None,
            release=active.id if active else None,
            model_sha256=active.model.sha256 if active and not active.bundled else None,
            path=folder.served_path(active) if active else None,
            runtime=active.prepared.runtime if active else None,
            skipped=active.prepared.skipped if active else (),
            previous=state.fallback.id if state.fallback else None,
            wanted=state.wanted,
            error=state.error or (failure.cause if failure and standing == "failed" else None),
            failures=state.failures,
            saved_bytes=state.saved_bytes,
            label=active.label if active else None,
            note=active.note if active else None,
            previous_label=state.fallback.label if state.fallback else None,
            wanted_label=state.wanted_label,
            parts=active.parts if active else {},
            files=tuple(m.name for m in active.bundled if not m.model) if active else (),
            target=listed(state.targets) or None,
            variant=active.variant if active else None,
            passed_over=active.passed_over if active else (),
            figures=folder.figures(active) if active else None,
            previous_figures=folder.figures(state.previous) if state.previous else None,
            frame_check=state.frame_check,
        )

    def folder(self, name: str) -> ModelFolder:
        return ModelFolder(self.directory, name)


def _standing(state: State) -> Standing:
    if state.damaged:
        return "damaged"
    active = state.active
    if active and active.id == state.wanted and state.suits(active) and not state.error:
        return "pending" if state.trial else "current"
    if state.error or state.failure_of(state.wanted):
        return "failed"
    return "held" if state.held and state.held == state.wanted else "pending"
