"""Patches of plain files."""

import hashlib
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from slimcast_codec.errors import PackageError
from slimcast_codec.packages import file_patch
from slimcast_codec.packages.file_patch import compress_file, expand_file, make_delta
from slimcast_codec.releases.records import Blob
from tests.support import reference
from tests.support.golden import GOLDEN

OLD, NEW, PATCH, BACK = map(Path, ("old", "new", "patch", "back"))
SEGMENT = 1 << 15


class Random(random.Random):
    def randbytes(self, count):  # which Python 3.8 lacks
        return np.random.default_rng(self.getrandbits(32)).bytes(count)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(file_patch, "_SEGMENT_BYTES", SEGMENT)
    monkeypatch.setattr(file_patch, "_DICTIONARY_BYTES", 2 * SEGMENT)


def applied(patch, new):
    with BACK.open("wb") as out:
        expand_file(patch, Blob(hashlib.sha256(new).hexdigest(), len(new)), out, OLD)
    return BACK.read_bytes()


def patch_size(old, new, coding=make_delta):
    OLD.write_bytes(old)
    NEW.write_bytes(new)
    with PATCH.open("wb") as out:
        coding(NEW, out, OLD)
    assert applied(PATCH, new) == new
    return PATCH.stat().st_size


def golden_files():
    """Two segments, of which the second copies from the first."""
    old, added = (hashlib.shake_256(seed).digest(3000) for seed in (b"old", b"added"))
    edited = bytes(byte ^ (place % 8 == 0) for place, byte in enumerate(old[:400]))
    return old, old[2000:] + added[:500] + edited + old[400:2000] + bytes(1 << 22) + added[:500]


@pytest.mark.parametrize("coding", [compress_file, make_delta])
@pytest.mark.parametrize("size", [0, 1, 3000, 300_000])
def test_a_small_edit_is_a_small_patch(coding, size):
    data = Random(size).randbytes(size)
    assert patch_size(data, data[: size // 2] + b"edit" + data[size // 2 :], coding) < 120


def test_blocks_that_moved_far_or_came_twice_are_not_sent_again(small_segments):
    rng = Random(0)
    blocks, added = [rng.randbytes(1000) for _ in range(300)], rng.randbytes(5000)
    new = added + b"".join(rng.sample(blocks, 300)) + added
    assert patch_size(b"".join(blocks), new) < len(added) + 10 * len(blocks)


def test_scattered_edits_cost_a_few_bytes_each(small_segments):
    rows = [b"%d,%d\n" % (row, row**3 % 9973) for row in range(20_000)]
    edited = [b"edited\n" if number % 100 == 0 else row for number, row in enumerate(rows)]
    assert patch_size(b"".join(rows), b"".join(edited)) < 10 * 200


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_pieces_comes_back(small_segments, seed):
    rng = Random(seed)
    pieces = [rng.randbytes(rng.choice([1, 40, 9000])) * rng.choice([1, 3]) for _ in range(8)]
    pieces += [bytes(SEGMENT + 1), b"ab" * 999]
    old, new = (b"".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(2))
    patch_size(old, new)
    assert reference.delta(old, PATCH.read_bytes()) == new


def test_memory_is_less_than_a_file(small_segments):
    old = Random(0).randbytes(4_000_000)
    patch_size(old, old[1:])
    wanted = Blob(hashlib.sha256(old[1:]).hexdigest(), len(old) - 1)
    tracemalloc.start()
    with BACK.open("wb") as out:
        expand_file(PATCH, wanted, out, OLD)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(old) / 10


def test_a_damaged_delta_gives_the_right_file_or_a_plain_error():
    rng = Random(0)
    old = rng.randbytes(3000)
    patch_size(old, new := old[1500:] + b"some words between the halves" + old[:1500])
    sound = PATCH.read_bytes()
    for place in range(len(sound)):
        flipped = sound[:place] + bytes([sound[place] ^ 1 << place % 8]) + sound[place + 1 :]
        for damaged in (sound[:place], flipped):
            PATCH.write_bytes(damaged)
            try:
                assert applied(PATCH, new) == new
            except PackageError as error:
                assert "does not unpack" in str(error)


def test_the_golden_delta_opens():
    old, new = golden_files()
    OLD.write_bytes(old)
    golden = GOLDEN / "file.delta"
    assert applied(golden, new) == reference.delta(old, golden.read_bytes()) == new
