"""`release`: from a plan to a published release, by the same functions as the other commands.

The store says what has been published, and the release's folder what has been packed and judged.
So a run may be killed anywhere, and the next goes on from there.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slimcast_client.system import local_path, read_pem, read_secrets
from slimcast_codec.errors import BadKeyError
from slimcast_codec.files import file_sha256
from slimcast_codec.releases.records import Release, reach, short
from slimcast_server import packing, publishing
from slimcast_server.progress import Progress, silent
from slimcast_server.publishing import LabelError, Published, Standing, Watched
from slimcast_server.releasing.folder import Folder, Inputs, open_folder
from slimcast_server.releasing.gates import Verdict, judge
from slimcast_server.releasing.inputs import Samples, digest, model_digest, options_digest
from slimcast_server.releasing.plan import Plan, ReleaseError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Released:
    name: str
    channel: str
    label: str
    release: str  # its id, which is the hash of its file
    folder: Path  # with that file and the reports
    verdicts: tuple[Verdict, ...] = ()
    already_published: bool = False  # by an earlier run, so this one packed and judged nothing
    published: Published | None = None  # by this run
    watched: Watched | None = None


class GateError(ReleaseError):
    """A gate has failed. `released` has every verdict."""

    def __init__(self, released: Released) -> None:
        failed = next(each for each in released.verdicts if not each.passed)
        super().__init__(f"Nothing was published. {failed}. The reports are in {released.folder}.")
        self.released = released


def release(
    plan: Plan,
    label: str,
    *,
    note: str | None = None,
    dry_run: bool = False,
    reviewed: str | None = None,
    progress: Progress = silent,
) -> Released:
    """Pack a model against the live release, gate it, publish it, and watch its rollout.

    Raises `GateError`, with nothing published, if a gate fails. Calling it again reuses the steps
    that are still valid. A `dry_run` writes nothing to the store. With `reviewed`, the release id
    from a dry run, it publishes that very file or fails, and never packs again.
    """
    run = _Run(plan, label, _signing_key(plan, dry_run), progress)
    standing = run.standing()
    if plan.watch is not None and not (plan.publish.get("rollout") or standing.canaries):
        raise ReleaseError(
            "There is no rollout to watch; set `rollout` to its first step, or give the channel "
            "canaries."
        )
    with open_folder(local_path(plan.output), plan.name, label) as folder:
        earlier = run.published_before(standing, folder)
        if earlier and plan.channel in standing.labelled:
            _require_reviewed(earlier.id, reviewed)
            released = replace(run.result(earlier.id, folder), already_published=True)
        else:
            live = run.pull_live(standing, folder)
            package = run.fetch(earlier, folder) if earlier else run.pack(live, folder, reviewed)
            _require_reviewed(package, reviewed)
            released = run.gate(package, live, folder)
            if not dry_run:
                released = replace(released, published=run.publish(package, live, folder, note))
    if dry_run or plan.watch is None or not run.is_rolling_out(released):
        return released
    return replace(released, watched=run.watch())


class _Run:
    def __init__(self, plan: Plan, label: str, key: str | Path | None, progress: Progress) -> None:
        self._plan, self._label, self._progress = plan, label, progress
        self._keys: dict[str, Any] = {"key": key, "trust": plan.trust}
        secrets, encrypt = plan.publish.get("secrets", ()), plan.publish.get("encrypt")
        secrets = [secrets] if isinstance(secrets, (str, Path)) else secrets
        self._secrets = [*secrets, *filter(None, [encrypt])]
        read_secrets(self._secrets)  # so that a slip shows before the slow work
        self._samples = Samples(plan, progress)
        self._recipe: Inputs = {
            "the model": model_digest(plan.model),
            "the data": self._samples.data_digest,
            "the options": options_digest(plan.pack),
        }

    def standing(self) -> Standing:
        plan = self._plan
        return publishing.standing(
            plan.store, plan.name, self._label, channel=plan.channel, **self._keys
        )

    def published_before(self, standing: Standing, folder: Folder) -> Release | None:
        """Return what the label names already, in any channel. It must be what the plan gives."""
        if not (items := [*standing.labelled.values()]):
            return None
        named, recipes = items[0].release, {item.recipe for item in items}
        if not (digest(self._recipe) in recipes or folder.made("package", self._recipe, named.id)):
            raise LabelError(
                f"The label {self._label} already names release {short(named.id)}, which was not "
                "made from this model, data and options; give a new label. To go on watching that "
                "release, use `slimcast rollout --watch`."
            )
        here = standing.labelled.get(self._plan.channel)
        if any(item.role == "withdrawn" for item in ([here] if here else items)):
            raise ReleaseError(
                f"Release {named.title} was published and then withdrawn, so it is not published "
                "again; `slimcast fleet` shows any failures."
            )
        return named

    def pull_live(self, standing: Standing, folder: Folder) -> Release | None:
        if rollout := standing.candidate:
            raise ReleaseError(
                f"Release {rollout.release.title} is at {reach(rollout.percent)} in its rollout, "
                "which a new release would withdraw; first complete it with "
                "`slimcast rollout ... 100`, or withdraw it with `slimcast rollback`."
            )
        if not (live := standing.stable):
            log.info(
                "The channel has no live release, so this one is compared only with its original."
            )
        elif not (folder.live.is_file() and file_sha256(folder.live) == live.id):
            log.info("Pulling the live release, %s.", live.title)
            self._pull(live, folder.live, self._plan.channel)
        return live

    def fetch(self, earlier: Release, folder: Folder) -> str:
        """A label names one file in every channel, so take that file, and pack no other."""
        log.info("Another channel has release %s, so it is not packed again.", earlier.title)
        self._pull(earlier, folder.package, None)
        return earlier.id

    def pack(self, live: Release | None, folder: Folder, reviewed: str | None) -> str:
        plan, inputs = self._plan, {**self._recipe, "the live release": live.id if live else ""}
        if folder.finished("package", inputs):
            log.info("Using %s, which is up to date.", folder.package)
            return file_sha256(folder.package)
        if reviewed:
            raise ReleaseError(
                f"{folder.path} has no package that is up to date, so release {reviewed[:64]} is "
                "not published; make another dry run, and review that."
            )
        base, data = folder.live if live else None, self._samples.data
        log.info("Packing %s.", plan.model)
        packing.pack(
            plan.model, folder.package, data=data, base=base, progress=self._progress, **plan.pack
        )
        if model_digest(plan.model) != inputs["the model"]:
            raise ReleaseError(f"{plan.model} changed while it was being packed; run it again.")
        folder.finish("package", inputs, [folder.package])
        return file_sha256(folder.package)

    def gate(self, package: str, live: Release | None, folder: Folder) -> Released:
        originals = self._recipe["the model"], live.id if live else None
        verdicts = judge(self._plan, folder, package, *originals, self._samples, self._progress)
        released = replace(self.result(package, folder), verdicts=verdicts)
        if not all(each.passed for each in verdicts):
            raise GateError(released)
        return released

    def publish(
        self, package: str, live: Release | None, folder: Folder, note: str | None
    ) -> Published:
        plan = self._plan
        options = {**plan.publish, **({"note": note} if note else {}), **self._keys}
        if (not live or live.id == package) and options.pop("rollout", 100) < 100:
            log.info("There is no other release for devices to stay on, so all get this one.")
        over, recipe = [live.id] if live else [], digest(self._recipe)
        options.update(channel=plan.channel, label=self._label, over=over, recipe=recipe)
        return publishing.publish(folder.package, plan.store, plan.name, **options)

    def is_rolling_out(self, released: Released) -> bool:
        rollout = (released.published or self.standing()).candidate
        return bool(rollout and rollout.release.id == released.release)

    def watch(self) -> Watched:
        plan = self._plan
        log.info("Release %s is published. Watching its rollout.", self._label)
        options = {**(plan.watch or {}), **self._keys}
        return publishing.watch(plan.store, plan.name, channel=plan.channel, **options)

    def result(self, release: str, folder: Folder) -> Released:
        return Released(self._plan.name, self._plan.channel, self._label, release, folder.path)

    def _pull(self, release: Release, output: Path, channel: str | None) -> None:
        plan, keys = self._plan, {**self._keys, "secrets": self._secrets}
        publishing.pull(plan.store, plan.name, output, channel=channel, label=release.id, **keys)


def _signing_key(plan: Plan, dry_run: bool) -> str | Path | None:
    """Whoever only reviews a release need not have the private key."""
    try:
        if not plan.key:
            raise BadKeyError("A release must be signed; give the `key`.")
        read_pem(plan.key)
    except BadKeyError:
        if dry_run and plan.trust:
            return None
        raise
    return plan.key


def _require_reviewed(release: str, reviewed: str | None) -> None:
    if reviewed is not None and reviewed not in (release, short(release)):
        raise ReleaseError(
            f"The release is {short(release)}, and not {reviewed[:64]}, which was reviewed; "
            "review this one, or restore the folder of that dry run."
        )
