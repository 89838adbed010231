"""A bundle, and the encrypted store and the device folder that format 2 made of it."""

import shutil
from pathlib import Path

import pytest

from slimcast_client import Device
from slimcast_codec.files import file_sha256
from slimcast_server import packing, publishing
from tests.support.golden import GOLDEN, KEY, SECRET

FIRST = file_sha256(GOLDEN / "bundle.slim")
KEYS = {"trust": "release.pub", "secrets": "fleet.secret"}

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(GOLDEN / "fleet", tmp_path / "fleet", symlinks=True))
    Path("release.key").write_bytes(KEY.private_pem())
    Path("release.pub").write_bytes(KEY.public_pem())
    Path("fleet.secret").write_bytes(SECRET.text())


def test_the_device_folder_serves_the_bundle_and_takes_its_patches():
    device = Device("device")
    bundle, unpacked = (
        device.load_bundle("model"),
        packing.unpack_bundle(GOLDEN / "bundle.slim", "out"),
    )
    assert (bundle.release, bundle.label, bundle.parts) == (FIRST, "1.0", ("net",))
    assert bundle["net"].sha256 == unpacked.parts[0].sha256
    assert bundle.files["words.txt"] == Path("out/words.txt").read_bytes()
    update = device.update("store", "model", **KEYS)
    assert update.release in Path("device/models/model/on-switch.json").read_text()
    assert update.downloaded_bytes == publishing.releases("store", "model")[0].patch_bytes[FIRST]
    assert bundle.refresh() and bundle.files["words.txt"].endswith(b"more")


def test_the_store_keeps_its_labels_interface_and_reports():
    assert publishing.fleet("store", "model").devices[0].label == "1.0"
    for options, error in (({"label": "1.0"}, "already names"), ({}, "is one model")):
        with pytest.raises(publishing.PublishError, match=error):
            publishing.publish(
                GOLDEN / "cnn.slim",
                "store",
                "model",
                key="release.key",
                allow_plain=True,
                **options,
            )
    publishing.rollback("store", "model", key="release.key", to="1.0")
    assert Device("new").update("store", "model", **KEYS).release == FIRST
