"""A lossless package: its task, which may have no samples to show it, and its layout."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import onnx
import zstandard

from slimcast_codec.limits import BLOCK_BYTES
from slimcast_codec.packages import selftest
from slimcast_codec.packages.description import Description, SelfTest
from slimcast_codec.packages.package import Hole, encode_package
from slimcast_codec.weights import blocks, frames
from slimcast_server.errors import UnloadableError
from slimcast_server.fidelity import NotFiniteError, Original
from slimcast_server.graphs import Runner, ends_as_classifier
from slimcast_server.packing.assembly import Assembled
from slimcast_server.packing.self_test.probes import candidate_probes
from slimcast_server.packing.self_test.recording import first_accepted
from slimcast_server.samples import Feeds, Origin, Sample, spool_samples

TASK_SAMPLES = 128  # for a lossless package, whose samples only show its task
SYNTHETIC_SAMPLES = 16
PLAIN_LEVEL = 3  # zstd's default
DESCRIPTION_BYTES = 4000  # for the self-test and all else that the ONNX file does not hold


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
    probes, _ = first_accepted(run, candidate_probes(described, None))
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


def exact_package(model: onnx.ModelProto, described: Description) -> list[bytes]:
    """Return the package in pieces, laid out so that plain zstd would make the file no smaller.

    Splitting floats into byte planes suits trained weights, but it hides repeats from zstd.
    """
    sections = Assembled(model, {}).sections
    pieces = encode_package(((d, _best_widths(d, holes)) for d, holes in sections()), described)
    plain = zstandard.ZstdCompressor(PLAIN_LEVEL).compressobj()
    plain_bytes = sum(len(plain.compress(data)) for data, _ in sections()) + len(plain.flush())
    if _size(pieces) <= plain_bytes + DESCRIPTION_BYTES:
        return pieces
    # The tensors are tiny, or repeat each other, so they stay in the graph's stream. Those of
    # integers are still listed, since they show what the model computes in.
    listed = ((d, [h for h in holes if h.dtype in ("int8", "uint8")]) for d, holes in sections())
    return min(pieces, encode_package(listed, described), key=_size)


def _best_widths(data: bytes, holes: Iterable[Hole]) -> Iterator[Hole]:
    """Leave unsplit a tensor of few distinct values, such as 8-bit weights stored as floats."""
    for hole in holes:
        first = np.frombuffer(data, np.uint8, min(hole.size, BLOCK_BYTES), hole.offset)
        if hole.width > 1:
            split = blocks.encode(blocks.Exact(first, hole.width))
            if len(frames.compress([first.tobytes()], PLAIN_LEVEL)) < len(split):
                hole = replace(hole, width=1)
        yield hole


def _size(pieces: Iterable[bytes]) -> int:
    return sum(map(len, pieces))
