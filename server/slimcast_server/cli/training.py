"""`train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click
import msgspec

from slimcast_client.system import echo_json, echo_table
from slimcast_server.cli.runs import (
    accuracy_rows,
    run_options,
    run_progress,
    settings_from,
    speaks_for_all,
)

if TYPE_CHECKING:
    from slimcast_server.training import Parts, Result

KINDS = ("learned", "low-frequency", "fitted", "normal", "uniform", "exponential", "sobel", "line")
DENSE = "dense"


def _kinds(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    kinds = text.lower().split("/")
    if len(kinds) not in (1, 3) or not set(kinds) <= {*KINDS, DENSE}:
        raise click.BadParameter(f"give one or three of {', '.join(KINDS)} and {DENSE}.")
    return kinds if len(kinds) == 3 else [DENSE, *kinds, *kinds]


@click.command()
@run_options
@click.option(
    "--bases",
    "count",
    type=click.IntRange(min=1),
    metavar="N",
    help="The number of basis filters in each layer; 3 suits 3x3 kernels. Without this option, "
    "the layers keep their form.",
)
@click.option(
    "--kind",
    "kinds",
    callback=_kinds,
    metavar="KIND",
    help=f"The kind of basis filter: {', '.join(KINDS)}. FIRST/MIDDLE/LAST, such as "
    "dense/normal/uniform, gives each part of the network its own kind.  "
    f"[default: {KINDS[0]}]",
)
@click.option(
    "--ratio",
    type=click.FloatRange(min=1, min_open=True),
    help="Train for a package this many times smaller than MODEL.",
)
def train(
    model: str,
    data: str,
    output: Path,
    count: int | None,
    kinds: list[str] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a model so that it packs smaller, and write RUN/model.onnx.

    MODEL is an ONNX classifier, detector or segmenter, or a torch classifier: vgg16, resnet18,
    resnet20, resnet32, resnet56, resnet110 or mobilenet-v1 (all for 32x32 images), timm:NAME,
    torchvision:NAME or module:factory. It may also be the folder of an earlier run. A trained model
    needs no labels, because it learns from its own original by distillation.
    """
    if kinds and count is None:
        raise click.UsageError("--kind needs --bases.")
    from slimcast_server import training

    bases = None if count is None else _parts(count, kinds, options["seed"])
    settings = settings_from(bases=bases, **options)
    with run_progress() as progress:
        result = training.train(model, data, output, settings, progress=progress)
    if speaks_for_all():
        _print(result, output / "model.onnx", as_json)


def _parts(count: int, kinds: list[str] | None, seed: int) -> "Parts":
    from slimcast_server.training import Bases, Parts

    first, middle, last = (
        None if kind == DENSE else Bases(count, cast(Any, kind), seed + part)
        for part, kind in enumerate(kinds or [DENSE, KINDS[0], KINDS[0]])
    )
    return Parts(first, middle, last)


def _print(result: "Result", onnx: Path, as_json: bool) -> None:
    if as_json:
        echo_json({"model": onnx, **msgspec.structs.asdict(result)})
        return
    echo_table(
        [
            ("model", onnx),
            ("parameters", f"{result.parameters:,} (dense: {result.dense_parameters:,})"),
            ("layers with bases", result.basis_layers),
            *accuracy_rows(result),
        ]
    )


COMMANDS: list[click.Command] = [train]
