"""A size is checked before the work that it would cost, and a lack of memory is said plainly."""

import struct
from pathlib import Path
from unittest import mock

import click
import pytest
import zstandard
from click.testing import CliRunner

from slimcast_client.system.terminal import Commands
from slimcast_codec import limits
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages import file_patch
from slimcast_codec.packages.package import Package
from slimcast_codec.weights import frames
from slimcast_server import packing, publishing
from tests.support.site import NAME, Site

HUGE = 1 << 40  # of a sparse file, which would take an hour to hash
NO_MEMORY = zstandard.ZstdError("zstd compress error: Allocation error : not enough memory")


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, tmp_path / "store")


def stretched(path, size=HUGE):
    with path.open("ab") as file:
        file.truncate(size)
    return path


def test_a_huge_file_is_refused_unread(site):
    bundle, folder = site.bundle({"n": b"1"}, a=1), site.folder / "out"
    folder.mkdir()
    huge, count = stretched(folder / "n"), 30_000
    header = struct.pack(f"<4sHI{count}I", b"SLIM", 1, count, *[limits.FRAME_BYTES] * count)
    (honest := site.folder / "honest.slim").write_bytes(header)
    stretched(honest, len(header) + count * limits.FRAME_BYTES + 32)
    for cause, attempt in (
        ("over its limit", lambda: packing.bundle({"a": site.package()}, bundle, files=[huge])),
        ("would be lost", lambda: packing.unpack_bundle(bundle, folder)),
        ("the limit is", lambda: site.publish(honest)),
    ):
        with pytest.raises(SlimcastError, match=cause):
            attempt()
    unhashed = mock.patch("hashlib.sha256", side_effect=AssertionError)
    with unhashed, pytest.raises(SlimcastError, match="where it declares"):
        Package(stretched(honest))


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        NO_MEMORY,
        RuntimeError("[ONNXRuntimeError] : 1 : FAIL : std::bad_alloc"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        ImportError("libx.so: failed to map segment from shared object"),
    ],
)
def test_any_command_says_that_memory_ran_out(error):
    group = Commands(commands=[click.Command("work", callback=mock.Mock(side_effect=error))])
    result = CliRunner().invoke(group, ["work"], catch_exceptions=False)
    assert result.exit_code == 1 and "Memory ran out" in result.output


def test_a_sound_file_is_not_blamed_for_a_lack_of_memory(site):
    frame = frames.compress([b"data"])
    with mock.patch("zstandard.ZstdDecompressor", side_effect=NO_MEMORY):
        with pytest.raises(MemoryError):
            frames.decompress(frame)
        with pytest.raises(MemoryError):
            file_patch.expand_file(site.package(), mock.Mock(size=4), mock.Mock())


def test_a_patch_that_memory_does_not_allow_is_left_out(site, caplog, no_child):
    site.publish(site.bundle({"n": b"1" * 999}, a=1))
    site.update()
    new = site.bundle({"n": b"2" * 999}, a=1)
    real = file_patch._raw
    with mock.patch.object(file_patch, "_raw", lambda b: _fail() if b else real(b)):
        release = site.publish(new)
    assert "Memory ran out, so devices on" in caplog.text
    assert site.update().release == release


def test_a_publish_that_runs_out_of_memory_leaves_the_channel(site):
    site.publish(site.bundle({"n": b"1"}, a=1))
    new, before = site.bundle({"n": b"2"}, a=1), publishing.releases(site.store, NAME)
    with mock.patch.object(file_patch, "_raw", _fail), pytest.raises(MemoryError):
        site.publish(new)
    assert publishing.releases(site.store, NAME) == before
    assert not list(Path(site.store).glob("models/*/leases/*"))


def _fail(*_):
    raise NO_MEMORY
