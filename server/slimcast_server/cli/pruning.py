"""`prune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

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
    from slimcast_server.pruning import Summary

# Each method's own options, and their flags.
METHODS = {
    "curl": {"scoring": "--scoring"},
    "weak-layer": {"nu": "--nu"},
    "adjust": {"rounds": "--rounds", "most_parameters": "--max-parameters"},
}
SHARE = click.FloatRange(0, 1, min_open=True)


@click.command()
@click.option(
    "--method",
    type=click.Choice(list(METHODS)),
    default="curl",
    show_default=True,
    help="How to choose the channels to remove. An ONNX model takes only curl.",
)
@click.option(
    "--macs",
    type=SHARE,
    required=True,
    help="The fraction of the multiply-accumulate operations (MACs) to keep.",
)
@run_options
@click.option(
    "--multiple",
    type=click.IntRange(1, 1024),
    default=8,
    show_default=True,
    help="Round each layer's number of channels to a multiple of this, if the layer is wide "
    "enough.",
)
@click.option(
    "--scoring",
    type=click.Choice(["auto", "exact", "gradient"]),
    help="For curl: exact runs the model once for each channel, and gradient estimates every "
    "score in one pass.  [default: depends on the model's size]",
)
@click.option(
    "--nu",
    type=SHARE,
    help="For weak-layer: the factor on the scores of a weak layer's channels. A lower one "
    "prunes weak layers more.  [default: 0.9]",
)
@click.option(
    "--rounds",
    type=click.IntRange(1, 1000),
    help="For adjust: how many times channels are moved between layers.  [default: 10]",
)
@click.option(
    "--max-parameters",
    "most_parameters",
    type=click.IntRange(min=1),
    help="For adjust: the most parameters that the result may have.  [default: as many as the "
    "model has]",
)
def prune(
    model: str,
    data: str,
    output: Path,
    method: Any,
    macs: float,
    multiple: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Remove channels from a model so that it runs faster, and write RUN/model.onnx.

    MODEL is an ONNX classifier, detector or segmenter, which needs only unlabelled frames. It may
    also be a torch classifier, named as for `train`. A trained torch model needs no labels with
    --method curl, and an untrained one is trained first.
    """
    chosen = {}
    for owner, flags in METHODS.items():
        for name, flag in flags.items():
            if (value := options.pop(name)) is not None:
                if owner != method:
                    raise click.UsageError(f"{flag} is for --method {owner}.")
                chosen[name] = value
    from slimcast_server import pruning

    budget, how = pruning.Budget(macs, multiple), pruning.Method(method, **chosen)
    with run_progress() as progress:
        settings = settings_from(**options)
        summary = pruning.prune(model, data, output, budget, how, settings, progress=progress)
    if speaks_for_all():
        _print(summary, output / "model.onnx", as_json)


def _print(summary: "Summary", onnx: Path, as_json: bool) -> None:
    if as_json:
        fields = msgspec.to_builtins(summary)
        echo_json({"model": onnx, **fields.pop("result"), **fields})
        return
    before, after = summary.before, summary.after
    changed = sum(old != new for old, new in summary.widths.values())
    echo_table(
        [
            ("model", onnx),
            ("MACs", f"{after.macs:,} of {before.macs:,} ({after.macs / before.macs:.1%})"),
            ("parameters", f"{after.parameters:,} of {before.parameters:,}"),
            ("layers resized", f"{changed} of {len(summary.widths)}"),
            *([("left whole", len(summary.left_whole))] if summary.left_whole else []),
            *accuracy_rows(summary.result),
        ]
    )


COMMANDS: list[click.Command] = [prune]
