"""From a model and images to a finished run, in named steps."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from slimcast_server.errors import UsageError
from slimcast_server.progress import Progress, silent
from slimcast_server.training.bases import convert, make_dense
from slimcast_server.training.run import FLOATS, open_run
from slimcast_server.training.run_folder import Result, onnx_source
from slimcast_server.training.settings import Settings


def train(
    model: Path | str,
    data: Path | str,
    folder: Path | str,
    settings: Settings | None = None,
    *,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Train a torch classifier or an ONNX model into the run `folder`, as `slimcast train` does.

    Any field of `Settings` may be given as a keyword. The same call resumes a run that was
    interrupted. A finished run is never overwritten.
    """
    settings = replace(settings or Settings(), **options)
    if onnx_source(model) and not settings.shrinks:
        raise UsageError(
            "An ONNX file is trained only to make it smaller; give --bases or --ratio."
        )
    with open_run(model, data, folder, settings, progress=progress) as run:
        source, module = run.source, copy.deepcopy(run.source.module)
        if settings.ratio and not source.trained:
            raise UsageError("--ratio is for a trained model; train it first.")
        if settings.bases is not None:
            samples = source.samples(source.fitting_samples) if source.trained else None
            convert(
                module.apply(make_dense), settings.bases, trained=source.trained, samples=samples
            )
        run.plan((FLOATS, run.float_share), ("Training", 1 - run.float_share))
        run.begin(module, makes_original=bool(settings.ratio))
        history = run.shrink(module) if settings.ratio else run.recover(module)
        return run.finish(module, history, "training" if settings.bases is None else "bases")
