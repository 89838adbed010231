"""What a package saves and costs, measured on the user's own model. Start at `pipeline.report`."""

from slimcast_server.reporting.errors import ReportError
from slimcast_server.reporting.following import succession
from slimcast_server.reporting.links import NAMED_LINKS, Connection
from slimcast_server.reporting.pages.fleet import fleet_page
from slimcast_server.reporting.pipeline import report
from slimcast_server.reporting.results import Report, VariantReports
from slimcast_server.reporting.wording import caveat, drift_text, headlines, savings, verdict

__all__ = [
    "NAMED_LINKS",
    "Connection",
    "Report",
    "ReportError",
    "VariantReports",
    "caveat",
    "drift_text",
    "fleet_page",
    "headlines",
    "report",
    "savings",
    "succession",
    "verdict",
]
