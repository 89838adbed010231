"""The stores and device folders that format 2 made of a bundle, and format 3 of variants."""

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
def site(request, tmp_path, monkeypatch):
    golden = GOLDEN / getattr(request, "param", "fleet")
    monkeypatch.chdir(shutil.copytree(golden, tmp_path / "site", symlinks=True))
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


@pytest.mark.parametrize("site", ["mixed"], indirect=True)
def test_the_device_folder_and_the_store_of_variants_go_on():
    device, first = Device("device"), file_sha256(GOLDEN / "variants.slim")
    model = device.load("model")
    assert (model.release, device.status("model").variant) == (first, "cpu")
    assert publishing.fleet("store", "model").devices[0].variant == "cpu"
    assert device.update("store", "model", **KEYS).patched and model.refresh()
    assert model.sha256 == packing.inspect(GOLDEN / "cnn-next.slim").model_sha256

    with pytest.raises(publishing.InterfaceError, match="has cpu,jetpack5"):
        publishing.publish(
            GOLDEN / "cnn.slim", "store", "model", key="release.key", allow_plain=True
        )
    publishing.rollback("store", "model", key="release.key", allow_plain=True)
    assert publishing.releases("store", "model")[1].targets == ("cpu", "jetpack5")
    taken = Device("new").update("store", "model", target="jetpack6", **KEYS)
    assert file_sha256(taken.path) == packing.inspect(GOLDEN / "cnn-fp16.slim").model_sha256
