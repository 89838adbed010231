"""Filling in a page's template. Text that is not ours goes through the `text` filter."""

import jinja2

from slimcast_client.system import human_bytes, human_milliseconds, human_seconds, printable
from slimcast_server.reporting import wording
from slimcast_server.reporting.pages import chart


def rendered(template: str, **values: object) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(bytes=human_bytes, duration=human_seconds, ms=human_milliseconds)
    templates.filters.update(
        text=printable, show=format, drift=wording.drift_text, change=wording.points
    )
    page = templates.get_template(template).render(chart=chart, **values)
    return page.encode(errors="backslashreplace")
