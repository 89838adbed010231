import io

import pytest

from slimcast_codec.errors import ChecksumError, WrongBaseError
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import apply_patch, make_patch
from slimcast_codec.packages.rebuild import rebuild
from slimcast_codec.weights import frames
from tests.support.packages import tiny_package


def patch_between(base, new):
    path = new.with_suffix(".patch")
    with Package(base) as old, Package(new) as target, path.open("wb") as out:
        make_patch(old, target, out)
    return path


def applied(base, patch):
    path = patch.with_suffix(".patched")
    with Package(base) as old, path.open("wb") as out:
        apply_patch(old, patch, out)
    return path


def contents(path):
    out = io.BytesIO()
    with Package(path) as package:
        rebuild(package, out)
    return out.getvalue(), package.description


@pytest.mark.parametrize("refined", [False, True])
def test_a_small_change_has_a_small_patch(tmp_path, refined):
    base = tiny_package(tmp_path / "a.slim", width=200)
    new = tiny_package(tmp_path / "b.slim", width=200, tweak=1, refined=refined)
    patch = patch_between(base, new)
    assert patch.stat().st_size < new.stat().st_size / 40
    assert contents(applied(base, patch)) == contents(new)


@pytest.mark.parametrize("change", [{"seed": 1}, {"width": 12}, {"classes": 3}, {}])
def test_any_two_packages_have_a_patch(tmp_path, change):
    base, new = tiny_package(tmp_path / "a.slim"), tiny_package(tmp_path / "b.slim", **change)
    assert contents(applied(base, patch_between(base, new))) == contents(new)


def test_a_device_with_another_zstd_follows_patch_after_patch(tmp_path, monkeypatch):
    releases = [tiny_package(tmp_path / f"{i}.slim", width=40, tweak=i) for i in range(4)]
    patches = [patch_between(*pair) for pair in zip(releases, releases[1:])]
    compress = frames.compress
    monkeypatch.setattr(frames, "compress", lambda streams, level=None: compress(streams, 7))
    held = releases[0]
    for patch, release in zip(patches, releases[1:]):
        held = applied(held, patch)
        assert held.read_bytes() != release.read_bytes()
        assert contents(held) == contents(release)


def test_the_wrong_base_and_a_damaged_patch_are_refused(tmp_path):
    base, new, other = (tiny_package(tmp_path / f"{i}.slim", tweak=i) for i in range(3))
    patch = patch_between(base, new)
    with pytest.raises(WrongBaseError):
        applied(other, patch)
    patch.write_bytes(patch.read_bytes()[:-32] + bytes(32))
    with pytest.raises(ChecksumError):
        applied(base, patch)
