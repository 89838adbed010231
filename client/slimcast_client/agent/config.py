"""The agent's TOML file."""

from __future__ import annotations

import datetime
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Dict, Optional, Tuple

import msgspec
from msgspec.structs import replace

from slimcast_client.errors import SettingError
from slimcast_client.install.targets import stated_targets
from slimcast_client.runtimes import RUNTIME_NAMES
from slimcast_client.stores import Link, scheme_of
from slimcast_client.system.paths import local_path
from slimcast_codec.redaction import redacted, refuse_private_key
from slimcast_codec.releases.targets import TargetNameError

MAX_CONFIG_BYTES = 1_000_000
MAX_INTERVAL = 7 * 86_400

_TIME = r"\s*([01]?\d|2[0-3]):([0-5]\d)\s*"


@dataclass(frozen=True)
class Window:
    """A daily span of local time, which may pass midnight."""

    opens: datetime.time
    closes: datetime.time

    @classmethod
    def parse(cls, text: str) -> Window:
        if match := re.fullmatch(f"{_TIME}-{_TIME}", text):
            numbers = list(map(int, match.groups()))
            window = cls(
                datetime.time(numbers[0], numbers[1]), datetime.time(numbers[2], numbers[3])
            )
            if window.opens != window.closes:
                return window
        raise ValueError('`window` must be two different times, as in "22:00-04:30"')

    def contains(self, moment: datetime.time) -> bool:
        if self.opens < self.closes:
            return self.opens <= moment < self.closes
        return moment >= self.opens or moment < self.closes


class ModelConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    channel: Optional[str] = None  # the one that the device follows
    runtime: str = "auto"
    target: Optional[str] = None  # in place of the device's
    frames: Optional[str] = None  # the same
    health: Tuple[str, ...] = ()
    health_timeout: float = 300
    on_switch: Tuple[str, ...] = ()
    on_switch_timeout: float = 300

    def __post_init__(self) -> None:
        if self.runtime not in RUNTIME_NAMES:
            raise ValueError(f"`runtime` must be one of {', '.join(RUNTIME_NAMES)}")


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    store: str
    dir: str
    models: Tuple[ModelConfig, ...]
    trust: Tuple[str, ...] = ()
    root: Tuple[str, ...] = ()
    secrets: Tuple[str, ...] = ()
    headers: Dict[str, str] = {}
    ca: Optional[str] = None
    client_cert: Optional[str] = None
    client_key: Optional[str] = None
    device_id: Optional[str] = None
    target: Optional[str] = None
    frames: Optional[str] = None
    interval: float = 300
    window: Optional[str] = None
    max_rate: Optional[float] = None
    stall: float = Link.stall
    patience: float = Link.patience
    report: bool = False
    report_store: Optional[str] = None  # where `store` is one that cannot be written to
    report_interval: float = 3600

    def __post_init__(self) -> None:
        names = [model.name for model in self.models]
        if not names or len(set(names)) != len(names):
            raise ValueError("`models` must name at least one model, and none twice")
        if not all(1 <= value <= MAX_INTERVAL for value in (self.interval, self.report_interval)):
            raise ValueError("`interval` and `report_interval` must be from 1 second to 7 days")
        try:
            for target in (self.target, *(model.target for model in self.models)):
                stated_targets(target)
        except TargetNameError as error:
            raise ValueError(str(error).rstrip(".")) from None
        if self.window is not None:
            Window.parse(self.window)
        if self.report and scheme_of(self.report_store or self.store).startswith("http"):
            raise ValueError("reports cannot go to an HTTP store, so `report_store` is needed")
        if self.headers and not scheme_of(self.store).startswith("http"):
            raise ValueError("`headers` are only for an HTTP store")

    def __repr__(self) -> str:
        """Leave out the headers, and any token in a store's address."""
        return redacted(f"Config(store={self.store!r}, dir={self.dir!r}, ...)")


def load_config(path: str | Path) -> Config:
    """Relative paths in the file start from its own folder, and `~` is the user's home."""
    path = local_path(path)
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    try:
        if len(data) > MAX_CONFIG_BYTES:
            raise msgspec.DecodeError(f"it is over {MAX_CONFIG_BYTES:,} bytes")
        text = data.decode("utf-8-sig")
        refuse_private_key(text)
        config = msgspec.toml.decode(text, type=Config)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SettingError(redacted(f"{path} cannot be used: {error}; correct it.")) from None

    folder = path.absolute().parent

    def anchored(place: str) -> str:
        return str(folder / local_path(place))

    def anchored_store(address: str) -> str:
        return anchored(address) if scheme_of(address) == "folder" else address

    def anchored_command(words: Tuple[str, ...]) -> Tuple[str, ...]:
        if words and "/" in words[0]:  # a bare name is looked up on PATH
            return (anchored(words[0]), *words[1:])
        return words

    def anchored_model(model: ModelConfig) -> ModelConfig:
        health, on_switch = map(anchored_command, (model.health, model.on_switch))
        frames = model.frames and anchored(model.frames)
        return replace(model, health=health, on_switch=on_switch, frames=frames)

    return replace(
        config,
        models=tuple(map(anchored_model, config.models)),
        store=anchored_store(config.store),
        dir=anchored(config.dir),
        trust=tuple(map(anchored, config.trust)),
        root=tuple(map(anchored, config.root)),
        secrets=tuple(map(anchored, config.secrets)),
        frames=config.frames and anchored(config.frames),
        ca=config.ca and anchored(config.ca),
        client_cert=config.client_cert and anchored(config.client_cert),
        client_key=config.client_key and anchored(config.client_key),
        report_store=config.report_store and anchored_store(config.report_store),
    )
