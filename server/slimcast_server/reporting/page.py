"""A report as one HTML page that needs no other file, no network and no script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from slimcast_client.system import human_bytes, opening, printable
from slimcast_codec.packages.description import MEASURES
from slimcast_server.reporting import chart, wording
from slimcast_server.reporting.pictures import Filters
from slimcast_server.reporting.results import Report


@dataclass(frozen=True)
class Section:
    report: Report
    filters: Sequence[Filters]
    images: Mapping[str, Sequence[str]]


def is_page(path: Path) -> bool:
    return b"<title>What Slimcast saves on " in opening(path)


def render(sections: Mapping[str, Section]) -> bytes:
    """`sections` are by target. That of a package with no variants has the empty name."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(bytes=human_bytes, text=printable, show=format)
    templates.filters.update(
        duration=wording.duration,
        drift=wording.drift_text,
        ms=wording.milliseconds,
        change=wording.points,
    )
    page = templates.get_template("report.html").render(
        sections=sections, wording=wording, marks_of=chart.marks, measures=MEASURES
    )
    return page.encode(errors="backslashreplace")
