"""Releases with variants, from `publish` to the devices that each take their own."""

import json
import os
import random
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from slimcast_client import HealthCheck, OnSwitch, SettingError, SlimcastError
from slimcast_client.agent.config import load_config
from slimcast_client.agent.loop import Agent
from slimcast_client.cli import main as device_main
from slimcast_client.errors import (
    FailedBeforeError,
    NotInstalledError,
    NoVariantError,
    UnhealthyError,
)
from slimcast_client.install import targets
from slimcast_client.install.state import MAX_TRIES
from slimcast_client.install.targets import Survey
from slimcast_client.runtimes import (
    Prepared,
    ReleaseRejectedError,
    ResourcesError,
    RuntimeUnavailableError,
)
from slimcast_client.runtimes.manifest_copy import read_manifest
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.package import Package
from slimcast_server import publishing
from slimcast_server.cli import main
from tests.support.drills.relay import relay_to
from tests.support.site import NAME, Site

XAVIER = Survey(True, 5, tensorrt=(8, 5))
ORIN = Survey(True, 6, (1, 20), True, (10, 3))
THOR = Survey(True, 7, tensorrt=(10, 13))


def model_of(package):
    with Package(package) as opened:
        return opened.model_sha256


def run(program, *words):
    result = CliRunner().invoke(program, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.output


def test_three_devices_follow_one_label_and_take_a_patch_and_a_rollback(
    tmp_path, bucket, s3, monkeypatch
):
    site, names = Site(tmp_path, bucket), ("cpu", "jetpack5", "jetpack7:int8")
    first, second = (
        {name: site.package(seed, width=350, tweak=tweak) for seed, name in enumerate(names)}
        for tweak in (0, 1)
    )

    def follow(packages, label, *, stating=False):
        """Update each device, and return all that came over its link as a share of its package."""
        shares = []
        for name, package in packages.items():
            folder = site.folder / name
            with relay_to(s3.port) as relay, monkeypatch.context() as patch:
                patch.setenv("AWS_ENDPOINT_URL", relay.url)
                command = site.update_command(name, "--json", *["--target", name] * stating)
                update = json.loads(run(device_main, *command[3:]))
            assert (update["label"], update["variant"]) == (label, name)
            assert file_sha256(folder / "models/model/current/model.onnx") == model_of(package)
            shares.append(relay.sent / package.stat().st_size)
        return shares

    site.publish(site.varied(first), label="1.0")
    assert all(1 < share <= 1.02 for share in follow(first, "1.0", stating=True))
    application = site.device("jetpack5").load(NAME)
    monkeypatch.setattr("slimcast_client.install.updater.prepare", lambda *_, **__: Prepared("cpu"))
    site.publish(site.varied(second), label="1.1")
    assert max(follow(second, "1.1")) < 0.05
    assert application.refresh() and application.sha256 == model_of(second["jetpack5"])
    site.do(publishing.rollback)
    assert max(follow(first, "1.0")) < 0.02


class Machine:
    """Stands in for the survey of the hardware, and for the runtimes' verdicts on each model."""

    def __init__(self, monkeypatch):
        self.has, self.errors, self.tried = Survey(onnx_runtime=(1, 20)), {}, []
        monkeypatch.setattr(targets, "in_child", lambda *_: [self.has])
        monkeypatch.setattr("slimcast_client.install.updater.prepare", self.prepare)

    def prepare(self, place, *, runtime, **_):
        self.tried.append(model := read_manifest(place).model_sha256)
        if runtime != "auto" and not self.has.gpu:
            raise RuntimeUnavailableError("It is not installed.")
        if model in self.errors:
            raise self.errors[model]
        return Prepared("tensorrt" if self.has.gpu else "cpu")


@pytest.fixture
def machine(monkeypatch):
    yield Machine(monkeypatch)
    targets.survey.cache_clear()


@pytest.fixture
def site(tmp_path, machine):
    return Site(tmp_path, tmp_path / "store")


@pytest.fixture
def packages(site):
    names = ("cpu", "cuda", "jetpack5", "jetpack7:int8", "jetpack7")
    return {name: site.package(seed) for seed, name in enumerate(names)}


def served(site):
    return file_sha256(site.device().folder(NAME).current / "model.onnx")


def folders(site):
    return list(site.device().folder(NAME).release("").iterdir())


@pytest.mark.parametrize(
    ("has", "target", "variant"),
    [
        (Survey(onnx_runtime=(1, 20)), None, "cpu"),
        (Survey(onnx_runtime=(1, 20), cuda=True, tensorrt=(10, 13)), None, "cpu"),  # and no GPU
        (Survey(True, 0, (1, 20), True), None, "cuda"),
        (XAVIER, None, "jetpack5"),
        (ORIN, None, "jetpack5"),
        (THOR, None, "jetpack7:int8"),
        (Survey(True, 7, (1, 20)), None, "jetpack7:int8"),  # Python cannot import its TensorRT
        (THOR, "jetpack7", "jetpack7"),
        (THOR, " CPU", "cpu"),
        (XAVIER, "jetpack7:fp32", "jetpack7:int8"),
        (Survey(onnx_runtime=(1, 20)), "jetpack6,cpu", "jetpack5"),
    ],
)
def test_which_variant_a_device_takes(site, machine, packages, has, target, variant):
    machine.has = has
    site.publish(site.varied(packages))
    assert site.update(target=target).variant == variant
    assert served(site) == site.device().status(NAME).model_sha256 == model_of(packages[variant])
    assert site.update().outcome == "current"


@pytest.mark.parametrize(
    "has", [XAVIER, Survey(True, 0, (1, 20)), Survey(onnx_runtime=(1, 20), tensorrt=(8, 5))]
)
def test_a_gpu_device_takes_the_cpu_variant_only_if_it_is_told_to(site, machine, has):
    machine.has, first = XAVIER, site.publish(1)
    site.update()
    machine.has = has
    site.publish(site.varied({"cpu": 2, "jetpack7": 3}))
    for _ in range(2):
        with pytest.raises(NoVariantError, match=r"for cpu,jetpack7, and this device.*--target"):
            site.update()
    status = site.device().status(NAME)
    assert (status.standing, status.release) == ("failed", first) and "variants" in status.error
    assert site.update(target="jetpack5,cpu").variant == "cpu"


def test_a_variant_that_fails_gives_way_to_the_next_until_a_retry(site, machine, packages):
    machine.has, best = THOR, model_of(packages["jetpack7:int8"])
    machine.errors[best] = ReleaseRejectedError("No INT8 kernel.")
    site.publish(site.varied(packages))
    assert site.update().variant == "jetpack7" and len(folders(site)) == 1
    shown = run(device_main, "status", "--dir", site.device().directory)
    assert "not jetpack7:int8" in shown and "No INT8 kernel." in shown and "current" in shown

    site.publish(site.varied({**packages, "jetpack7": 9}))
    assert site.update().variant == "jetpack7" and machine.tried.count(best) == 1
    machine.errors.clear()
    assert site.update().outcome == "current"
    assert site.update(retry=True).variant == "jetpack7:int8"
    assert not site.device().status(NAME).passed_over


def test_when_every_variant_fails_it_serves_on_until_its_target_changes(site, machine, packages):
    machine.has, first = THOR, site.publish(9)
    site.update()
    for name in ("jetpack5", "jetpack7:int8", "jetpack7"):
        machine.errors[model_of(packages[name])] = ReleaseRejectedError("No.")
    site.publish(site.varied(packages))
    for error in (ReleaseRejectedError, FailedBeforeError):
        with pytest.raises(error, match="for jetpack5: No"):
            site.update()
    assert [folder.name for folder in folders(site)] == [first]
    machine.has = Survey(True, 0, (1, 20), True)
    assert site.update().variant == "cuda"


def test_it_leaves_its_target_only_when_memory_keeps_running_out(site, machine, packages):
    machine.has = THOR
    site.publish(site.varied(packages))
    site.update()
    machine.errors[model_of(large := site.package(9))] = ResourcesError("Memory ran out.")
    site.publish(site.varied({**packages, "jetpack7:int8": large}))
    for _ in range(MAX_TRIES - 1):
        with pytest.raises(ResourcesError):
            site.update()
    assert site.update().variant == site.update("new").variant == "jetpack7"


def test_a_new_jetpack_gets_its_variant_as_a_switch_on_trial(site, machine, packages):
    machine.has, first = XAVIER, site.publish(9)
    told = site.folder / "told"
    site.update(on_switch=OnSwitch(["sh", "-c", 'echo "$SLIMCAST_VARIANT" >> "$0"', str(told)]))
    site.publish(site.varied(packages))
    before = site.update().path

    machine.has = THOR
    with pytest.raises(UnhealthyError):
        site.update(health=HealthCheck(["false"]))
    assert served(site) == model_of(packages["jetpack5"])
    assert site.device().status(NAME).standing == "failed"
    assert site.update(health=HealthCheck(["true"]), retry=True).variant == "jetpack7:int8"
    assert told.read_text().split() == ["jetpack5", "jetpack7:int8"] * 2
    assert before.exists() and site.device().status(NAME).standing == "current"
    assert site.device().rollback(NAME).release == first


def test_targets_may_change_in_any_order_with_trials_and_rollbacks(site, machine):
    rng, names, models = random.Random(0), ("cpu", "cuda", "jetpack5"), {}
    for number in range(3):
        packages = {name: site.package(3 * number + n) for n, name in enumerate(names)}
        release = site.publish(site.varied(packages), channel=str(number))
        models.update({(release, name): model_of(file) for name, file in packages.items()})
    site.update(channel="0")
    for _ in range(int(os.environ.get("WALK_STEPS", 40))):
        verdict, target = rng.choice([None, "true", "false"]), rng.choice(names)
        with suppress(UnhealthyError, FailedBeforeError, NotInstalledError):
            if rng.random() < 0.2:
                site.device().rollback(NAME)
            else:
                health, retry = verdict and HealthCheck([verdict]), rng.random() < 0.5
                where = {"channel": str(rng.randrange(3)), "target": target}
                update = site.update(health=health, retry=retry, **where)
                assert update.outcome == "held" or update.variant == target
        status = site.device().status(NAME)
        assert served(site) == models[status.release, status.variant]
        assert status.standing != "damaged" and status.previous != status.release


def test_a_stated_target_is_remembered_until_auto(site, packages):
    site.publish(site.varied(packages))
    given = ("cuda", None, "jetpack5", "auto", None)
    taken = [site.update(target=target).variant for target in given]
    assert taken == ["cuda", "cuda", "jetpack5", "cpu", "cpu"]
    for target in ("orin", "", "cpu:int4", "cpu,cpu"):
        with pytest.raises(SlimcastError, match="target"):
            site.update(target=target)


@pytest.mark.parametrize("encrypted", [False, True])
def test_patches_follow_a_device_into_variants_between_them_and_out(site, encrypted):
    secret = publishing.make_secret(site.folder / "s").secret if encrypted else None
    steps = (None, ("cpu", "jetpack5"), ("jetpack5", "jetpack6"), ("cpu", "jetpack5"), None)
    for step, names in enumerate(steps):
        files = {
            name: site.package(width=64, tweak=9 * step + n) for n, name in enumerate(names or "x")
        }
        file = site.varied(files) if names else files["x"]
        site.publish(file, encrypt=secret, allow_interface_change=True)
        keys = {"trust": site.pair.public, "secrets": secret or ()}
        pulled = publishing.pull(site.store, NAME, site.folder / "live.slim", **keys)
        assert pulled.path.read_bytes() == file.read_bytes()
        update = site.update(target="jetpack6", secrets=secret or ())
        assert served(site) == model_of(files[names[-1] if names else "x"])
        assert not step or update.downloaded_bytes < 0.4 * site.package(width=64).stat().st_size
        if names and step:
            assert update.downloaded_bytes <= max(
                publishing.releases(site.store, NAME)[0].patch_bytes.values()
            )


def test_a_bundle_has_a_variant_of_each_part_and_fetches_the_rest_once(site, machine):
    machine.has, bad = THOR, site.package(1)
    machine.errors[model_of(bad)] = ReleaseRejectedError("No.")
    good, shared = site.package(2), site.package(3, width=64)
    parts = {"cls/": shared, "det/jetpack7": bad, "det/jetpack5": good, "det/cpu": 4}
    site.publish(site.varied(parts, {"keys.txt": b"a"}))
    publishing.gc(site.store, NAME, keep=0)
    site.store = publishing.export(site.store, NAME, site.folder / "stick").folder
    update = site.update()
    assert update.downloaded_bytes < 2 * shared.stat().st_size and len(folders(site)) == 1
    bundle = site.device().load_bundle(NAME, "cpu")
    assert (bundle["det"].sha256, bundle.files["keys.txt"]) == (model_of(good), b"a")
    assert {file.name for file in update.path.iterdir()} == {"cls.onnx", "det.onnx", "keys.txt"}


@pytest.mark.parametrize(
    ("variants", "complaint", "encrypted"),
    [
        ({"cpu": 5}, "variants only for cpu, and the channel's has cpu,jetpack7:int8", False),
        ({"cpu": 5, "jetpack7": 6}, "--for jetpack7:int8", True),
        (None, "no variants", False),
        ({"cpu": 5, "jetpack7:int8": 6, "cuda": {"classes": 3}}, "cuda variant's outputs", True),
    ],
)
def test_a_release_that_drops_or_changes_a_target_is_refused(site, variants, complaint, encrypted):
    old, newer = (
        publishing.make_secret(site.folder / n).secret if encrypted else None for n in "ab"
    )
    site.publish(0, encrypt=old)
    site.publish(site.varied({"cpu": 1, "jetpack7:int8": 2}), encrypt=old)
    made = {t: site.package(**v) if isinstance(v, dict) else v for t, v in (variants or {}).items()}
    file = site.varied(made) if made else site.package(5)
    with pytest.raises(publishing.InterfaceError, match=complaint):
        site.publish(file, encrypt=newer)  # which cannot open the channel's release
    new = site.publish(file, channel="beta", encrypt=old)
    with pytest.raises(publishing.InterfaceError, match=complaint):
        site.do(publishing.promote, source="beta")
    assert site.do(publishing.promote, source="beta", allow_interface_change=True).stable.id == new


def poll(site, device, settings):
    (file := site.folder / "agent.toml").write_text(
        f'store = "store"\ndir = "{device}"\ntrust = ["release.pub"]\nreport = true\n'
        f'device_id = "{device}"\n{settings}\n[[models]]\nname = "{NAME}"\n'
    )
    Agent(load_config(file)).poll()


def test_the_listings_show_the_variants(site, machine, packages):
    machine.errors[model_of(packages["jetpack7"])] = ReleaseRejectedError("No.")
    site.publish(site.varied(packages))
    for device, settings in (("box", ""), ("thor", 'target = "jetpack7"')):
        poll(site, device, settings)
    box, thor = run(main, "fleet", site.store, NAME).splitlines()[-2:]
    assert box.split()[7:9] == ["cpu", "cpu"] and "jetpack7  jetpack7:int8 (fallback)" in thor
    assert f"for {','.join(packages)}" in run(main, "releases", site.store, NAME)
    with pytest.raises(SettingError, match="'orin' is not a target"):
        poll(site, "box", 'target = "orin"')


def test_an_encrypted_release_does_not_show_its_targets_or_go_out_plain(site):
    secret = publishing.make_secret(site.folder / "s").secret
    variants = {"jetpack6:int8": site.package(1), "cuda:fp32": site.package(2)}
    site.publish(0, channel="open")
    site.publish(site.varied(variants), encrypt=secret)
    for device, target in (("thor", "jetpack7"), ("xavier", "jetpack5")):
        poll(site, device, f'target = "{target}"\nsecrets = ["s.secret"]')
    stored = b"".join(path.read_bytes() for path in Path(site.store).rglob("*") if path.is_file())
    hidden = ["jetpack6", "int8", "cuda", "fp32", *map(file_sha256, variants.values())]
    assert not [text for text in hidden if text.encode() in stored]
    thor, xavier = publishing.fleet(site.store, NAME, secrets=secret).devices
    assert thor.variant == "jetpack6:int8" and "variants for jetpack6:int8" in xavier.problem
    assert "no variant for this device" in xavier.report.error
    with pytest.raises(publishing.PlainError, match="may give away part"):
        site.publish(variants["cuda:fp32"], channel="open")
