"""What a package saves and costs, and which to make. Start at `pipeline.py` or `exploring.py`."""

from typing import TYPE_CHECKING

from slimcast_client.system import on_first_use

if TYPE_CHECKING:
    from slimcast_server.reporting.choices import Choice, Choices
    from slimcast_server.reporting.errors import ReportError
    from slimcast_server.reporting.exploring import explore
    from slimcast_server.reporting.following import succession
    from slimcast_server.reporting.links import NAMED_LINKS, Connection
    from slimcast_server.reporting.pages.fleet import fleet_page
    from slimcast_server.reporting.pipeline import report
    from slimcast_server.reporting.results import Report, VariantReports
    from slimcast_server.reporting.wording import caveat, drift_text, headlines, savings, verdict

__all__ = [
    "NAMED_LINKS",
    "Choice",
    "Choices",
    "Connection",
    "Report",
    "ReportError",
    "VariantReports",
    "caveat",
    "drift_text",
    "explore",
    "fleet_page",
    "headlines",
    "report",
    "savings",
    "succession",
    "verdict",
]

# The fleet's page does without ONNX and SciPy, which take over a second to import.
__getattr__ = on_first_use(
    __name__,
    __all__,
    ".errors",
    ".links",
    ".wording",
    ".pages.fleet",
    ".results",
    ".following",
    ".pipeline",
    ".choices",
    ".exploring",
)
