"""Settling the task of a lossless package, which may have no samples."""

from __future__ import annotations

from dataclasses import replace
from typing import IO

import onnx

from slimcast_codec.packages import selftest
from slimcast_codec.packages.description import Description, SelfTest
from slimcast_server.errors import UnloadableError
from slimcast_server.fidelity import NotFiniteError, Stated, record, settle_task
from slimcast_server.graphs import Runner
from slimcast_server.packing.self_test.probes import candidate_probes
from slimcast_server.packing.self_test.recording import first_accepted
from slimcast_server.progress import silent
from slimcast_server.samples import Feeds, Origin, Sample, SampleFiles, spool_samples

TASK_SAMPLES = 128  # for a lossless package, whose samples only show its task
SYNTHETIC_SAMPLES = 16


def lossless_task(
    model: onnx.ModelProto,
    described: Description,
    stated: Stated,
    samples: tuple[SampleFiles, Feeds] | None,
    scratch: IO[bytes],
) -> Description:
    """Settle the task on the samples or, with none, on synthetic inputs."""
    may_detect = samples and described.preprocessing
    if stated.task == "other" or not (stated.task or stated.ends_as_classifier or may_detect):
        return described
    try:
        files, feeds = samples or (None, _synthetic(model, described, scratch))
        seen = record(model, feeds[:TASK_SAMPLES], scratch, silent)
    except (UnloadableError, NotFiniteError):
        if stated.task is None:
            return described
        raise
    return settle_task(replace(stated, doubted=False), described, seen, files)[1]


def _synthetic(model: onnx.ModelProto, described: Description, scratch: IO[bytes]) -> Feeds:
    run = Runner(model, [port.name for port in described.outputs])
    probes = first_accepted(run, candidate_probes(described, None))
    batch = max(probe.shape[0] if probe.shape else 1 for probe in probes[:1])
    feeds = (selftest.inputs(SelfTest(100 * seed, probes, ())) for seed in range(SYNTHETIC_SAMPLES))
    rows = (
        {
            name: array[row : row + 1] if len(probes) == 1 and array.ndim else array
            for name, array in feed.items()
        }
        for feed in feeds
        for row in range(batch if len(probes) == 1 else 1)
    )
    return spool_samples((Sample(Origin(""), row) for row in rows), described.inputs, scratch)
