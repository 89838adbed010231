"""What a release is made from and judged on, known by its contents and not by paths or dates."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from os.path import relpath
from pathlib import Path

import msgspec

from slimcast_client.system import local_path
from slimcast_codec.files import file_sha256
from slimcast_server.graphs import read_onnx
from slimcast_server.progress import Progress
from slimcast_server.releasing.plan import Plan, ReleaseError
from slimcast_server.samples import (
    MAX_SAMPLES,
    SampleFiles,
    find_samples,
    held_out_moments,
    with_tested,
)

log = logging.getLogger(__name__)


def digest(value: object) -> str:
    plain = msgspec.to_builtins(value, enc_hook=repr)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def options_digest(options: Mapping[str, object]) -> str:
    """An option that names a file, such as the class names, stands for the file's contents."""
    files = {k: local_path(v) for k, v in options.items() if isinstance(v, (str, Path))}
    return digest(
        {**options, **{k: file_sha256(path) for k, path in files.items() if path.is_file()}}
    )


def model_digest(model: str | Path) -> str:
    path = local_path(model)
    return digest([file_sha256(each) for each in (path, *sorted(read_onnx(path).data_files))])


class Samples:
    """The samples to pack on, and others to judge on. No file is among both."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._hash, self._progress = cache(file_sha256), progress
        source = plan.validation or plan.data
        assert source
        judged = find_samples(source, plan.labels)
        packed = find_samples(plan.data) if plan.data and plan.validation else judged
        self._holds_out = False
        if not plan.data:
            self._given: tuple[SampleFiles | None, SampleFiles] = None, judged
        elif rest := self._without(packed, judged, "data"):
            self._given = rest, judged
        elif rest := self._without(judged, packed, "validation"):
            self._given = packed, rest
        elif judged.are_images:
            self._given, self._holds_out = (judged, judged), True
        else:
            raise ReleaseError(
                "A package must be judged on samples that it was not packed with; give "
                "`validation` different tensors from those of `data`."
            )
        self.data_digest, self.validation_digest = map(self._digest, self._given)

    @property
    def data(self) -> SampleFiles | None:
        return self._divided[0]

    @property
    def validation(self) -> SampleFiles:
        return self._divided[1]

    @cached_property
    def _divided(self) -> tuple[SampleFiles | None, SampleFiles]:
        """Hold out what `train` and `prune` do, so that their models have not seen it either."""
        if not self._holds_out:
            return self._given
        files, held = with_tested(self._given[1], MAX_SAMPLES, self._progress)
        held = held or {*held_out_moments(files)}
        packed, judged = _keeping(files, {*files.names} - held), _keeping(files, held)
        log.info("With no other `validation`, %d samples are held out.", len(judged.names))
        return packed, judged

    def _without(self, files: SampleFiles, others: SampleFiles, key: str) -> SampleFiles | None:
        taken = {*self._contents(others).values()}
        names = self._contents(files)
        own = [name for name, content in names.items() if content not in taken]
        if own and len(own) < len(names):
            count = len(names) - len(own)
            log.info(
                "`data` and `validation` share %d files; they are left out of `%s`.", count, key
            )
        return _keeping(files, own) if own else None

    def _contents(self, files: SampleFiles) -> dict[str, str]:
        paths = {name: files.root / name for name in (*files.names, *files.videos)}
        return {name: self._hash(path) for name, path in paths.items() if path.is_file()}

    def _digest(self, files: SampleFiles | None) -> str:
        if files is None:
            return digest(None)
        found = {relpath(p, files.root): self._hash(p) for p in files.paths() if p.is_file()}
        return digest([found, self._holds_out])


def _keeping(files: SampleFiles, names: Iterable[str]) -> SampleFiles:
    kept = set(names).__contains__
    return replace(
        files, names=tuple(filter(kept, files.names)), videos=tuple(filter(kept, files.videos))
    )
