"""Figures from programs that are not Python, which leave small JSON files in the usage folder."""

from __future__ import annotations

import codecs
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Collection, Dict, List, Mapping, Optional, Union

import msgspec

from slimcast_client.usage.figures import (
    BUCKETS,
    ClassCount,
    Latency,
    Period,
    Tally,
    bucket_of,
    by_class,
)
from slimcast_client.usage.history import KEPT_SECONDS
from slimcast_client.usage.ledgers import UsageFolder, read_small_file, uptime
from slimcast_codec.releases.documents import DocumentError

REFUSED = "last-refused.txt"
SHORTEST_ID = 8
WRITING_SECONDS = 2  # for which a file that is not yet JSON may still be being written

log = logging.getLogger(__name__)


class _Answers(msgspec.Struct, forbid_unknown_fields=True):
    answers: int
    score_sum: float


class HandedIn(msgspec.Struct, forbid_unknown_fields=True):
    """The calls since the program's last file. See docs/reference/field-figures.md."""

    release: str
    calls: int
    part: str = ""
    seconds: float = 0
    errors: int = 0
    latency_ms: Union[List[float], Dict[str, int]] = []
    decoded: Optional[int] = None
    empty: int = 0
    classes: Optional[Dict[int, _Answers]] = None

    def tally(self) -> Tally:
        classes = [ClassCount(i, c.answers, c.score_sum) for i, c in (self.classes or {}).items()]
        decoded = 0 if self.classes is None else self.calls - self.errors
        tally = Tally(
            self.calls,
            self.errors,
            decoded if self.decoded is None else self.decoded,
            self.empty,
            sum(each.answers for each in classes),
            sum(each.score_sum for each in classes),
            self._latency(),
            tuple(classes),
        )
        tally.check()
        return msgspec.structs.replace(tally, classes=by_class(classes))

    def _latency(self) -> Latency:
        given, counts = self.latency_ms, [0] * BUCKETS
        for text, calls in given.items() if isinstance(given, dict) else ((t, 1) for t in given):
            if not (float(text) >= 0 and calls >= 0):
                raise ValueError("`latency_ms` has a value that is below 0 or is not a number")
            counts[bucket_of(float(text))] += calls
        return Latency.trimmed(counts)


def collect(folder: UsageFolder, kept: Mapping[str, Collection[str]]) -> None:
    """Move each file's figures to a ledger. `kept` is the parts by place, the active one first."""
    for name in folder.names():
        if name.lower().endswith(".json") and not name.startswith("."):
            with suppress(OSError):
                _collect(folder, folder.path / name, kept)


def _collect(folder: UsageFolder, path: Path, kept: Mapping[str, Collection[str]]) -> None:
    age = time.time() - path.lstat().st_mtime
    try:
        text = read_small_file(path)
        given = msgspec.json.decode(text.lstrip(codecs.BOM_UTF8), type=HandedIn)
        place, tally = _place_of(given, kept), given.tally()
        path.unlink()  # first, so that nothing is ever counted twice
        folder.add(
            place, given.part, Period(_bounded(age), _bounded(given.seconds), tally), uptime()
        )
    except (msgspec.DecodeError, DocumentError, ValueError, RecursionError, OSError) as error:
        if type(error) is msgspec.DecodeError and abs(age) < WRITING_SECONDS:
            return
        log.warning("The figures in %r were not counted: %.300r", str(path), str(error))
        path.replace(folder.path / REFUSED)


def _place_of(given: HandedIn, kept: Mapping[str, Collection[str]]) -> str:
    places = [place for place in kept if place.startswith(given.release.lower())]
    if len(given.release) < SHORTEST_ID or not places:
        raise ValueError("`release` is not the id of a release that this device has")
    if given.part not in kept[places[0]]:
        raise ValueError(f"`part` must be one of {sorted(kept[places[0]])}")
    return places[0]


def _bounded(seconds: float) -> int:
    return round(min(max(seconds, 0), KEPT_SECONDS))
