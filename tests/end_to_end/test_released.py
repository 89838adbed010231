"""The two promises, for each released commit, which is installed beside this one.

What it stored opens whole and its devices go on. A program that follows its docs keeps working.
"""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

import numpy as np
import onnx
import pytest
import torch

from slimcast_client import Device
from slimcast_client.agent.config import load_config
from slimcast_codec.files import file_sha256
from slimcast_codec.releases.records import MAX_CANARIES
from slimcast_server import packing, publishing
from slimcast_server.fidelity import Spec
from slimcast_server.publishing.shipping import uploading
from slimcast_server.training import load_run
from tests.server.training import toys
from tests.support import released
from tests.support.detectors import detector
from tests.support.graphs import classifier, smooth_noise
from tests.support.packages import tiny_package
from tests.support.photos import photo_folder
from tests.support.released import command, interface, interrupted, poll
from tests.support.site import Site

pytestmark = pytest.mark.drill
ROOT = Path(__file__).parents[2]
COMMITS = {"0.1.0": "9e90595", "0.2.0": "3cdb0f0"}
# What the releases' docs name and this version lacks, by the words of its step in the changelog.
BREAKS = {
    "give `--time-links`": {"slimcast report --measure"},
    "give `--image-size`": {"slimcast train --size", "slimcast prune --size"},
    "give `--no-mixed-precision`": {"slimcast train --fp32", "slimcast prune --fp32"},
    "replaces `input=Input(": {"slimcast_server.training Settings input"},
}
# No doc named these fields of `pack --json`, and the changelog says where their values are now.
MOVED = {".agreement", ".original_top1", ".rebuilt_top1"}

PHOTOS = "--data photos --preprocess imagenet"
PLACE = "--trust team.pub --runtime cpu --dir models"
SECRET = "--secret fleet.secret"
UPDATE = f"slimcast-device update store classifier {PLACE}"
RUN = "slimcast-device run classifier photo.jpg --dir models --runtime cpu"
FLEET = "slimcast fleet store classifier"
TRAIN = "slimcast train resnet20 --data colours --epochs 2 --size 8 --bases 3 -o"
PRUNE = f"slimcast prune a.onnx --macs 0.8 --epochs 2 --max-drop 100 {PHOTOS} -o"
AGENT = """
store = "store"
dir = "models"
trust = ["team.pub"]
report = true
device_id = "gate-7"
models = [{ name = "classifier", runtime = "cpu" }]
"""
SITE = f"""
slimcast pack a.onnx -o a.slim {PHOTOS}
slimcast pack b.onnx -o b.slim --data photos --base a.slim
slimcast pack a.onnx -o half.slim --fp16 {PHOTOS}
slimcast pack a.onnx -o exact.slim --lossless --preprocess imagenet
slimcast inspect a.slim
slimcast unpack a.slim -o back.onnx
slimcast keygen team
slimcast keygen root
slimcast keys store --root root.key --key team.key
slimcast publish a.slim store classifier --key team.key
{UPDATE}
slimcast publish b.slim store classifier --key team.key
{UPDATE}
slimcast releases store classifier
slimcast gc store classifier
slimcast-device status --dir models
slimcast-device path classifier --dir models
{RUN}
{TRAIN} run
""".strip().splitlines()
SITE_OF_0_2 = f"""
slimcast pack a.onnx -o cpu.slim --int8 cpu {PHOTOS}
slimcast pack a.onnx -o tensorrt.slim --int8 tensorrt {PHOTOS}
slimcast pack yolo.onnx -o yolo.slim --data photos
slimcast publish yolo.slim store yolo --key team.key --label 1.0
slimcast-device update store yolo {PLACE}
slimcast keygen fleet --secret
slimcast bundle det=cpu.slim keys.txt -o ocr.slim
slimcast publish ocr.slim store ocr --key team.key --encrypt fleet.secret
slimcast-device update store ocr {PLACE} {SECRET}
slimcast export store ocr -o stick
{PRUNE} onnx-run
""".strip().splitlines()


@dataclass(frozen=True)
class Release:
    version: str
    source: Path
    site: Path  # where it has run its commands
    answers: dict  # their JSON, by command line
    call: Callable

    def answer(self, line):
        return succeeded(self.call(command, Path.cwd(), line))

    def docs(self):
        pages = [self.source / "README.md", *sorted(self.source.glob("docs/*.md"))]
        return "\n".join(page.read_text() for page in pages if page.stem != "architecture")


def succeeded(outcome):
    code, answer, log = outcome
    assert code == 0, log
    return answer


