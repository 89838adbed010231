"""Reading `slimcast.toml`, whose keys are the commands' own options, with their own checks."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from slimcast_client.stores import scheme_of
from slimcast_client.system import FROM_ENVIRONMENT, local_path
from slimcast_codec.redaction import has_private_key, redacted
from slimcast_server.cli import packing, reporting
from slimcast_server.cli.model_options import PATH, pop_image_options
from slimcast_server.cli.publishing import releases, rollouts
from slimcast_server.releasing import Plan, ReleaseError

MAX_FILE_BYTES = 1_000_000
REQUIRED = ("name", "model", "store")
_OWN = [
    *(click.Option([f"--{key}"]) for key in ("name", "store")),
    *(click.Option([f"--{key}"], type=PATH) for key in ("model", "validation", "output")),
]
# A key belongs to the first of these that has it.
_SOURCES: dict[str, Sequence[click.Parameter]] = {
    "plan": _OWN,
    "pack": packing.pack.params,
    "report": reporting.report.params,
    "publish": releases.publish.params,
    "watch": rollouts.rollout.params,
}
_SHARED = ("data", "labels", "key", "channel", "trust")  # by several steps, so the plan holds them
_NOT_KEYS = {
    "label": "give it to the command, with --label",
    "base": "the live release is the base",
    "gate": "every gate is applied",
    "bench": "no device has run a release that is still to be packed",
    **dict.fromkeys(("force", "json"), "leave it out"),
}
_KEY_FILES = ("KEY", "PUB", "FILE")  # the metavars of options that take a key or a secret


@dataclass(frozen=True)
class _Key:
    step: str
    option: click.Option
    negates: bool = False  # as `fp32` does `fp16`


def read_plan(path: str | Path) -> Plan:
    """Read a `slimcast.toml`. The paths in it are relative to the file's own folder."""
    path = local_path(path)
    steps: dict[str, dict[str, Any]] = {step: {} for step in _SOURCES}
    keys: dict[str, _Key] = {}
    for name, key in _keys():
        keys.setdefault(name, key)
    try:
        for written, value in _read(path).items():
            key = _known(written, keys)
            name = str(key.option.name)
            options = steps["plan" if name in _SHARED else key.step]
            if name in options:
                raise ValueError(f"`{written}` sets the same option as another key; leave one out")
            options[name] = _converted(written, value, key, path.parent)
        if missing := [name for name in REQUIRED if not steps["plan"].get(name)]:
            raise ValueError(f"it has no `{missing[0]}`; add that")
        watching = steps["watch"].pop("watch", None)
        if watching is None and steps["watch"]:
            raise ValueError(f"`{next(iter(steps['watch']))}` needs `watch = true`")
    except ValueError as error:
        raise ReleaseError(redacted(f"{path} cannot be used: {str(error).rstrip('.')}.")) from None
    images = pop_image_options(steps["pack"])
    return Plan(
        **{"output": path.parent / Plan.output, **steps["plan"]},
        pack={**steps["pack"], "preprocess": images},
        report=reporting.report_keywords(steps["report"]),
        publish=steps["publish"],
        watch=rollouts.watch_keywords(steps["watch"]) if watching else None,
    )


def _keys() -> Iterator[tuple[str, _Key]]:
    for step, options in _SOURCES.items():
        for option in (each for each in options if isinstance(each, click.Option)):
            for flag in (*option.opts, *option.secondary_opts):
                name = flag.removeprefix("--").replace("-", "_")
                if flag.startswith("--") and name not in _NOT_KEYS:
                    yield name, _Key(step, option, flag in option.secondary_opts)


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES:,} bytes")
    try:
        _refuse_secrets(text := data.decode("utf-8-sig"))
        table = msgspec.toml.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not TOML in UTF-8 ({error})") from None
    _refuse_secrets(" ".join(map(str, table.values())))  # where TOML's escapes hid one
    return table


def _refuse_secrets(text: str) -> None:
    if has_private_key(text):
        raise ValueError(
            "it holds a private key or a secret; give the path of its file, or env:NAME for a "
            "variable that holds it, and replace the key if others could read this file"
        )


def _known(written: str, keys: dict[str, _Key]) -> _Key:
    name = written.replace("-", "_")
    if name in _NOT_KEYS:
        raise ValueError(f"`{written}` is not a key; {_NOT_KEYS[name]}")
    if name.lower().startswith("aws_"):
        raise ValueError(f"`{written[:80]}` is not a key; S3's settings come from the environment")
    if name not in keys:
        aliases = {str(key.option.name): each for each, key in keys.items()}  # `targets` for `for`
        aliases |= {each: each for each in keys}
        nearest = difflib.get_close_matches(name.lower()[:80], aliases, 1)
        advice = (
            f"write `{aliases[nearest[0]]}` if that is what you meant"
            if nearest
            else "leave it out"
        )
        raise ValueError(f"`{written[:80]}` is not a key; {advice}")
    return keys[name]


def _converted(written: str, value: Any, key: _Key, folder: Path) -> Any:
    """Give the option what a shell would. A list is a repeated option, or one joined by commas."""
    option, items = key.option, value if isinstance(value, list) else [value]
    if option.is_flag:
        if not isinstance(value, bool):
            raise ValueError(f"`{written}` must be true or false")
        return value != key.negates
    if not items and not option.multiple:
        raise ValueError(f"`{written}` is an empty list; fill it, or leave it out")
    if any(isinstance(each, (bool, dict)) or each == "" for each in items):
        raise ValueError(f"`{written}` must be a number, some text or a list of those")
    words = [_word(each) for each in (items if option.multiple else [value])]
    words = [_anchored(word, option, folder) for word in words]
    try:
        values = tuple(option.type(word, option) for word in words)
    except click.BadParameter as error:
        raise ValueError(f"`{written}` is wrong: {error.message}") from None
    return values if option.multiple else values[0]


def _word(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _anchored(word: str, option: click.Option, folder: Path) -> str:
    if option.name == "store":
        if redacted(word) != word:
            raise ValueError("`store` holds credentials, which come from the environment")
        is_path = scheme_of(word) == "folder"
    elif option.metavar in _KEY_FILES:
        is_path = not word.startswith(FROM_ENVIRONMENT)
    else:
        is_head = option.name == "head" and word.lower().endswith(".toml")
        is_path = is_head or isinstance(option.type, click.Path)
    return str(folder / local_path(word)) if is_path else word
