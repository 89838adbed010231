"""`demo`: two releases of one model, from its weights to a device's answer."""

from __future__ import annotations

import logging
import shutil
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from slimcast_client import Device
from slimcast_client.serving import Prediction
from slimcast_client.system import local_path
from slimcast_server.demo.examples import NAME, refuse_unless_empty, write_examples
from slimcast_server.demo.resnet import SIDE
from slimcast_server.graphs import timed_in_turns
from slimcast_server.packing import Packed, pack
from slimcast_server.progress import Progress, silent
from slimcast_server.publishing import keygen, publish

log = logging.getLogger(__name__)

# So few samples measure a drift loosely. The first release gets the size that real photos give it
# by default, and the second has room for their noise.
RATIO, PATCH_DRIFT = 13, 0.05
FIRST, SECOND = "Packing the first release", "Packing the second release"


@dataclass(frozen=True)
class Demonstration:
    packed: Packed  # the first release
    own_data: bool
    store: Path
    device: Path
    update_seconds: float  # to verify, rebuild and self-test it
    photo: Path
    predictions: list[Prediction]
    times_faster: float  # than the original, on this machine
    patch_bytes: int  # that the device fetched for the second release


def demo(
    folder: str | Path, data: str | Path | None = None, progress: Progress = silent
) -> Demonstration:
    """Everything is left in `folder`, to try the commands on."""
    folder = local_path(folder)
    store, device, key = folder / "store", Device(folder / "device"), folder / "demo.key"
    _start_afresh(folder, key, store, folder / "device")
    files = write_examples(folder, SIDE)
    cat = files.photo

    def release(source: Path, stage: str, **goal: Any) -> Packed:
        log.info("Packing %s, signing it and publishing it to %s.", source, store)
        packed = pack(
            source,
            source.with_suffix(".slim"),
            data=data or files.samples,
            preprocess="imagenet",
            int8="cpu",
            progress=progress.part(stage),
            **goal,
        )
        assert isinstance(packed, Packed)
        publish(packed.path, store, NAME, key=key)
        return packed

    progress.plan((FIRST, 2), (SECOND, 1))
    update = partial(device.update, store, NAME, trust=key.with_suffix(".pub"))
    first = release(files.model, FIRST, ratio=RATIO)
    started = time.perf_counter()
    update()
    seconds = time.perf_counter() - started
    with device.load(NAME) as loaded:
        predictions, feed = loaded.classify(cat, top=3), {"image": loaded.prepare(cat)}
    models = onnx.load(files.model), onnx.load(device.path(NAME))
    before, after = timed_in_turns(models, [feed] * 2, seconds=0)

    release(files.nudged, SECOND, base=first.path, max_drift=PATCH_DRIFT)
    return Demonstration(
        packed=first,
        own_data=data is not None,
        store=store,
        device=folder / "device",
        update_seconds=seconds,
        photo=cat,
        predictions=predictions,
        times_faster=float(np.median(before / after)),
        patch_bytes=update().downloaded_bytes,
    )


def _start_afresh(folder: Path, key: Path, *made: Path) -> None:
    """The demo's key shows that a folder is its own."""
    folder.mkdir(parents=True, exist_ok=True)
    if not key.exists():
        refuse_unless_empty(folder)
        keygen(key.with_suffix(""))
    for each in filter(Path.exists, made):
        shutil.rmtree(each)
