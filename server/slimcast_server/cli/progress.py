"""Showing a command's progress on stderr: one bar on a terminal, and a few lines in a log."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import click

from slimcast_server.progress import Progress, Status

# Within a stage, a log gets a line after so many seconds, and at least this share of the work.
LOG_SECONDS, LOG_SHARE = 30, 0.1
GUESS_SECONDS = 3  # an estimate from less work than this would mislead


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Progress(_LogLines())
        return
    from tqdm import tqdm
    from tqdm.contrib.logging import logging_redirect_tqdm

    def show(status: Status) -> None:
        bar.set_description_str(status.stage, refresh=status.stage != bar.desc)
        bar.set_postfix_str(_time_left(status), refresh=False)
        bar.update(max(status.share - bar.n, 0))

    layout = "{desc:<26}{bar}| {elapsed}{postfix}"
    with (
        tqdm(total=1, leave=False, miniters=0, bar_format=layout) as bar,
        logging_redirect_tqdm([logging.getLogger("slimcast_server")]),
    ):
        yield Progress(show)


class _LogLines:
    def __init__(self) -> None:
        self._named: set[str] = set()
        self._said, self._share = monotonic(), 0.0

    def __call__(self, status: Status) -> None:
        left = _time_left(status)
        if status.stage not in self._named:
            self._named.add(status.stage)
            click.echo(f"{status.stage}... {left}".rstrip(), err=True)
        elif monotonic() - self._said >= LOG_SECONDS and status.share - self._share >= LOG_SHARE:
            click.echo(f"{status.share:.0%} done, {left}", err=True)
        else:
            return
        self._said, self._share = monotonic(), status.share


def _time_left(status: Status) -> str:
    from tqdm import tqdm

    left = status.seconds_left
    if not left or left * status.share < GUESS_SECONDS * (1 - status.share):
        return ""
    return f"about {tqdm.format_interval(left)} left"
