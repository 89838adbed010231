"""The choices of `explore` as one HTML page."""

from pathlib import Path

from slimcast_client.system import opening
from slimcast_server.reporting.choices import Choices
from slimcast_server.reporting.pages.chart import Point
from slimcast_server.reporting.pages.rendering import rendered


def is_page(path: Path) -> bool:
    return b"<title>Ways to pack " in opening(path)


def render(found: Choices) -> bytes:
    plotted = [Point(each.name, each.bytes, each.loss, each.unbeaten) for each in found.made]
    loss = "agreement lost" if found.made[0].fidelity.agreement else "drift"
    return rendered("choices.html", found=found, plotted=plotted, loss=loss)
