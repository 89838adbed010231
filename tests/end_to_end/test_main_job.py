"""From an ONNX file to a device's answer, through the installed commands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from slimcast_client.vision.images import read_image
from slimcast_client.vision.preprocessing import preprocess
from slimcast_server import packing
from tests.support import graphs
from tests.support.photos import photo_folder

NAMES = [f"kind {letter}" for letter in "abcdefghij"]


@pytest.fixture
def shell(tmp_path):
    def shell(line):
        program, *words = line.split()
        command = [Path(sys.executable).with_name(program), *words, "--json"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    return shell


def test_pack_publish_update_run_and_patch(shell, tmp_path, bucket):
    model, photos = graphs.classifier(width=96), photo_folder(tmp_path / "photos")
    onnx.save(model, tmp_path / "first.onnx")
    (tmp_path / "names.txt").write_text("\n".join(NAMES))
    options = "--data photos --preprocess imagenet --class-names names.txt --max-drift 0.002"
    update = f"slimcast-device update {bucket} net --trust team.pub --dir device"

    packed = shell(f"slimcast pack first.onnx -o first.slim {options}")
    shell("slimcast keygen team")
    shell(f"slimcast publish first.slim {bucket} net --key team.key")
    assert shell(update)["downloaded_bytes"] == packed["bytes"] < packed["original_bytes"] / 4

    (answer,) = shell("slimcast-device run net photos/00.png --dir device")["results"]
    how = packing.inspect(tmp_path / "first.slim").preprocessing
    (logits,) = graphs.run(model, {"x": preprocess(read_image(photos / "00.png"), how)[None]})
    assert answer["classes"][0]["name"] == NAMES[logits.argmax()]

    head = model.graph.initializer[-1]
    head.raw_data = np.flip(onnx.numpy_helper.to_array(head), 0).tobytes()
    onnx.save(model, tmp_path / "second.onnx")
    shell(f"slimcast pack second.onnx -o second.slim --base first.slim {options}")
    shell(f"slimcast publish second.slim {bucket} net --key team.key")
    updated = shell(update)
    assert updated["patched"] and updated["downloaded_bytes"] < packed["bytes"] / 4

    shell("slimcast unpack second.slim -o fresh.onnx")
    active = Path(shell("slimcast-device path net --dir device")["path"])
    assert active.read_bytes() == (tmp_path / "fresh.onnx").read_bytes()
