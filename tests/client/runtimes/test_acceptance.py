import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from slimcast_client.install import targets
from slimcast_client.runtimes import installed
from slimcast_codec.packages.package import Package
from tests.support.packages import tiny_package

ACCEPT = Path(__file__).parents[3] / "deploy" / "jetson" / "accept.py"


@pytest.mark.parametrize(
    ("faults", "ending"),
    [
        ([], "PASSED"),
        (["no GPU"], "No runtime uses the GPU"),
        (["wrong answers"], "tensorrt is off the CPU's answers"),
    ],
)
def test_the_acceptance_command(tmp_path, pretend_gpu, monkeypatch, faults, ending):
    package = tiny_package(tmp_path / "tiny.slim")
    with Package(package) as opened:
        test = opened.description.self_test
    # A self-test that lets anything through, so that the comparison must catch wrong answers.
    sketches = tuple(replace(sketch, tolerance=1e9) for sketch in test.sketches)
    tiny_package(package, self_test=replace(test, sketches=sketches))
    pretend_gpu(faults=faults)
    # The packages that pip really installed, such as torch's cuda-python, need not suit that GPU.
    monkeypatch.setattr(installed, "version", lambda *_: None)
    result = CliRunner().invoke(runpy.run_path(str(ACCEPT))["main"], [str(package), "--runs", "2"])
    assert ending in result.output
    assert result.exit_code == bool(faults)


def test_it_passes_with_no_argument_and_takes_the_variant_that_suits(pretend_gpu, monkeypatch):
    pretend_gpu()
    monkeypatch.setattr(installed, "version", lambda *_: None)
    monkeypatch.setattr(targets, "survey", lambda: targets.Survey(gpu=True, tensorrt=(10, 3)))
    accept = runpy.run_path(str(ACCEPT))
    result = CliRunner().invoke(accept["main"], ["--runs", "1"])
    assert result.output.endswith("PASSED\n"), result.output
    found = accept["packages_in"](accept["GOLDEN"] / "variants.slim")
    assert [name for name, _ in found] == ["variants.slim jetpack5"]
