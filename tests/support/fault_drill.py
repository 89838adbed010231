"""Thousands of faults in updates against a real S3 server, each cheap.

An update is a process forked from this one, which has done its imports. Its self-tests run in
ONNX Runtime in that process, where a device would start one more for each.
"""

import itertools
import logging
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

from slimcast_client import Device, Link, OnSwitch, SlimcastError
from slimcast_client.install import updater
from slimcast_client.install.channel import Subscription
from slimcast_client.keyfiles import read_secrets
from slimcast_client.model import Model
from slimcast_client.runtimes import Prepared
from slimcast_client.stores import open_store
from slimcast_codec.files import file_sha256
from slimcast_server import packing, publishing
from tests.support.site import NAME

FORMS = ("plain", "bundled", "encrypted", "bundled and encrypted")
FAULTS = ("kill at a moment", "kill at a step", "cut link", "byte on the link", "byte on the disk")
FULL_DISK = "full disk"
STEPS = {"open", "os.rename", "os.mkdir", "os.symlink", "os.remove", "subprocess.Popen"}
LINK = Link(stall=2, patience=0)
FINISHED, REFUSED, CRASHED = 0, 1, 2


class FaultDrill:
    """A device that goes round four releases, which come whole and as patches in turn.

    Each update starts from whatever the last one left. `disk` is a small file system to fill.
    """

    def __init__(self, site, relay, form, seed, disk=None):
        self.site, self.relay, self.disk, self.rng = site, relay, disk, random.Random(seed)
        self.device = Device((disk or site.folder) / "drilled")
        self.landed, self.problems = Counter(), []
        self._bundled, self._told = "bundled" in form, site.folder / "told"
        secret = publishing.make_secret(site.folder / "s").secret if "encrypted" in form else None
        self._files = {}  # by release: the hash of each file that it serves
        packages = [self._release(seed, tweak) for seed in (1, 2) for tweak in (0, 1)]
        for number, package in enumerate(packages):
            for each in (packages[number - 1], package):
                site.publish(each, channel=str(number), encrypt=secret)
        self._ring = itertools.cycle(enumerate(map(file_sha256, packages)))
        self._secrets = read_secrets(secret or ())
        with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=relay.url):
            self._store = open_store(site.store, LINK)
        self._store.read(f"models/{NAME}/channels/0.json", 64_000)  # fills boto3's caches
        self._store._client.close()
        self._sizes = {}  # by channel: the seconds, steps and bytes of an update with no fault
        for _ in range(2 * len(packages)):
            self._channel, self._wanted = next(self._ring)
            began, relay.sent = time.monotonic(), 0
            _, steps = self._update()
            self._sizes[self._channel] = (time.monotonic() - began, steps, relay.sent)
            self._check_whole()

    def run(self, count, faults=FAULTS):
        """Go on until `count` faults have struck. One that comes too late is not counted."""
        while sum(self.landed.values()) < count:
            if self.device.status(NAME, verify=False).release == self._wanted:
                self._channel, self._wanted = next(self._ring)
            fault = min(faults, key=lambda each: self.landed[each])
            self.landed[fault] += self._strike(fault)
            if fault == "byte on the disk" or self.rng.random() < 0.15:
                self._recover(fault)
            self._check_whole(fault)
        self._recover("the end")
        shutil.rmtree(self.device.directory)

    def _release(self, seed, tweak):
        package = self.site.package(seed, width=64, tweak=tweak)
        if not self._bundled:
            self._files[file_sha256(package)] = {
                "model.onnx": packing.inspect(package).model_sha256
            }
            return package
        words = random.Random(seed).choices(range(10**6), k=2000)
        files = {"words.txt": f"{words} {tweak}".encode()}
        path = self.site.bundle(files, changes=package, stays=seed + 10)
        unpacked = packing.unpack_bundle(path, path.with_suffix(".unpacked")).path
        self._files[file_sha256(path)] = {f.name: file_sha256(f) for f in unpacked.iterdir()}
        return path

    def _strike(self, fault):
        seconds, steps, size = self._sizes[self._channel]
        relay, step = self.relay, self.rng.randrange(steps)
        if fault == "kill at a moment":
            return self._update(kill_after=self.rng.uniform(0, seconds))[0] == -signal.SIGKILL
        if fault == "kill at a step":
            return self._update(step, lambda: os.kill(os.getpid(), 9))[0] == -signal.SIGKILL
        if fault == FULL_DISK:
            code, _ = self._update(step, self._fill_the_disk)
            (self.disk / "ballast").unlink(missing_ok=True)
            return code == REFUSED
        if fault == "byte on the disk":
            self._update(step, lambda: os.kill(os.getpid(), 9))
            return self._flip_a_stored_bit()
        relay.sent = relay.cuts = relay.flips = 0
        setting = "cut_every" if fault == "cut link" else "flip_at"
        with mock.patch.object(relay, setting, self.rng.randrange(size // 20, size)):
            self._update()
        return bool(relay.cuts or relay.flips)

    def _fill_the_disk(self):
        descriptor = os.open(self.disk / "ballast", os.O_WRONLY | os.O_CREAT)
        left = self.rng.choice((0, 0, 4096, 16_384, 65_536))
        os.posix_fallocate(descriptor, 0, shutil.disk_usage(self.disk).free - left)

    def _flip_a_stored_bit(self):
        walked = (Path(top, f) for top, _, files in os.walk(self.device.directory) for f in files)
        path = self.rng.choice(sorted(p for p in walked if p.is_file() and p.stat().st_size))
        data = bytearray(path.read_bytes())
        data[self.rng.randrange(len(data))] ^= 1 << self.rng.randrange(8)
        path.write_bytes(data)
        return True

    def _update(self, step=None, action=None, kill_after=None):
        """Update in a child that does `action` at that step. Return its exit code and its steps."""
        ours, theirs = os.pipe()
        if not (child := os.fork()):
            self._be_the_child(step, action, theirs)
        os.close(theirs)
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with os.fdopen(ours) as pipe:
            said = pipe.read()
        if code not in (FINISHED, REFUSED, -signal.SIGKILL):
            self.problems.append(f"An update crashed with {code}: {said}")
        self._said = said
        return code, int(said) if code == FINISHED else 0

    def _be_the_child(self, step, action, pipe):
        def count(event, _):
            if event in STEPS and next(steps) == step:
                action()

        steps, code, said = itertools.count(), CRASHED, ""
        try:
            logging.disable()
            updater.prepare = _self_test_here
            keys = {"trust": self.site.pair.public, "root": (), "link": LINK}
            following = Subscription(self._store, NAME, str(self._channel), **keys)
            tell = OnSwitch(["sh", "-c", 'echo "$SLIMCAST_RELEASE" >> "$0"', str(self._told)])
            folder = self.device.folder(NAME)
            update = updater.Updater(folder, following, secrets=self._secrets, on_switch=tell)
            sys.addaudithook(count)
            update.update(retry=True)
            code, said = FINISHED, str(next(steps))
        except SlimcastError as error:
            code, said = REFUSED, str(error)
        except BaseException:
            said = traceback.format_exc()
        finally:
            os.write(pipe, said[-4000:].encode())
            os._exit(code)

    def _recover(self, after):
        """Check that one update with no fault ends the job, and leaves nothing lying about."""
        code, _ = self._update()
        status, files = self.device.status(NAME), self.device.directory.rglob("*")
        if (code, status.release, status.standing) != (FINISHED, self._wanted, "current"):
            self.problems.append(f"After {after}, the next update did not finish: {self._said}")
        elif self._told.read_text().split()[-1] != self._wanted:
            self.problems.append(f"After {after}, the on-switch command missed a switch.")
        elif leftovers := [path.name for path in files if path.suffix in (".tmp", ".part")]:
            self.problems.append(f"After {after}, {leftovers} were left.")

    def _check_whole(self, after="no fault"):
        """Check the files before anything can mend them, and then load them."""
        status = self.device.status(NAME, verify=False)
        active = status.path and (status.path if self._bundled else status.path.parent)
        if not active or not self._holds(active, status.release):
            self.problems.append(f"After {after}, the active release is broken.")
        current = self.device.folder(NAME).current
        if not any(self._holds(current, release) for release in self._files):
            self.problems.append(f"After {after}, `current` is broken or mixed.")
        try:
            (self.device.load_bundle if self._bundled else self.device.load)(NAME).close()
        except SlimcastError as error:
            self.problems.append(f"After {after}, the release does not load: {error}")

    def _holds(self, folder, release):
        with suppress(OSError):
            return all(file_sha256(folder / f) == h for f, h in self._files[release].items())
        return False


def _self_test_here(release, *, cache, **_):
    Model(release, runtime="cpu", cache=cache).close()
    return Prepared("cpu")
