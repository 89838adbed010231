"""Which samples a run is tested on. `pack` checks the run's model on the same ones.

No seed decides, so whatever starts from a run is never judged on what that run trained on.
"""

from __future__ import annotations

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from slimcast_server.progress import Progress
from slimcast_server.samples.choosing import choose_samples
from slimcast_server.samples.files import SampleFiles, shuffled
from slimcast_server.samples.folders import SPLIT_NAMES, plain
from slimcast_server.samples.footage import is_frame

HELD_OUT_SHARE = 0.1
FEWEST_HELD_OUT, MOST_HELD_OUT = 8, 1024
FEWEST_SCENES = 4  # with fewer, holding one out would leave too little to train on
MOST_HELD_OUT_SHARE = 1 / 3  # of the samples, where the scenes that are drawn are long
MOST_SURVEYED = 10_000  # images, at a few milliseconds each
KEYED_BYTES = 1 << 16  # of each file stand for its contents


def role_of(name: str) -> str | None:
    """Say which split's folder a sample is in. The outermost counts: test/train/ holds trains."""
    return next(filter(None, (SPLIT_NAMES.get(plain(part)) for part in name.split("/")[:-1])), None)


def in_test_folder(names: Sequence[str]) -> list[str]:
    """Beside a train/ folder, test/ is the test set, or else val/, whose score people compare."""
    roles = defaultdict(list)
    for name in names:
        roles[role_of(name)].append(name)
    return roles["train"] and (roles["test"] or roles["validation"])


def held_out_scenes(files: SampleFiles) -> list[str]:
    """Return the samples of a tenth of the scenes, which are ranked by their contents.

    One that is large, or is all that its folder has, goes last: it may be a whole class. Return
    none if the scenes are too few, or if they would take most of the samples.
    """
    members = defaultdict(list)
    for name in files.names:
        members[files.scenes[name]].append(name)
    folders = Counter(name.rpartition("/")[0] for name in files.names)
    most = MOST_HELD_OUT_SHARE * len(files.names)

    def rank(names: list[str]) -> tuple[bool, bytes]:
        within = Counter(name.rpartition("/")[0] for name in names)
        sole = any(folders[folder] == count > 1 for folder, count in within.items())
        return sole or len(names) > most / 2, min(content_key(files.root, name) for name in names)

    held, wanted = list[str](), _share(len(members))
    for names in sorted(members.values(), key=rank):
        if len(held) < FEWEST_HELD_OUT or (wanted > 0 and len(held) + len(names) <= most):
            held, wanted = held + names, wanted - 1
    return held if len(members) >= FEWEST_SCENES and 2 * len(held) <= len(files.names) else []


def held_out_files(files: SampleFiles) -> list[str]:
    """Return a tenth by contents alone, so that a copy is never on both sides."""
    keys = {name: content_key(files.root, name) for name in files.names}
    ranked = sorted(set(keys.values()))
    last = ranked[: _share(len(ranked))][-1]
    return [name for name, key in keys.items() if key <= last]


def held_out_moments(files: SampleFiles) -> list[str]:
    """Return the last tenth of each scene in each folder, which is the furthest from the rest.

    A sample's contents break the ties, so that lone images get their share.
    """
    clips, lateness = defaultdict(list), {}
    for name in files.names:
        clips[files.scenes[name], name.rpartition("/")[0]].append(name)
    for names in clips.values():
        for place, name in enumerate(names, 1):
            chance = int.from_bytes(content_key(files.root, name)[:6], "big") / 2**48
            lateness[name] = (place - chance) / len(names)
    return sorted(lateness, key=lateness.__getitem__, reverse=True)[: _share(len(lateness))]


def with_tested(files: SampleFiles, most: int, progress: Progress) -> tuple[SampleFiles, set[str]]:
    """Choose `most` samples, up to a quarter of them from those that a run is tested on.

    Also return all of those, which are none where no whole scenes could be held out, or where
    finding them would take longer than packing does.
    """
    divided = in_test_folder(files.names)
    if not divided and len(files.names) > MOST_SURVEYED:
        return files, set()
    if files.videos or not divided:
        files = choose_samples(files, progress=progress)
    tested = in_test_folder(files.names) or held_out_scenes(files)
    held, taken = set(tested), shuffled(tested)[: most // 4]
    kept = {*taken, *shuffled([n for n in files.names if n not in held])[: most - len(taken)]}
    return replace(files, names=tuple(filter(kept.__contains__, files.names))), held


def content_key(root: Path, name: str) -> bytes:
    """Hash a file's middle, as uncompressed frames may all begin alike, or a frame's own name."""
    if is_frame(name):
        return hashlib.sha256(os.fsencode(name.rpartition("/")[2])).digest()
    try:
        with (root / name).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - KEYED_BYTES, 0) // 2)
            return hashlib.sha256(file.read(KEYED_BYTES)).digest()
    except OSError:  # it is counted among the unreadable when its turn comes
        return b"\xff"


def _share(count: int) -> int:
    return min(max(round(HELD_OUT_SHARE * count), FEWEST_HELD_OUT), MOST_HELD_OUT)
