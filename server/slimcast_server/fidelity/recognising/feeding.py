"""Loading a model's samples, or showing which preprocessing suits it if that is not known."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import numpy as np
import onnx

from slimcast_codec.packages.description import Description
from slimcast_server.errors import OptionError
from slimcast_server.graphs import Runner, ends_as_classifier
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import (
    MAX_SAMPLES,
    PRESETS,
    Feeds,
    ImageOptions,
    SampleFiles,
    class_indices,
    class_labels,
    load_samples,
    settle_preprocessing,
    takes_images,
    unstated_preprocessing,
)

PRESET_SAMPLES = 64


def load_feeds(
    model: onnx.ModelProto,
    described: Description,
    files: SampleFiles,
    scratch: IO[bytes],
    progress: Progress,
    most: int = MAX_SAMPLES,
) -> Feeds:
    """Read the samples. Images with no preprocessing are refused, with each preset's top-1."""
    if files.are_images and described.preprocessing is None:
        if not takes_images(described.inputs):
            raise OptionError(
                "The model does not take one batch of images; give .npy or .npz samples."
            )
        raise unstated_preprocessing(dict(_top1_of_presets(model, described, files, scratch)))
    return load_samples(files, model, described.preprocessing, scratch, progress, most)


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
