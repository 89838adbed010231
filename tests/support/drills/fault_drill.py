"""Thousands of faults in updates against a real S3 server, each cheap.

An update that is to be killed is forked from this process, and the others run in it. To save time,
ONNX Runtime runs each model's self-test once, and after that the model's hash stands for it.
"""

import gc
import hashlib
import itertools
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from slimcast_client import Device, Link, OnSwitch, SlimcastError
from slimcast_client.install import updater
from slimcast_client.install.channel import Subscription
from slimcast_client.runtimes import Prepared, ReleaseRejectedError
from slimcast_client.runtimes.manifest_copy import read_manifest
from slimcast_client.runtimes.release_files import model_file
from slimcast_client.serving.model import Model
from slimcast_client.stores import open_store
from slimcast_client.system.keyfiles import read_secrets
from slimcast_codec.errors import SelfTestError
from slimcast_codec.files import file_sha256
from slimcast_codec.releases.targets import parse_targets
from slimcast_server import packing, publishing
from tests.support.site import NAME

FORMS = ("plain", "bundled", "encrypted", "bundled and encrypted")
FORMS += ("varied", "varied, bundled and encrypted")
FAULTS = ("kill at a moment", "kill at a step", "cut link", "byte on the link", "byte on the disk")
FULL_DISK = "full disk"
STEPS = {"open", "os.rename", "os.mkdir", "os.symlink", "os.remove", "subprocess.Popen"}
LINK = Link(stall=2, patience=0)
MAX_MISSES = 100  # in a row, which would mean that updates fail before the fault is due
LOADED_SHARE = 0.05  # of the checks, which also load the release as an application does


class Stepper:
    """Counts this process's operations on files, and can act just before one of them."""

    hooked, count, _plan = False, 0, None

    @contextmanager
    def doing(self, action=None, step=None):
        if not self.hooked:  # a hook cannot be removed, so it is added only when first needed
            sys.addaudithook(self._see)
        self.hooked, self.count, self._plan = True, 0, (action, step)
        try:
            yield
        finally:
            self._plan = None

    def _see(self, event, _):
        if self._plan and event in STEPS:
            self.count += 1
            if self.count - 1 == self._plan[1]:
                self._plan[0]()


STEPPER = Stepper()


def _served(status):
    return f"{status.release} {status.variant or ''}"


