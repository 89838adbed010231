"""A report as one HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slimcast_client.system import opening
from slimcast_codec.packages.description import MEASURES
from slimcast_server.reporting import wording
from slimcast_server.reporting.pages.chart import Point
from slimcast_server.reporting.pages.rendering import rendered
from slimcast_server.reporting.pictures import Filters
from slimcast_server.reporting.results import Report


@dataclass(frozen=True)
class Section:
    report: Report
    filters: Sequence[Filters]
    images: Mapping[str, Sequence[str]]

    @property
    def points(self) -> list[Point]:
        downloads = self.report.downloads
        return [
            Point(each.name, each.bytes, each.drift, each is downloads[-1]) for each in downloads
        ]


def is_page(path: Path) -> bool:
    return b"<title>What Slimcast saves on " in opening(path)


def render(sections: Mapping[str, Section]) -> bytes:
    """`sections` are by target. That of a package with no variants has the empty name."""
    return rendered("report.html", sections=sections, wording=wording, measures=MEASURES)
