"""Settling the task of a lossless package, which may have no samples."""

from __future__ import annotations

from dataclasses import replace

from slimcast_codec.packages import selftest
from slimcast_codec.packages.description import Description, SelfTest
from slimcast_server.errors import UnloadableError
from slimcast_server.fidelity import NotFiniteError, Original
from slimcast_server.graphs import Runner, ends_as_classifier
from slimcast_server.packing.self_test.probes import candidate_probes
from slimcast_server.packing.self_test.recording import first_accepted
from slimcast_server.samples import Feeds, Origin, Sample, spool_samples

TASK_SAMPLES = 128  # for a lossless package, whose samples only show its task
SYNTHETIC_SAMPLES = 16


def lossless_task(original: Original) -> Description:
    """Settle the task on the samples or, with none, on synthetic inputs."""
    described, spec = original.described, original.spec
    assert spec is not None
    may_detect = original.files and described.preprocessing
    if spec.task == "other" or not (spec.task or may_detect or ends_as_classifier(original.model)):
        return described
    try:
        seen = original.record((original.feeds or synthetic_feeds(original))[:TASK_SAMPLES])
    except (UnloadableError, NotFiniteError):
        if spec.task is None:
            return described
        raise
    # Nothing is measured, so it does not matter whether KL could judge a classifier.
    return replace(original, spec=replace(spec, trusted_classifier=True)).settle(seen)[1]


def synthetic_feeds(original: Original) -> Feeds:
    described, scratch = original.described, original.scratch
    run = Runner(original.model, [port.name for port in described.outputs])
    probes = first_accepted(run, candidate_probes(described, None))
    batch = probes[0].shape[0] if probes[0].shape else 1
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
