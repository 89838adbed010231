"""Loading `pack`'s samples, running the original on them, and settling its task."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import numpy as np
import onnx

from slimcast_codec import selftest
from slimcast_codec.description import Description, SelfTest
from slimcast_server.errors import OptionError, UnloadableError
from slimcast_server.fidelity import NotFiniteError, Stated, record, settle_task
from slimcast_server.graphs import Runner, ends_as_classifier
from slimcast_server.packing.self_test.probes import candidate_probes
from slimcast_server.packing.self_test.recording import first_accepted
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import (
    PRESETS,
    Feeds,
    ImageOptions,
    Origin,
    Sample,
    SampleFiles,
    class_indices,
    class_labels,
    load_samples,
    settle_preprocessing,
    spool_samples,
    takes_images,
    unstated_preprocessing,
)

log = logging.getLogger(__name__)

TASK_SAMPLES = 128  # for a lossless package, whose samples only show its task
SYNTHETIC_SAMPLES = 16
PRESET_SAMPLES = 64


def load_feeds(
    model: onnx.ModelProto,
    described: Description,
    files: SampleFiles,
    scratch: IO[bytes],
    progress: Progress,
) -> Feeds:
    """Read the samples. Images with no preprocessing are refused, with each preset's top-1."""
    if files.are_images and described.preprocessing is None:
        if not takes_images(described.inputs):
            raise OptionError(
                "The model does not take one batch of images; give .npy or .npz samples."
            )
        raise unstated_preprocessing(dict(_top1_of_presets(model, described, files, scratch)))
    return load_samples(files, model, described.preprocessing, scratch, progress)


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
    return settle_task(stated, described, seen, files)[1]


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


def _top1_of_presets(
    model: onnx.ModelProto, described: Description, files: SampleFiles, scratch: IO[bytes]
) -> Iterator[tuple[str, float]]:
    labels = class_labels(files) if ends_as_classifier(model) else {}
    if not labels:
        return
    run, meaning = Runner(model, [described.outputs[0].name]), None
    for preset in PRESETS:
        with suppress(OptionError):  # a preset that does not suit the model's input
            how = settle_preprocessing(ImageOptions(preset), described.inputs)
            feeds = load_samples(files, model, how, scratch, silent, PRESET_SAMPLES)
            scores = np.concatenate(
                [a.reshape(len(a), -1) for feed in feeds for a in run(feed).values()]
            )
            if meaning is None:
                meaning = class_indices(
                    set(labels.values()), described.class_names, scores.shape[1]
                )
            names = (each.name for batch in range(len(feeds)) for each in feeds.origins_of(batch))
            truth = np.array([meaning.get(labels.get(name, ""), -1) for name in names])
            if not (truth >= 0).any():
                return
            yield preset, float(np.mean((scores.argmax(1) == truth)[truth >= 0]))
