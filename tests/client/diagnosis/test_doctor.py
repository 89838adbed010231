import json
import shutil
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from slimcast_client.cli import main
from slimcast_client.diagnosis import doctor
from slimcast_client.runtimes import RuntimeUnavailableError, installed, prepare
from slimcast_client.runtimes.choice import Verdict
from slimcast_client.system import hardware


@pytest.fixture
def repairs(monkeypatch, tmp_path):
    """Examine a sound JetPack 6 device, after the given changes."""

    def repairs(l4t="R36", cuda="12.6", broken=(), **packages):
        versions = {"numpy": "1.26.4", "tensorrt": "10.3.0", "cuda_python": "12.6.2", **packages}
        (tmp_path / "release").write_text(f"# {l4t} (release), REVISION: 4.3, GCID: 1, BOARD: x")
        monkeypatch.setattr(hardware, "L4T_FILE", tmp_path / "release")
        monkeypatch.setattr(hardware, "first_gpu", lambda: cuda and hardware.Gpu("Orin", cuda, 8))
        monkeypatch.setattr(
            installed,
            "version",
            lambda *names: next(
                filter(None, (versions.get(n.replace("-", "_")) for n in names)), None
            ),
        )
        monkeypatch.setattr(
            doctor,
            "check_runtime",
            lambda name: Verdict(name, "passed", "Broken." * (name in broken)),
        )
        return {each.topic: each.repair for each in doctor.examine(tmp_path / "new") if each.repair}

    return repairs


def test_a_sound_jetson(repairs):
    assert repairs() == {}


@pytest.mark.parametrize(
    ("changes", "topic", "repair"),
    [
        ({"l4t": "R32"}, "JetPack", "Flash JetPack 5.1"),
        ({"cuda": None}, "CUDA", "--runtime nvidia"),
        ({"tensorrt": None}, "TensorRT", "--system-site-packages"),
        ({"cuda_python": None}, "cuda-python", "[tensorrt]"),
        ({"cuda_python": "13.0.0"}, "cuda-python", "cuda-python<13"),
        ({"cuda": "11.4"}, "cuda-python", "cuda-python==11.8.2"),
        ({"onnxruntime": "1.20", "onnxruntime_gpu": "1.20"}, "ONNX Runtime", "pip uninstall"),
        ({"onnxruntime": "1.22.0", "broken": ["cpu"]}, "ONNX Runtime", "onnxruntime<1.21"),
        ({"numpy": "2.1", "onnxruntime_gpu": "1.20", "broken": ["cpu"]}, "numpy", "numpy<2"),
        ({"broken": ["tensorrt", "ort-tensorrt", "cuda"]}, "Fastest", "GPU is unused"),
        ({"broken": ["tensorrt", "ort-tensorrt", "cuda", "cpu"]}, "Fastest", "Install one"),
    ],
)
def test_each_trap_has_its_repair(repairs, changes, topic, repair):
    found = repairs(**changes)
    assert list(found) == [topic]
    assert repair in found[topic]


def test_a_full_disk_and_a_clock_in_1970(repairs, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    then = datetime(1970, 1, 1, tzinfo=timezone.utc)
    monkeypatch.setattr(doctor, "datetime", SimpleNamespace(now=lambda _: then))
    assert list(repairs()) == ["Disk", "Clock"]


def test_it_reports_what_really_runs_not_what_is_listed(pretend_gpu):
    pretend_gpu(providers=True, faults=["providers cannot start"])
    report = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)
    details = {finding["topic"]: finding["detail"] for finding in report["findings"]}
    assert (details["tensorrt"], details["cpu"], details["Fastest"]) == ("runs", "runs", "tensorrt")
    assert "cannot start it" in details["cuda"]


def test_the_cpu_package_shadows_the_gpu_build(release, cache, tmp_path, monkeypatch):
    if installed.version("onnxruntime-gpu"):
        pytest.skip("This needs the CPU package.")
    record = tmp_path / "onnxruntime_gpu-1.20.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.20.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeUnavailableError, match="pip uninstall onnxruntime onnxruntime-gpu"):
        prepare(release, runtime="cuda", cache=cache)
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 1
    assert "overwrite each other" in result.output
