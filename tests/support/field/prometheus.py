"""Prometheus's own checker of metrics."""

import shutil
import subprocess

import pytest


def samples(text):
    """Return the values by series. No series may come twice."""
    pairs = [line.rsplit(" ", 1) for line in text.split("\n") if line and line[0] != "#"]
    assert len(pairs) == len(dict(pairs))
    return {series: float(value) for series, value in pairs}


def check_metrics(text):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool on PATH")
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert done.returncode == 0, done.stderr
