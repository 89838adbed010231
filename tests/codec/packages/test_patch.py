import io

import numpy as np
import pytest
from msgspec import structs

from slimcast_codec.errors import ChecksumError, MalformedError, WrongBaseError
from slimcast_codec.packages import container
from slimcast_codec.packages.container import Container
from slimcast_codec.packages.matching import Fingerprint, forerunners
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import PatchManifest, PatchStep, apply_patch, make_patch
from slimcast_codec.packages.rebuild import rebuild
from slimcast_codec.weights import frames
from tests.support import reference
from tests.support.packages import tiny_package


def patch_between(base, new, **options):
    path = new.with_suffix(".patch")
    with Package(base) as old, Package(new) as target, path.open("wb") as out:
        make_patch(old, target, out, **options)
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


@pytest.mark.parametrize("scale", [1, 2])
def test_a_small_change_has_a_small_patch(tmp_path, scale):
    base = tiny_package(tmp_path / "a.slim", width=200)
    new = tiny_package(tmp_path / "b.slim", width=200, tweak=1, scale=scale)
    patch = patch_between(base, new)
    assert patch.stat().st_size < new.stat().st_size / 40
    assert contents(applied(base, patch)) == contents(new)


def version(path, kind):
    with Container(path, kind) as opened:
        return opened.version


@pytest.fixture
def coarsened(tmp_path):
    base = tiny_package(tmp_path / "a.slim", width=100)
    return base, tiny_package(tmp_path / "b.slim", width=100, tweak=1, scale=0.5)


def test_a_doubled_step_is_predicted(coarsened):
    base, new = coarsened
    patch = patch_between(base, new)
    assert patch.stat().st_size < new.stat().st_size / 3
    assert contents(applied(base, patch)) == contents(new)
    assert reference.patched(base.read_bytes(), patch.read_bytes()) == contents(new)[0]


@pytest.mark.parametrize("predicting, needed", [(True, 3), (False, 1)])
def test_only_prediction_needs_format_3_and_the_package_keeps_its_own(
    coarsened, predicting, needed
):
    patch = patch_between(*coarsened, predicting=predicting)
    assert version(patch, "patch") == needed
    assert version(applied(coarsened[0], patch), "package") == 1


@pytest.mark.parametrize("fault", ["cut short", "no grid", "a later package"])
def test_a_malformed_prediction_is_refused(coarsened, fault):
    patch = patch_between(*coarsened)
    with Container(patch, "patch") as source:
        header = source.read_manifest(PatchManifest)
        encoded = [source.encoded_block(index) for index in range(len(header.steps))]
    if fault == "cut short":
        index = [step.kind for step in header.steps].index("predict")
        encoded[index] = frames.compress([frames.decompress(encoded[index])[:-9]])
    elif fault == "no grid":
        header = structs.replace(header, steps=(PatchStep("predict"), *header.steps[1:]))
    else:
        header = structs.replace(header, package_version=4)
    with patch.open("wb") as out:
        container.write(out, "patch", 3, header, encoded)
    with pytest.raises(MalformedError):
        applied(coarsened[0], patch)


def test_tensors_are_matched_by_their_values_and_by_name_only_when_those_tell_nothing():
    rng = np.random.default_rng(0)
    a, b, c, d = rng.normal(size=(4, 3000))
    old = [Fingerprint.of(name, (3000,), values) for name, values in zip("abc", (a, b, c))]
    new = [
        Fingerprint.of("a", (3000,), b + 0.5 * d),
        Fingerprint.of("renamed", (3000,), a + 0.5 * d),
        Fingerprint.of("c", (3000,), np.full(3000, np.nan)),
        Fingerprint.of("b", (30, 100), b),
    ]
    assert forerunners(new, old) == [1, 0, 2, None]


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
