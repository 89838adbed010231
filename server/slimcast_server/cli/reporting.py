"""`report` and `explore`."""

from typing import TYPE_CHECKING, Any

import click

from slimcast_client.system import (
    echo_json,
    echo_table,
    force_option,
    human_bytes,
    json_option,
    printable,
)
from slimcast_codec.releases.targets import TARGETS
from slimcast_server.cli.model_options import PATH, model_options, pop_image_options
from slimcast_server.cli.packing import labels_option
from slimcast_server.cli.progress import progress_bar

if TYPE_CHECKING:
    from slimcast_server.reporting import Report


def rate_and_delay(text: str) -> tuple[float, float]:
    try:
        rate, delay = map(float, text.split(","))
    except ValueError:
        raise ValueError(
            f"{text!r} is not megabits a second and milliseconds, as in 5,40."
        ) from None
    return rate, delay


@click.command()
@click.argument("original", type=PATH)
@click.argument("package", type=PATH)
@click.option(
    "--data",
    type=PATH,
    required=True,
    help="Samples that `pack` has not seen: a video, a folder of images and videos, or a .npy "
    "or .npz file.",
)
@labels_option
@click.option("-o", "--output", type=PATH, help="The HTML page to write.")
@click.option(
    "--base",
    type=PATH,
    help="The previous release's package, to show the size of the patch from it.",
)
@click.option("--for", "target", metavar="TARGET", help="Report on this variant only.")
@click.option(
    "--link",
    "links",
    type=rate_and_delay,
    multiple=True,
    metavar="MBIT,MS",
    help="Your link's speed in Mbit/s and round-trip time in ms, in place of the built-in "
    "links. May be repeated.",
)
@click.option(
    "--fleet",
    type=click.IntRange(1, 10**9),
    default=1000,
    show_default=True,
    help="The number of devices, for the total of bytes saved.",
)
@click.option(
    "--time-links",
    is_flag=True,
    help="Also time a real update over each link, imitated by throttling a local connection.",
)
@click.option(
    "--bench",
    "benches",
    type=PATH,
    multiple=True,
    help="Take timings from this output of `slimcast-device bench --json`. Give it twice to "
    "compare the package with the original.",
)
@click.option(
    "--show-images", is_flag=True, help="Include the images whose answers changed most in the page."
)
@click.option(
    "--max-drop",
    type=click.FloatRange(0, 100),
    metavar="POINTS",
    help="Exit with 1 if top-1, mIoU or any mAP falls by more than this. Without labels, the "
    "limit applies to the agreement with ORIGINAL. If ORIGINAL is a package, losing one "
    "of its classes also fails.",
)
@click.option(
    "--gate",
    is_flag=True,
    help="Exit with 1 unless PACKAGE passes the checks of `release`. Unlike --max-drop, they "
    "can pass an improved model without labels.",
)
@click.option(
    "--min-kept",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    help="With --gate and a package as ORIGINAL: the percentage of its confident answers that "
    "PACKAGE must keep.  [default: 75]",
)
@force_option
@json_option
def report(as_json: bool, **options: Any) -> None:
    """Show what PACKAGE saves and costs against ORIGINAL, an ONNX model or another package."""
    from slimcast_server import reporting

    with progress_bar() as progress:
        result = reporting.report(**report_keywords(options), progress=progress)
    reports = result.variants if isinstance(result, reporting.VariantReports) else {"": result}
    if as_json:
        echo_json(result)
    else:
        for target, each in reports.items():
            if target:
                click.echo(f"\n== {printable(target)} ==")
            _echo_report(each)
    if options["output"]:
        click.echo(printable(f"Wrote {options['output']}."), err=True)
    if not result.passed:
        failed = {target: each for target, each in reports.items() if not each.passed}
        verdicts = (
            f"{t}: {reporting.verdict(each)}".removeprefix(": ") for t, each in failed.items()
        )
        raise click.ClickException(printable(" ".join(verdicts)))


def report_keywords(options: dict[str, Any]) -> dict[str, Any]:
    from slimcast_server.reporting import NAMED_LINKS, Connection

    links = options.get("links", ())
    own = [Connection(f"a link of {rate:g} Mbit/s", rate, delay) for rate, delay in links]
    return {**options, "links": own or NAMED_LINKS}


def _echo_report(result: "Report") -> None:
    from slimcast_server.reporting import caveat, drift_text, headlines, savings, verdict

    echo_table((each.topic, each.answer, each.detail) for each in headlines(result))
    notes = filter(None, (verdict(result), caveat(result), savings(result)))
    click.echo("\n".join(["", *map(printable, notes), ""]))
    rows = (
        (d.name, human_bytes(d.bytes), f"{d.times_smaller:.1f}", drift_text(d.drift))
        for d in result.downloads
    )
    echo_table([("sent as", "size", "times smaller than ONNX", "drift"), *rows])
    for each in result.deliveries.links:
        if each.measured_seconds:
            times = f"{each.measured_seconds:.2f} s measured, {each.package.total:.2f} s computed"
            click.echo(f"Over {each.link.name}: {times}.")


@click.command()
@click.argument("model", type=PATH)
@click.option(
    "--data",
    type=PATH,
    required=True,
    help="Samples like the model's real inputs: a video, a folder of images and videos, or a "
    ".npy or .npz file.",
)
@labels_option
@click.option(
    "--for",
    "target",
    metavar="TARGET",
    help=f"Compare packages for one kind of device: {', '.join(TARGETS)}.",
)
@click.option("-o", "--output", type=PATH, help="The HTML page to write.")
@model_options
@force_option
@json_option
def explore(as_json: bool, **options: Any) -> None:
    """Compare six ways to pack MODEL by size, accuracy and speed, with the command for each."""
    from slimcast_server import reporting

    images = pop_image_options(options)
    with progress_bar() as progress:
        found = reporting.explore(**options, preprocess=images, progress=progress)
    if as_json:
        echo_json(found)
    else:
        marks = ["", *("*" if each.unbeaten else "" for each in found.made)]
        echo_table((mark, *row) for mark, row in zip(marks, found.table(), strict=True))
        click.echo("\n".join(["", *map(printable, found.notes()), ""]))
        echo_table((each.name, each.command) for each in found.made)
        click.echo(
            "\n".join(["", *map(printable, filter(None, [found.pruning, found.prune_command]))])
        )
    if options["output"]:
        click.echo(printable(f"Wrote {options['output']}."), err=True)


COMMANDS = [report, explore]
