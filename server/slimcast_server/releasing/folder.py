"""One release's folder, which remembers each finished step and all that went into it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import msgspec

from slimcast_client.system import locked
from slimcast_codec.files import TEMPORARY_SUFFIX, atomic_write, file_sha256

log = logging.getLogger(__name__)

Inputs = Mapping[str, str]  # a hash for each thing, which is named as a user would know it


class Step(msgspec.Struct, frozen=True):
    inputs: dict[str, str]
    files: dict[str, str]  # the hashes of what it wrote
    result: msgspec.Raw


class Folder:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.package, self.live = path, path / f"{name}.slim", path / "_live.slim"
        self._file, self._steps = path / "steps.state", dict[str, Step]()
        with suppress(FileNotFoundError, msgspec.DecodeError):  # so every step is done again
            self._steps = msgspec.json.decode(self._file.read_bytes(), type=dict[str, Step])

    def finished(self, name: str, inputs: Inputs) -> Step | None:
        """Return the step if it was done with these very inputs, and its files are untouched."""
        if not (step := self._steps.get(name)):
            return None
        changed = [key for key, value in _whole(inputs).items() if step.inputs.get(key) != value]
        changed += [file for file, sha256 in step.files.items() if self._hash(file) != sha256]
        if changed:
            log.info("The earlier %s is out of date: %s changed.", name, " and ".join(changed))
        return None if changed else step

    def made(self, name: str, inputs: Inputs, sha256: str) -> bool:
        """Say whether a step once made a file of this hash from these inputs, among any others."""
        step = self._steps.get(name)
        return bool(
            step and inputs.items() <= step.inputs.items() and sha256 in step.files.values()
        )

    def finish(
        self, name: str, inputs: Inputs, files: Sequence[Path], result: object = None
    ) -> None:
        hashes = {path.name: file_sha256(path) for path in files}
        self._steps[name] = Step(_whole(inputs), hashes, msgspec.Raw(msgspec.json.encode(result)))
        with atomic_write(self._file) as out:
            out.write(msgspec.json.encode(self._steps))

    def _hash(self, file: str) -> str | None:
        return file_sha256(path) if (path := self.path / file).is_file() else None


@contextmanager
def open_folder(root: Path, name: str, label: str) -> Iterator[Folder]:
    """A label may hold any character, so it is escaped, and never stands alone as `..` could."""
    path = root / f"{name}-{quote(label, safe='')}"[:250]
    with locked(path / ".lock", "Waiting for another run of this release to end."):
        for left in path.glob(f".*{TEMPORARY_SUFFIX}"):
            left.unlink()
        yield Folder(path, name)


def _whole(inputs: Inputs) -> dict[str, str]:
    return {**inputs, "Slimcast's version": version("slimcast")}