def retrained(seed):
    model, rng = classifier(), np.random.default_rng(seed)
    head = next(tensor for tensor in model.graph.initializer if tensor.name == "head")
    weights = onnx.numpy_helper.to_array(head)
    head.raw_data = (weights * rng.normal(1, 0.1, weights.shape)).astype("f4").tobytes()
    return model


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    models = {"a": classifier(), "b": retrained(1), "c": retrained(2), "yolo": detector()}
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    shutil.copy(photo_folder(folder / "photos") / "00.png", folder / "photo.jpg")
    toys.write_classes(folder / "colours", 22)
    (folder / "keys.txt").write_text("a\nb\n")
    (folder / "agent.toml").write_text(AGENT)
    return folder


@pytest.fixture(scope="module", params=COMMITS)
def release(request, inputs, tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("released"), SITE
    if request.param != "0.1.0":
        lines = SITE + SITE_OF_0_2
    released.install(COMMITS[request.param], folder)
    site = shutil.copytree(inputs, folder / "work")
    with released.running(folder / "site") as call:
        answers = {line: succeeded(call(command, site, line)) for line in lines}
        call(poll, site / "agent.toml")
        answers[FLEET] = succeeded(call(command, site, FLEET))
        yield Release(request.param, folder / "source", site, answers, call)


@pytest.fixture
def old(release, tmp_path, monkeypatch, no_child):
    """The release, with a copy of all that it has stored as the working folder."""
    monkeypatch.chdir(shutil.copytree(release.site, tmp_path / "site", symlinks=True))
    return release


def only(version):
    return pytest.mark.parametrize("release", [version], indirect=True, scope="module")


def publish(package, name="classifier", **options):
    publishing.publish(package, "store", name, key="team.key", **options)
    return file_sha256(Path(package))


def update(name="classifier", device="models", store="store", **options):
    return Device(device).update(store, name, trust="team.pub", runtime="cpu", **options)


def test_its_packages_rebuild_bit_for_bit(old):
    packed = [answer for line, answer in old.answers.items() if line.startswith("slimcast pack")]
    for each in packed:
        rebuilt = packing.unpack(each["path"], "rebuilt.onnx", force=True).path
        assert file_sha256(rebuilt) == each["model_sha256"]
        assert packing.inspect(each["path"]).class_names
    assert len(packed) >= 4


def test_its_device_folder_serves_and_rolls_back(old):
    device, (best, *_) = Device("models"), old.answers[RUN]["results"][0]["classes"]
    ours = device.load("classifier", "cpu").classify("photo.jpg")[0]
    assert (ours.name, ours.probability) == (best["name"], pytest.approx(best["probability"]))
    assert update().outcome == "current"
    device.rollback("classifier")
    assert device.status("classifier").release == file_sha256(Path("a.slim"))


def test_its_store_keeps_its_history_its_reports_and_its_patch(old):
    first, second = (file_sha256(Path(name)) for name in ("a.slim", "b.slim"))
    assert [each.release for each in publishing.releases("store", "classifier")] == [second, first]
    (sighting,) = publishing.fleet("store", "classifier").devices
    assert sighting.report.release == second
    assert not publishing.gc("store", "classifier").removed

    shutil.rmtree("models")
    publishing.publish("a.slim", "elsewhere", "classifier", key="team.key")
    update(store="elsewhere")
    patched = update()
    assert patched.patched and patched.release == second


def test_its_devices_take_a_patch_a_rollback_and_a_new_package_from_this_server(old):
    packing.pack("c.onnx", "c.slim", data="photos", base="b.slim")
    third, taken = publish("c.slim", label="3", note="Retrained"), old.answer(UPDATE)
    assert taken["patched"] and taken["release"] == third
    publishing.rollback("store", "classifier", key="team.key")
    assert old.answer(UPDATE)["release"] == file_sha256(Path("b.slim"))

    packing.pack("c.onnx", "new.slim", data="photos", preprocess="imagenet")
    assert publish("new.slim") == old.answer(UPDATE)["release"]
    (best, *_) = old.answer(RUN)["results"][0]["classes"]
    assert Device("models").load("classifier", "cpu").classify("photo.jpg")[0].name == best["name"]


def test_its_devices_take_their_own_patch_beside_one_that_predicts(old):
    line = f"slimcast-device update store tiny {PLACE}"
    for scale in (1, 0.5):
        package = tiny_package(Path(f"{scale}.slim"), width=40, classes=300, scale=scale)
        newest = publish(package, "tiny")
        theirs, ours = old.answer(line), update("tiny", device="ours")
    assert theirs["release"] == ours.release == newest and theirs["patched"] and ours.patched
    assert ours.downloaded_bytes < theirs["downloaded_bytes"]


@only("0.1.0")
def test_a_0_1_device_serves_on_when_it_meets_format_2(old):
    packing.pack("a.onnx", "yolo.slim", lossless=True, preprocess="yolo")
    packing.bundle({"a": "a.slim"}, "bundle.slim")
    secret = publishing.make_secret("team").secret
    plain = tiny_package(Path("plain.slim"))
    for package, options in (("yolo.slim", {}), ("bundle.slim", {}), (plain, {"encrypt": secret})):
        newest = publish(package, allow_interface_change=True, **options)
        code, _, log = old.call(command, Path.cwd(), UPDATE)
        assert code and "format 2" in log and "upgrade" in log
        assert old.answer(RUN) == old.answers[RUN]
    upgraded = update(secrets=secret)
    assert upgraded.release == newest
    assert Path("models/models/classifier/current/model.onnx").samefile(upgraded.path)


def test_its_devices_serve_on_through_variants_and_their_rollout(old, tmp_path):
    varied = Site(tmp_path, "store").varied({"cpu": Path("a.slim"), "cuda": Path("half.slim")})
    publish(varied, rollout=1e-9)
    assert old.answer(UPDATE)["outcome"] == "current"
    for percent in (100 - 1e-9, 100):
        publishing.rollout("store", "classifier", percent, key="team.key")
        code, _, log = old.call(command, Path.cwd(), f"{UPDATE} --device-id gate-7")
        assert code and "format 3" in log and "upgrade" in log
        assert old.answer(RUN) == old.answers[RUN]
    upgraded = shutil.copytree("models", "upgraded", symlinks=True)
    assert update(device=upgraded, target="cpu").variant == "cpu"
    code, _, log = old.call(command, Path.cwd(), "slimcast-device status --dir upgraded")
    assert code and "format 3" in log

    publishing.rollback("store", "classifier", key="team.key")
    assert old.answer(UPDATE)["outcome"] == "current"


def test_its_devices_ignore_the_most_canaries_and_follow_the_channel(old):
    ids = ["gate-7", *(f"{number:064}" for number in range(MAX_CANARIES - 1))]
    publishing.set_canaries("store", "classifier", ids, key="team.key")
    new, line = publish("exact.slim", allow_interface_change=True), f"{UPDATE} --device-id gate-7"
    assert old.answer(line)["outcome"] == "current"
    publishing.rollout("store", "classifier", 100, key="team.key")
    assert old.answer(line)["release"] == new


@only("0.2.0")
def test_its_encrypted_bundle_opens_from_its_device_its_store_and_its_export(old):
    assert update("ocr", secrets="fleet.secret").outcome == "current"
    for store in ("store", "stick"):
        succeeded(command(".", f"slimcast-device update {store} ocr {PLACE}-{store} {SECRET}"))
    for device in ("models", "models-store", "models-stick"):
        bundle = Device(device).load_bundle("ocr", "cpu")
        assert bundle.files["keys.txt"] == b"a\nb\n" and bundle["det"].classify("photo.jpg")
    assert [each.label for each in publishing.releases("store", "yolo")] == ["1.0"]


@only("0.2.0")
def test_a_0_2_device_takes_this_servers_int8_detectors_and_encrypted_bundles(old):
    packing.pack("b.onnx", "next.slim", data="photos", base="cpu.slim")
    packing.pack("c.onnx", "new.slim", data="photos", preprocess="imagenet", int8="cpu")
    packing.pack("yolo.onnx", "boxes.slim", data="photos")
    parts = {"det": "next.slim", "new": "new.slim", "boxes": "boxes.slim"}
    packing.bundle(parts, "next-ocr.slim", files=["keys.txt"])
    newest = publish("next-ocr.slim", "ocr", encrypt="fleet.secret", label="2.0")
    taken = old.answer(f"slimcast-device update store ocr {PLACE} {SECRET}")
    assert (taken["release"], taken["label"]) == (newest, "2.0")
    assert packing.inspect("next.slim").int8 == "cpu"


@only("0.2.0")
@pytest.mark.parametrize("is_large", [False, True])
def test_a_0_2_device_gets_a_changed_file_by_its_own_patch_or_whole(old, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(uploading, "MAX_FRAME_PATCH_BYTES", 0)
    data = np.random.default_rng(0).bytes(999_999)
    for content in (data, data + b"more"):
        Path("index.bin").write_bytes(content)
        publish(packing.bundle({"a": "a.slim"}, "big.slim", files=["index.bin"]).path, "big")
        theirs = old.answer(f"slimcast-device update store big {PLACE}")
        ours = update("big", device="ours")
    assert Device("models").load_bundle("big", "cpu").files["index.bin"] == content
    assert (theirs["downloaded_bytes"] > len(data)) == is_large and ours.downloaded_bytes < 5000


def test_its_run_folder_opens_and_packs(old):
    packed = packing.pack("run/model.onnx", "run.slim", lossless=True)
    assert load_run("run").classes == packing.inspect("run.slim").class_names == tuple(toys.COLOURS)
    assert packed.task == "classifier" and packed.preprocessing.height == 8


@only("0.2.0")
def test_its_onnx_run_goes_on_and_keeps_its_cost(old):
    line = "slimcast train onnx-run --data photos --bases 8 --epochs 0 --max-drop 100 -o next"
    succeeded(command(".", line))
    assert len(packing.pack("next/model.onnx", "next.slim", lossless=True).changes) == 2


def test_its_interrupted_runs_resume_and_give_every_field(old):
    for line in filter(is_a_run, old.answers):
        code, _, log = old.call(interrupted, Path.cwd(), f"{line}-unfinished")
        assert code, log
        code, answer, log = command(".", f"{line}-unfinished".replace("--size", "--image-size"))
        assert code == 0 and "Resuming after epoch 1." in log, log
        assert set(fields(old.answers[line])) <= set(fields(answer))


def is_a_run(line):
    return line.startswith((TRAIN, PRUNE))


def fields(answer, path=""):
    """Yield the path of each key in a command's JSON."""
    if isinstance(answer, dict):
        for key, value in answer.items():
            if not re.fullmatch("[0-9a-f]{64}", key):  # a release's id is data
                yield f"{path}.{key}"
                yield from fields(value, f"{path}.{key}")
    elif isinstance(answer, list):
        for value in answer:
            yield from fields(value, path)


def test_its_other_commands_still_run_and_give_every_field(old, inputs, tmp_path):
    folder = shutil.copytree(inputs, tmp_path / "again")
    for line, before in old.answers.items():
        if line == FLEET:
            poll(folder / "agent.toml")
        if not is_a_run(line):
            after = succeeded(command(folder, line))
            assert set(fields(before)) - MOVED <= set(fields(after)), line


def test_every_command_option_and_python_name_in_its_docs_is_still_there(old):
    code = "\n".join(re.findall(r"```.*?```|`[^`]*`", old.docs(), re.DOTALL))
    named = set(re.findall(r"\w+", re.sub("# .*", "", code)))

    def promised(words):
        """All of the command line is. A function's parameters are if the function is."""
        names = [word for word in words[1:] if word.isidentifier()]
        return words[0] in released.PROGRAMS or named.issuperset(names)

    before = {" ".join(words) for words in old.call(interface) if promised(words)}
    assert {"slimcast pack --ratio", "slimcast_client Device update trust="} <= before
    changelog = (ROOT / "CHANGELOG.md").read_text()
    listed = [names for step, names in BREAKS.items() if step in changelog]
    lost = before.difference(map(" ".join, interface()), *listed)
    # --head takes a file too, so it lists no choices, and its names must be tried.
    heads = {each for each in lost if " --head " in each}
    assert all(Spec.of_options(head=each.split()[-1]).head for each in heads)
    assert not lost - heads

    for variable in filter(re.compile("SLIMCAST_[A-Z]").match, named):
        subprocess.run(["git", "grep", "-q", variable, "client", "server"], cwd=ROOT, check=True)
    assert load_config(shutil.copy(old.source / "deploy/agent.toml", ".")).models


def test_the_python_in_its_docs_runs(old):
    depth = classifier(named=False, gain=1)
    depth.graph.output[0].name = depth.graph.node[-1].output[0] = "depth"
    onnx.save(depth, "depth.onnx")
    np.save("frames.npy", smooth_noise(96, 3, 12, 12))
    Path("photos").rename("samples")
    images, frame = torch.randn(8, 3, 8, 8), np.zeros((16, 20, 3), np.uint8)
    loader = torch.utils.data.DataLoader([(image, 0) for image in images], 8)
    given = {"batch": smooth_noise(1, 3, 12, 12), "image": "photo.jpg", "frame": frame}
    examples = re.findall(r"```python\n(.*?)```", old.docs(), re.DOTALL)
    for example in examples:
        example = example.replace("/var/lib/slimcast", "models")
        if old.version == "0.1.0":  # the first of the changelog's upgrade steps
            example = example.replace('data="samples"', 'data="samples", preprocess="imagenet"')
        shutil.rmtree("checkpoints", ignore_errors=True)
        Path("model.onnx").unlink(missing_ok=True)
        if 'pack("model.onnx"' in example:
            onnx.save(classifier(width=96, gain=1), "model.onnx")
        exec(example, {**given, "model": toys.classifier(12), "images": images, "loader": loader})
    assert len(examples) >= 6
