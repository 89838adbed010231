"""What a `slimcast.toml` says."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slimcast_client.system import KeyFiles
from slimcast_codec.errors import SlimcastError
from slimcast_codec.releases.records import DEFAULT_CHANNEL


class ReleaseError(SlimcastError):
    """A release cannot go ahead, and nothing has been published."""


@dataclass(frozen=True)
class Plan:
    """The settings of a release, as in a `slimcast.toml`.

    `pack`, `report`, `publish` and `watch` hold extra keyword arguments for the functions of those
    names.
    """

    name: str
    model: str | Path
    store: str | Path
    key: str | Path | None = None  # a dry run needs only `trust`
    data: str | Path | None = None
    validation: str | Path | None = None  # without it, some of the data is held out
    labels: str | Path | None = None  # of the validation samples
    channel: str = DEFAULT_CHANNEL
    trust: KeyFiles = ()
    output: str | Path = "releases"  # which gets a folder for each release
    pack: Mapping[str, Any] = field(default_factory=dict)
    report: Mapping[str, Any] = field(default_factory=dict)
    publish: Mapping[str, Any] = field(default_factory=dict)
    watch: Mapping[str, Any] | None = None  # None leaves a rollout where it begins

    def __post_init__(self) -> None:
        if self.watch is not None and self.publish.get("rollout") == 100:
            raise ReleaseError("There is no rollout to watch; set `rollout` to its first step.")
        if not (self.data or self.validation):
            raise ReleaseError("A release must be judged on samples; give `data` and `validation`.")
        if not (self.key or self.trust):
            raise ReleaseError("A release must be signed; give the `key`.")
