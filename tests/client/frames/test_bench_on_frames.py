import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

from slimcast_client.cli import main
from slimcast_client.diagnosis import bench
from slimcast_client.frames import checking
from tests.client.frames.spots import detector, stored

ACCEPT = Path(__file__).parents[3] / "deploy" / "jetson" / "accept.py"


@pytest.fixture
def run_bench(repo, machine, monkeypatch):
    monkeypatch.setattr(bench, "in_child", checking.in_child)
    repo.offer(stored(repo))
    arguments = ["bench", "--dir", str(repo.device.directory), "--runs", "1", "--data"]
    return lambda data: CliRunner().invoke(main, [*arguments, str(data)])


def test_bench_gives_the_agreement_that_an_update_does(repo, frames, machine, run_bench):
    def misses_one(output):
        return output * bool(output[0, 4, 3] < 0.5)

    machine.runtimes["cuda"] = misses_one
    assert repo.update(frames=frames).frame_check.agreement == round(23 / 24, 3)
    output = run_bench(frames).output
    assert "cuda agrees with the CPU on 95.8%" in output
    assert "cpu agrees with the CPU on 100.0%" in output


def test_bench_says_when_its_data_is_of_no_use(repo, run_bench):
    repo.update()
    result = run_bench(repo.store)
    assert result.exit_code == 1 and "no frame that can be used" in result.output


def test_acceptance_fails_a_tensorrt_that_strays(tmp_path, frames, pretend_gpu):
    pretend_gpu(faults=["wrong answers"])
    accept = runpy.run_path(str(ACCEPT))
    result = accept["measure"](detector(tmp_path / "a.slim", lax=True), ["tensorrt"], 1, frames)
    assert any("strays on 24 frames" in problem for problem in accept["problems_in"](result))