class FaultDrill:
    """A device that goes round four releases, which come whole and as patches in turn.

    Each update starts from whatever the last one left. `disk` is a small file system to fill.
    With variants, the device's best one fails its self-test, and its target changes on the way.
    """

    def __init__(self, site, relay, form, seed, disk=None):
        self.site, self.relay, self.disk, self.rng = site, relay, disk, random.Random(seed)
        self.device = Device((disk or site.folder) / "drilled")
        self.landed, self.problems = Counter(), []
        self._bundled, self._told = "bundled" in form, site.folder / "told"
        self._varied = "varied" in form
        secret = publishing.make_secret(site.folder / "s").secret if "encrypted" in form else None
        self._files = {}  # by release and variant: the hash of each file that it serves
        packages = [self._release(seed, tweak) for seed in (1, 2) for tweak in (0, 1)]
        for number, package in enumerate(packages):
            for each in (packages[number - 1], package):
                site.publish(each, channel=str(number), encrypt=secret)
        stops = [(n, "jetpack7", "jetpack5" * self._varied) for n in range(len(packages))]
        if self._varied:
            stops.insert(2, (1, "cpu", "cpu"))
        self._ring = itertools.cycle(
            ((number, target), f"{file_sha256(packages[number])} {variant}")
            for number, target, variant in stops
        )
        self._secrets = read_secrets(secret or ())
        with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=relay.url):
            self._store = open_store(site.store, LINK)
        self._passed = set()
        self._sizes = {}  # by stop: the seconds, steps and bytes of an update with no fault
        for _ in range(2 * len(stops)):
            self._stop, self._wanted = next(self._ring)
            began, relay.sent = time.monotonic(), 0
            with STEPPER.doing():
                self._update()
            self._sizes[self._stop] = (time.monotonic() - began, STEPPER.count, relay.sent)
            self._check_whole()

    def run(self, count, faults=FAULTS):
        """Go on until `count` faults have struck. One that comes too late is not counted."""
        misses = 0
        while sum(self.landed.values()) < count:
            if _served(self.device.status(NAME, verify=False)) == self._wanted:
                self._stop, self._wanted = next(self._ring)
            fault = min(faults, key=lambda each: self.landed[each])
            struck = self._strike(fault)
            self.landed[fault] += struck
            misses = 0 if struck else misses + 1
            assert misses < MAX_MISSES, f"{fault} never strikes: {self._update()}"
            if fault == "byte on the disk":  # only an update can mend what that broke
                self._recover(fault)
            self._check_whole(fault)
        self._recover("the end")
        shutil.rmtree(self.device.directory)

    def _release(self, seed, tweak):
        models = {"": self.site.package(seed, width=64, tweak=tweak)}
        if self._varied:
            models = {"cpu": self.site.package(seed + 20), "jetpack5": models[""]}
        part, others, files = "", {}, {}
        if self._bundled:
            words = random.Random(seed).choices(range(10**6), k=2000)
            part, files = "changes", {"words.txt": f"{words} {tweak}".encode()}
            others = {"stays": self.site.package(seed + 10)}
        members = {f"{part}/{target}": package for target, package in models.items()}
        members.update({f"{name}/": package for name, package in others.items()})
        if self._varied:
            members[f"{part}/jetpack7"] = self.site.package(seed + 30, failing_self_test=True)
        path = self.site.varied(members, files) if len(members) > 1 else models[""]
        for target, package in models.items():
            served = {part or "model": package, **others}
            self._files[f"{file_sha256(path)} {target}"] = {
                **{f"{name}.onnx": packing.inspect(p).model_sha256 for name, p in served.items()},
                **{name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
            }
        return path

    def _strike(self, fault):
        seconds, steps, size = self._sizes[self._stop]
        if fault == "kill at a moment":
            return self._killed_update(after=self.rng.uniform(0, 2 * seconds))
        if fault == "kill at a step":
            return self._killed_update(step=self.rng.randrange(steps))
        if fault == "byte on the disk":
            return self._flip_a_stored_bit()
        if fault == FULL_DISK:
            with STEPPER.doing(self._fill_the_disk, self.rng.randrange(steps)):
                refusal = self._update()
            (self.disk / "ballast").unlink(missing_ok=True)
            return bool(refusal)
        relay = self.relay
        relay.sent = relay.cuts = relay.flips = 0
        setting, least = ("cut_every", size // 4) if fault == "cut link" else ("flip_at", 0)
        with mock.patch.object(relay, setting, self.rng.randrange(least, size)):
            self._update()
        return bool(relay.cuts or relay.flips)

    def _fill_the_disk(self):
        left = self.rng.choice((0, 0, 4096, 16_384, 65_536))
        with (self.disk / "ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(self.disk).free - left)

    def _flip_a_stored_bit(self):
        walked = (Path(top, f) for top, _, files in os.walk(self.device.directory) for f in files)
        path = self.rng.choice(sorted(p for p in walked if p.is_file() and p.stat().st_size))
        data = bytearray(path.read_bytes())
        data[self.rng.randrange(len(data))] ^= 1 << self.rng.randrange(8)
        path.write_bytes(data)
        return True

    def _update(self):
        """Update once, and return why that failed, if it did."""
        keys = {"trust": self.site.pair.public, "root": (), "link": LINK}
        channel, target = self._stop
        following = Subscription(self._store, NAME, str(channel), **keys)
        script = 'echo "$SLIMCAST_RELEASE $SLIMCAST_VARIANT" >> "$0"'
        update = updater.Updater(
            self.device.folder(NAME),
            following,
            secrets=self._secrets,
            on_switch=OnSwitch(["sh", "-c", script, str(self._told)]),
            targets=parse_targets(target),
        )
        try:
            with mock.patch.object(updater, "prepare", self._self_test):
                update.update(retry=True)
        except SlimcastError as error:
            return str(error)
        except Exception:
            self.problems.append(f"An update crashed: {traceback.format_exc()}")
            return "It crashed."
        return None

    def _killed_update(self, after=None, step=None):
        """Update in a child, and SIGKILL it `after` those seconds or at that `step`."""
        self._store._client.close()  # or the two would share a connection
        if not (child := os.fork()):
            try:
                gc.disable()
                problems = len(self.problems)
                with STEPPER.doing(lambda: os.kill(os.getpid(), signal.SIGKILL), step):
                    self._update()
                print(*self.problems[problems:], end="", file=sys.stderr)
                os._exit(len(self.problems) - problems)
            finally:
                os._exit(1)
        if after is not None:
            time.sleep(after)
            os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code not in (0, -signal.SIGKILL):
            self.problems.append(f"An update crashed with exit code {code}.")
        return code == -signal.SIGKILL

    def _self_test(self, release, *, cache, **_):
        model = (file_sha256(model_file(release)), read_manifest(release).model_sha256)
        if model not in self._passed:
            try:
                Model(release, runtime="cpu", cache=cache).close()
            except SelfTestError as error:
                raise ReleaseRejectedError(str(error)) from error
            self._passed.add(model)
        return Prepared("cpu")

    def _recover(self, after):
        """Check that one update with no fault ends the job, and leaves nothing lying about."""
        refusal = self._update()
        status, files = self.device.status(NAME), self.device.directory.rglob("*")
        if (refusal, _served(status), status.standing) != (None, self._wanted, "current"):
            self.problems.append(f"After {after}, the next update did not finish: {refusal}")
        elif self._told.read_text().splitlines()[-1] != self._wanted:
            self.problems.append(f"After {after}, the on-switch command missed a switch.")
        elif leftovers := [path.name for path in files if path.suffix in (".tmp", ".part")]:
            self.problems.append(f"After {after}, {leftovers} were left.")

    def _check_whole(self, after="no fault"):
        """Check the files before anything can mend them, and then load them."""
        status = self.device.status(NAME, verify=False)
        active = status.path and (status.path if self._bundled else status.path.parent)
        if not active or not self._holds(active, _served(status)):
            self.problems.append(f"After {after}, the active release is broken.")
        current = self.device.folder(NAME).current
        if not any(self._holds(current, release) for release in self._files):
            self.problems.append(f"After {after}, `current` is broken or mixed.")
        try:
            if self.rng.random() < LOADED_SHARE:
                (self.device.load_bundle if self._bundled else self.device.load)(NAME).close()
        except SlimcastError as error:
            self.problems.append(f"After {after}, the release does not load: {error}")

    def _holds(self, folder, release):
        with suppress(OSError):
            return all(file_sha256(folder / f) == h for f, h in self._files[release].items())
        return False
