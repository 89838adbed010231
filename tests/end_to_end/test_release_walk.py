"""Random orders of all that can happen to a release, against a model of what should be serving.

The store, the device and the application are real. The user's two commands and the self-test run
in this process, as starting others would take most of the time. WALK_STEPS sets the length.
"""

import io
import itertools
import os
import shutil
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import HealthCheck as HypothesisCheck
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from slimcast_client import Device, HealthCheck, Link, OnSwitch, SlimcastError
from slimcast_client.agent.config import Config, ModelConfig
from slimcast_client.agent.loop import Agent
from slimcast_client.runtimes import Prepared, ReleaseRejectedError
from slimcast_client.system.keyfiles import read_secrets
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.patch import make_patch
from slimcast_server import packing, publishing
from tests.support.drills import expected_device as expected
from tests.support.drills.fault_drill import STEPPER
from tests.support.site import NAME, Site

STEPS = int(os.environ.get("WALK_STEPS", 400))
RELEASES, SICK, BROKEN = range(6), 4, 5  # one always fails its health check, and one its self-test
SECRETS = range(3)
CHANNELS = ("stable", "beta")
NEARLY_ALL, NEARLY_NONE = 100 - 1e-9, 1e-9  # percent, so that the rollout's salt decides nothing
RELOAD, CHECK = ("true", "reload"), ("true", "check")


class Killed(BaseException):
    pass


@dataclass(frozen=True)
class Circumstances:
    """How one command on the device is given, and what works while it runs."""

    checks_health: bool = True
    camera_works: bool = True
    reload_works: bool = True
    loads_at_once: bool = True  # in the application, afterwards
    secrets: tuple = tuple(SECRETS)
    way: str = "plain"
    kill: object = None  # in one of the user's commands, or before that operation on a file

    retry = property(lambda self: self.way == "retry")
    in_window = property(lambda self: self.way != "agent outside its window")
    runtime = property(lambda self: "cuda" if self.way == "rejected runtime" else "auto")

    def passes_self_test(self, release):
        return release != BROKEN and self.runtime == "auto"

    def is_healthy(self, release):
        return self.camera_works and release != SICK


def mostly(usual, *others):
    return st.sampled_from([usual] * 3 * len(others) + list(others))


channels = mostly(*CHANNELS)
releases = st.sampled_from([3, 2, 1, 0, SICK, BROKEN])
percents = st.sampled_from([100, 100, 100, 100, NEARLY_ALL, NEARLY_ALL, NEARLY_NONE])
circumstances = st.builds(
    Circumstances,
    checks_health=st.sampled_from([True] * 5 + [False]),
    camera_works=st.sampled_from([True, True, False]),
    reload_works=mostly(True, False),
    loads_at_once=mostly(True, False),
    secrets=mostly(tuple(SECRETS), SECRETS[1:], ()),
    way=st.sampled_from(
        ["plain"] * 4 + ["retry", "agent", "agent outside its window", "rejected runtime"]
    ),
    kill=st.none() | st.sampled_from([*[None, RELOAD, CHECK] * 20, *range(120)]),
)
# An update mostly follows a change at once, or few walks would get a device far.
next_updates = mostly(circumstances, st.none()).flatmap(lambda strategy: strategy)


def sparingly(step, times=1):
    """Allow a step only so often between two changes to a channel, since repeats find little."""
    return precondition(lambda walk: walk.since_a_change[step] < times)


