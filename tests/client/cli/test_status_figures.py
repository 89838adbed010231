"""`status` shows what a served model has counted, for people and for Prometheus."""

import numpy as np
import pytest
from click.testing import CliRunner

from slimcast_client import device_metrics
from slimcast_client.cli import main
from tests.support.field.prometheus import check_metrics, samples
from tests.support.repository import Repository

pytestmark = pytest.mark.usefixtures("no_child")


def test_status_gives_the_calls_of_both_releases(tmp_path):
    repo = Repository(tmp_path)
    for seed, calls in ((1, 3), (2, 7)):
        release = repo.publish(seed)
        repo.update()
        with repo.device.load("model") as model:
            for _ in range(calls):
                model(np.zeros((1, 3, 16, 16), np.float32))

    command = ["status", "--dir", str(repo.device.directory)]
    text = " ".join(CliRunner().invoke(main, command).output.split())
    assert "calls 7, of which 0 failed; p50" in text and "previous 3, of which 0" in text

    status = repo.device.status("model")
    text = CliRunner().invoke(main, [*command, "--prometheus"]).output
    assert text == device_metrics([status])
    metrics, series = samples(text), f'{{model="model",release="{release.id[:12]}"}}'
    assert metrics[f"slimcast_calls_total{series}"] == 7
    assert metrics['slimcast_model_state{model="model",state="current"}'] == 1
    buckets = {float(s.split('"')[-2]): n for s, n in metrics.items() if "_bucket" in s}
    median = status.figures.parts[""].total.latency.quantile_ms(0.5) / 1000
    assert list(buckets.values()) == sorted(buckets.values()) and buckets[float("inf")] == 7
    assert all(
        (count > 3) == (bound > median)
        for bound, count in buckets.items()
        if abs(bound / median - 1) > 0.01
    )
    check_metrics(text)
