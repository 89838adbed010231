"""A report as one HTML page that needs no other file, no network and no script."""

import math
from collections.abc import Mapping, Sequence

import jinja2

from slimcast_client.terminal import human_bytes, printable
from slimcast_server.reporting import wording
from slimcast_server.reporting.pictures import Filters
from slimcast_server.reporting.results import Report


def render(report: Report, filters: Sequence[Filters], thumbnails: Mapping[str, str]) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(bytes=human_bytes, text=printable, log=math.log, show=format)
    templates.filters.update(
        duration=wording.duration, drift=wording.drift_text, ms=wording.milliseconds
    )
    page = templates.get_template("report.html").render(
        report=report,
        headlines=wording.headlines(report),
        caveat=wording.caveat(report),
        savings=wording.savings(report),
        filters=filters,
        thumbnails=thumbnails,
    )
    return page.encode(errors="backslashreplace")
