"""The released commit, installed beside this one: what it stored opens, and its devices go on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from slimcast_client import Device
from slimcast_codec.files import file_sha256
from slimcast_server import packing, publishing
from slimcast_server.training import load_run
from tests.server.training.toys import COLOURS, write_classes
from tests.support.graphs import classifier
from tests.support.packages import tiny_package
from tests.support.photos import photo_folder

RELEASED = "9e90595"
UPDATE = "slimcast-device update store net --trust team.pub --dir device --runtime cpu"
RUN = "slimcast-device run net photos/00.png --dir device --runtime cpu"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("released"), Path(__file__).parents[2]
    archive = folder / "slimcast.tar.gz"
    subprocess.run(
        ["git", "archive", "--prefix=source/", "-o", archive, RELEASED], cwd=root, check=True
    )
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        "--target",
        folder / "site",
        archive,
    ]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "site"


@pytest.fixture
def released(installed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def released(line, check=True):
        program, *words = line.split()
        command = [sys.executable, installed / "bin" / program, *words, "--json"]
        environment = {**os.environ, "PYTHONPATH": str(installed)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return json.loads(done.stdout) if check else done

    return released


def test_its_site_opens_and_its_client_serves_on_when_it_meets_a_newer_format(released, tmp_path):
    onnx.save(classifier(), "a.onnx")
    onnx.save(classifier(seed=1), "b.onnx")
    photo_folder(tmp_path / "photos")
    first = released("slimcast pack a.onnx -o a.slim --data photos")
    released("slimcast keygen team")
    released("slimcast publish a.slim store net --key team.key")
    released(UPDATE)
    (best, *_) = released(RUN)["results"][0]["classes"]

    assert packing.unpack("a.slim", "back.onnx").model_sha256 == first["model_sha256"]
    assert Device("device").load("net", "cpu").classify("photos/00.png")[0].name == best["name"]
    assert Device("device").update("store", "net", trust="team.pub").outcome == "current"

    # A new server's classifier, on top of the old one's, reaches the old client.
    packing.pack("b.onnx", "b.slim", data="photos", base="a.slim")
    publishing.publish("b.slim", "store", "net", key="team.key")
    assert released(UPDATE)["release"] == file_sha256(Path("b.slim"))
    answer = released(RUN)["results"]

    packing.pack("a.onnx", "c.slim", lossless=True, preprocess="yolo")  # which needs format 2
    publishing.publish("c.slim", "store", "net", key="team.key", allow_interface_change=True)
    refused = released(UPDATE, check=False)
    assert refused.returncode and "upgrade" in refused.stderr
    assert released(RUN)["results"] == answer
    upgraded = Device("device").update("store", "net", trust="team.pub", runtime="cpu")
    assert upgraded.release == file_sha256(Path("c.slim"))


def test_its_client_takes_a_labelled_release_and_names_a_bundle_or_a_secret(released, tmp_path):
    def publish(package, **options):
        publishing.publish(package, "store", "net", key="team.key", **options)

    publishing.keygen("team")
    publish(package := tiny_package(Path("a.slim")), label="1.0", note="Plain")
    first = released(UPDATE)
    packing.bundle({"a": package}, "b.slim")
    secret = publishing.make_secret("team").secret
    for new, options in (("b.slim", {}), (tiny_package(Path("c.slim"), 1), {"encrypt": secret})):
        publish(new, allow_interface_change=True, **options)
        refused = released(UPDATE, check=False)
        assert refused.returncode and "format 2" in refused.stderr and "upgrade" in refused.stderr
    assert released("slimcast-device path net --dir device")["path"] == first["path"]
    upgraded = Device("device").update("store", "net", trust="team.pub", secrets=secret)
    assert Path("device/models/net/current/model.onnx").samefile(upgraded.path)


def test_its_run_folder_opens_and_packs(released, tmp_path):
    write_classes(tmp_path / "colours", 22)
    released("slimcast train resnet20 --data colours -o run --epochs 1 --size 8")
    packed = packing.pack("run/model.onnx", "run.slim", lossless=True)
    assert load_run("run").classes == packing.inspect("run.slim").class_names == tuple(COLOURS)
    assert packed.task == "classifier" and packed.preprocessing.height == 8