class Stock:
    """The key, secrets and releases that all walks share."""

    def __init__(self, folder):
        self.site = site = Site(folder, folder / "walk/store")
        self.secrets = [publishing.make_secret(folder / f"s{each}").secret for each in SECRETS]
        self.secret_ids = [secret.id for secret in read_secrets(self.secrets)]
        lone = [site.package(release // 2, tweak=release % 2) for release in RELEASES]
        extra = [{"extra": lone[0]} if release % 2 else {} for release in RELEASES]
        bundles = [site.bundle({"n": b"%d" % r}, det=lone[r], **extra[r]) for r in RELEASES]
        # Two in three have variants, of which the device's is neither the first nor the last.
        varied = [
            site.varied({"cpu": lone[r - 1], "jetpack5": lone[r], "cuda": lone[r - 2]})
            if r % 3
            else lone[r]
            for r in RELEASES
        ]
        self.files = {"lone": lone, "bundled": bundles, "varied": varied}
        self.models = [packing.inspect(package).model_sha256 for package in lone]
        self.numbers = {file_sha256(fs[r]): r for fs in self.files.values() for r in RELEASES}
        self._patches = {}

    def make_patch(self, base, target, out, predicting):
        """Make each patch once, since that is most of the time that publishing takes."""
        pair = (base.model_sha256, target.model_sha256, predicting)
        if pair not in self._patches:
            make_patch(base, target, patch := io.BytesIO(), predicting=predicting)
            self._patches[pair] = patch.getvalue()
        out.write(self._patches[pair])


class Walk(RuleBasedStateMachine):
    def __init__(self, stock, tally):
        super().__init__()
        self.stock, self.site, self.tally = stock, stock.site, tally
        self.folder = stock.site.folder / "walk"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.device = Device(self.folder / "device")
        self.channels = {name: expected.Channel() for name in CHANNELS}
        self.offers, self.stick = {}, None
        self.secrets = {name: [] for name in CHANNELS}  # that each has had, oldest first
        self.forms = {name: set() for name in CHANNELS}  # on offer, as (release, secret)
        self.ever_offered, self.collected = set(), False
        self.possible = {expected.Device()}  # several, until it is clear how far a kill got
        self.in_server = self.application = None
        self.since_a_change = Counter()

    @initialize(
        kind=st.sampled_from(["varied", "bundled", "lone"]),
        secrecy=st.sampled_from([0, 0, 1, 2]),
        first=st.integers(1, 3),
    )
    def begin(self, kind, secrecy, first):
        """`secrecy` 0 never encrypts, 1 takes encryption up on the way, and 2 starts with it."""
        self.kind, self.bundled, self.encrypts = kind, kind == "bundled", secrecy > 0
        self.tally[f"walks: {kind}"] += 1
        for release in range(first):
            self._publish(release, "stable", 100, 0 if secrecy == 2 else None)
            self._update("stable", Circumstances())

    # The operator

    @rule(
        release=releases,
        channel=channels,
        percent=percents,
        secret=mostly("the newest", "a new one", "the first", "none"),
        then=next_updates,
    )
    def publish(self, release, channel, percent, secret, then):
        used = [each for had in self.secrets.values() for each in had]
        newest, new = max(used, default=None), min(max(used, default=-1) + 1, SECRETS[-1])
        choices = {"the newest": newest, "a new one": new, "the first": 0, "none": None}
        self._publish(release, channel, percent, choices[secret] if self.encrypts else None)
        self._finish("publish", channel, then)

    @sparingly("promote", 2)
    @rule(
        label=st.none() | releases,
        channel=st.sampled_from(CHANNELS),
        percent=percents,
        with_secrets=st.booleans(),
        then=next_updates,
    )
    def promote(self, label, channel, percent, with_secrets, then):
        (source,) = set(CHANNELS) - {channel}
        origin = self.channels[source]
        if label is None:
            which, release = {"source": source}, next(reversed(origin.line), None)
            valid = release is not None and origin.candidate is None
        else:
            which, release = {"label": f"v{label}"}, label
            valid = any(each == label for each, _ in self.ever_offered) and not any(
                label in each.withdrawn for each in self.channels.values()
            )
        self._change(
            channel,
            lambda: self.site.do(
                publishing.promote,
                **which,
                **self._terms(channel, percent),
                secrets=self.stock.secrets if with_secrets else (),
            ),
            lambda model: model.offer(release, percent),
            valid=valid and self._has_room(release, channel, percent),
            may_refuse=self._any_encrypted() or (self.collected and label is not None),
        )
        self._finish("promote", channel, then)

    @sparingly("rollback", 2)
    @rule(channel=channels, steps=mostly(None, 1, 2, 3), then=next_updates)
    def rollback(self, channel, steps, then):
        model = self.channels[channel]
        to = model.line[-steps:][0] if steps and model.line else None
        self._change(
            channel,
            lambda: self.site.do(
                publishing.rollback, channel=channel, to=None if to is None else f"v{to}"
            ),
            lambda model: model.roll_back(to),
            valid=to is not None or model.candidate is not None or len(model.line) > 1,
            may_refuse=self.collected or bool(self.secrets[channel]),
            goes_back=True,
        )
        self._finish("rollback", channel, then)

    @precondition(lambda self: self.channels["stable"].candidate is not None)
    @rule(percent=st.sampled_from([100, NEARLY_ALL, NEARLY_NONE, 0]), then=next_updates)
    def rollout(self, percent, then):
        self._change(
            "stable",
            lambda: self.site.do(publishing.rollout, percent),
            lambda model: model.offer(model.candidate, percent) if percent else model.roll_back(),
        )
        self._finish("rollout", "stable", then)

    @sparingly("gc")
    @rule(keep=st.integers(0, 2))
    def gc(self, keep):
        self.collected |= bool(publishing.gc(self.site.store, NAME, keep=keep).removed)
        for channel in self.offers:
            self._export(channel, "proof")
        self._finish("gc")

    @sparingly("update from a stick", 2)
    @rule(channel=channels, fresh=st.booleans(), world=circumstances)
    def update_from_a_stick(self, channel, fresh, world):
        """A stick that is not `fresh` may be older than what the device has seen."""
        if fresh or self.stick is None:
            self.stick = self.offers.get(channel, self.offers["stable"])
            self._export(self.stick.channel, "stick")
        self._update(self.stick.channel, world, self.folder / "stick", self.stick)
        self._finish("update from a stick")

    # The device

    @sparingly("update", 5)
    @rule(channel=channels, online=mostly(True, False), world=circumstances)
    def update(self, channel, online, world):
        self._update(channel, world, None if online else self.folder / "unmounted")
        self._finish("update")

    @sparingly("device's rollback", 2)
    @rule(world=circumstances)
    def roll_the_device_back(self, world):
        self._run(lambda: self.device.rollback(NAME), world, expected.Run.roll_back)
        self._finish("device's rollback")

    @precondition(lambda self: self._serving() is not None)
    @sparingly("application")
    @rule(restart=mostly(False, True))
    def run_the_application(self, restart):
        if restart or self.application is None:
            load = self.device.load_bundle if self.bundled else self.device.load
            self.application = load(NAME)
            self.detector = self.application["det"] if self.bundled else self.application
        self._refresh(Circumstances())
        self._finish("application")

    def _finish(self, step, channel=None, then=None):
        if then:
            self._update(channel, then)
        self.since_a_change[step] += 1
        self.tally["steps"] += 1
        self.tally[f"step: {step}"] += 1

    def _terms(self, channel, percent):
        return {"channel": channel, "rollout": percent, "allow_interface_change": True}

    def _has_room(self, release, channel, percent):
        """A rollout needs another release for the other devices."""
        return percent == 100 or self.channels[channel].line[-1:] not in ([], [release])

    def _any_encrypted(self):
        return any(self.secrets.values())

    def _retired(self):
        return {secret for had in self.secrets.values() for secret in had[:-1]}

    def _publish(self, release, channel, percent, secret):
        self._change(
            channel,
            lambda: publishing.publish(
                self.stock.files[self.kind][release],
                self.site.store,
                NAME,
                key=self.site.pair.private,
                label=f"v{release}",
                encrypt=None if secret is None else self.stock.secrets[secret],
                **self._terms(channel, percent),
            ),
            lambda model: model.offer(release, percent),
            valid=self._has_room(release, channel, percent),
            may_refuse=self._any_encrypted() if secret is None else secret in self._retired(),
        )

    def _change(self, channel, command, change, valid=True, may_refuse=False, goes_back=False):
        """Run an operator's command, and check the channel against the model's `change`."""
        try:
            published = command()
        except SlimcastError:
            if valid and not may_refuse:
                raise
            self.tally["refused commands"] += 1
            return
        assert valid
        model = self.channels[channel]
        change(model)
        if published.changed:
            self.since_a_change.clear()
        offered = [
            published.stable,
            *([published.candidate.release] if published.candidate else []),
        ]
        forms = [self._form(release) for release in offered]
        assert [release for release, _ in forms] == model.offered
        for form in set(forms) - self.forms[channel]:
            self._check_secrecy(channel, *form, goes_back)
        self.forms[channel] = set(forms)
        self.ever_offered.update(forms)
        release, secret = forms[model.includes_the_device]
        self.offers[channel] = expected.Offer(
            channel, published.sequence, release, forms[0][0], frozenset(model.withdrawn), secret
        )
        self._export(channel, "proof")

    def _form(self, release):
        secret = self.stock.secret_ids.index(release.secret) if release.secret else None
        return self.stock.numbers[release.id], secret

    def _check_secrecy(self, channel, release, secret, goes_back):
        """Judge a form that is new on a channel. A rollback may name what was already readable."""
        had, known = self.secrets[channel], (release, secret) in self.ever_offered
        if secret is None:
            assert not had, "a plain release on an encrypted channel"
            assert known or all(each != release for each, _ in self.ever_offered), "now plain"
        elif goes_back:
            assert known, "a rollback encrypted something anew"
        else:
            assert secret not in self._retired(), "a release under a retired secret"
            self.tally["secrets replaced"] += bool(had) and secret != had[-1]
            self.secrets[channel] = [*(each for each in had if each != secret), secret]

    def _export(self, channel, folder):
        """An export reads every blob that the channel's record names, and checks its hash."""
        publishing.export(self.site.store, NAME, self.folder / folder, channel=channel)

    def _update(self, channel, world, store=None, offer=None):
        store, offer = (store, offer) if store else (self.site.store, self.offers.get(channel))
        place = {"trust": (str(self.site.pair.public),), "device_id": "unit-7"}
        place["target"] = "jetpack6"
        place["secrets"] = tuple(str(self.stock.secrets[each]) for each in world.secrets)

        def poll():
            model = ModelConfig(NAME, channel, health=CHECK * world.checks_health, on_switch=RELOAD)
            config = Config(
                store=str(store), dir=str(self.device.directory), models=(model,), **place
            )
            agent = Agent(config)
            agent.window = SimpleNamespace(contains=lambda moment: world.in_window)
            agent.poll()

        def update():
            self.device.update(
                store,
                NAME,
                channel=channel,
                runtime=world.runtime,
                health=HealthCheck(CHECK) if world.checks_health else None,
                on_switch=OnSwitch(RELOAD),
                link=Link(patience=0),
                retry=world.retry,
                **place,
            )

        command = poll if world.way.startswith("agent") else update
        if self._run(command, world, lambda run: run.update(offer)):
            self._check_settled(world, offer)

    def _run(self, command, world, model):
        """Run a command on the device and in the model, and say whether it ran to its end."""
        before, ended = self._serving(), False
        with suppress(Killed), self._surroundings(world):
            with suppress(SlimcastError):
                command()
            ended = True
        trails = [model(expected.Run(each, world)).trail for each in self.possible]
        states = {state for trail in trails for state in (trail[-1:] if ended else trail)}
        status = self.device.status(NAME)
        seen = tuple(map(self.stock.numbers.get, (status.release, status.wanted)))
        self.possible = {each for each in states if (each.serving, each.wanted) == seen}
        assert self.possible, f"it serves and wants {seen}, and should be in one of {states}"
        assert status.standing != "damaged"
        self.tally["commands on the device"] += 1
        self.tally["kills"] += not ended
        self.tally["switches"] += seen[0] != before
        if self.application and seen[0] not in (before, None):
            self._refresh(world)
        return ended

    def _check_settled(self, world, offer):
        """Check what other programs and the fleet see after an update that was not killed."""
        serving, status = self._serving(), self.device.status(NAME, verify=False)
        if world.reload_works:
            assert self.in_server == serving
        if serving is not None:
            file = self.device.folder(NAME).current / ("det.onnx" if self.bundled else "model.onnx")
            assert file_sha256(file) == self.stock.models[serving]
        if offer and (status.channel, status.sequence) == (offer.channel, offer.sequence):
            well = serving == offer.release and world.runtime == "auto"
            assert (status.standing == "current") in {
                well and each.reloaded and each.trial is None for each in self.possible
            }, status

    def _serving(self):
        active = self.device.folder(NAME).state().active
        return active and self.stock.numbers[active.id]

    def _refresh(self, world):
        if not world.loads_at_once:
            with mock.patch(
                "slimcast_client.serving.live.Model", side_effect=OSError(24, "Too many")
            ):
                assert not self.application.refresh()
        self.application.refresh()
        serving = self._serving()
        assert self.stock.numbers[self.application.release] == serving
        assert self.detector.sha256 == self.stock.models[serving]
        assert not self.bundled or self.application.files["n"] == b"%d" % serving

    @contextmanager
    def _surroundings(self, world):
        """Stand in for the user's commands and the runtime, and kill the process if that is due."""

        def die():
            """Fail every later operation on a file too, so that nothing is tidied up."""
            STEPPER.count = doomed
            raise Killed

        def start(command, env, **_):
            sys.audit("subprocess.Popen")
            release = self.stock.numbers.get(env["SLIMCAST_RELEASE"])
            if tuple(command) == world.kill:
                die()
            if tuple(command) == CHECK:
                assert self.in_server == release, "health was judged before the reload"
                works = world.is_healthy(release)
            elif works := world.reload_works:
                self.in_server = release
            self.tally[f"failures of {command[1]}"] += not works
            return SimpleNamespace(wait=lambda timeout: int(not works), poll=lambda: 0)

        def self_test(place, **_):
            release = place.parents[1] if self.bundled else place
            if not world.passes_self_test(self.stock.numbers[release.name[:64]]):
                raise ReleaseRejectedError("The self-test failed.")
            return Prepared("cpu")

        doomed = world.kill if isinstance(world.kill, int) else sys.maxsize
        commands = mock.patch("subprocess.Popen", start)
        runtime = mock.patch("slimcast_client.install.updater.prepare", self_test)
        with commands, runtime, STEPPER.doing(die, doomed):
            yield


@pytest.mark.drill
def test_a_device_serves_what_it_should_after_any_order_of_events(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    caplog.set_level("CRITICAL")
    stock, tally = Stock(tmp_path), Counter()
    monkeypatch.setattr(
        "slimcast_server.publishing.shipping.uploading.make_patch", stock.make_patch
    )
    batch = settings(
        max_examples=10 if STEPS < 10_000 else 100,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking takes minutes, and a walk is short enough to read
        report_multiple_bugs=False,
        suppress_health_check=list(HypothesisCheck),
    )
    for number in itertools.count():
        run_state_machine_as_test(seed(number)(lambda: Walk(stock, tally)), settings=batch)
        print(dict(sorted(tally.items())), flush=True)
        if tally["steps"] >= STEPS:
            break
    needed = ("kills", "failures of check", "failures of reload", "walks: varied", "walks: bundled")
    assert all(tally[each] for each in needed)
