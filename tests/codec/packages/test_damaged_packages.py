"""A damaged package is refused by name, before any large allocation."""

import hashlib
import io
import json
import struct
import tracemalloc

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from slimcast_codec import errors
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import rebuild
from slimcast_codec.weights import frames
from tests.support.golden import GOLDEN
from tests.support.packages import tiny_package

seeded = settings(derandomize=True, deadline=None, max_examples=250)


class Specimen:
    def __init__(self, folder, source=None):
        self.data = (source or tiny_package(folder / "good.slim", width=16)).read_bytes()
        self.path = folder / "damaged.slim"
        self.model = self.rebuild(self.data)
        (count,) = struct.unpack_from("<I", self.data, 6)
        stream = io.BytesIO(self.data[10 + 4 * count :])
        self.frames = [stream.read(n) for n in struct.unpack_from(f"<{count}I", self.data, 10)]

    def __repr__(self):
        return "Specimen()"

    def rebuild(self, data):
        self.path.write_bytes(data)
        out = io.BytesIO()
        tracemalloc.start()
        try:
            with Package(self.path) as package:
                rebuild(package, out)
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 20e6
        return out.getvalue()

    def with_frame(self, index, frame):
        """As someone who knows the format would alter it: the checksum holds."""
        parts = [*self.frames[:index], frame, *self.frames[index + 1 :]]
        body = self.data[:10] + struct.pack(f"<{len(parts)}I", *map(len, parts)) + b"".join(parts)
        return body + hashlib.sha256(body).digest()

    def manifest(self):
        return json.loads(frames.decompress(self.frames[0]))

    def with_value(self, keys, value):
        manifest = place = self.manifest()
        for key in keys[:-1]:
            place = place[key]
        place[keys[-1]] = value
        return self.with_frame(0, frames.compress([json.dumps(manifest).encode()]))

    def is_refused_or_unchanged(self, data):
        try:
            return self.rebuild(data) == self.model
        except errors.PackageError as error:
            return str(self.path) in str(error)


@pytest.fixture(scope="module")
def specimen(tmp_path_factory):
    return Specimen(tmp_path_factory.mktemp("specimen"))


def leaves(value, keys=()):
    if isinstance(value, (dict, list)):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, (*keys, key))
    else:
        yield keys


@seeded
@given(st.data())
def test_any_truncation(specimen, data):
    with pytest.raises(errors.TruncatedError):
        specimen.rebuild(specimen.data[: data.draw(st.integers(0, len(specimen.data) - 1))])


@seeded
@given(st.data())
def test_any_altered_byte(specimen, data):
    altered = bytearray(specimen.data)
    altered[data.draw(st.integers(0, len(altered) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(errors.PackageError):
        specimen.rebuild(altered)


@pytest.mark.parametrize("name", ["cnn", "every-mode", "trellis"])
@seeded
@given(st.data())
def test_any_altered_block_under_a_valid_checksum(tmp_path_factory, name, data):
    specimen = Specimen(tmp_path_factory.getbasetemp(), GOLDEN / f"{name}.slim")
    index = data.draw(st.integers(0, len(specimen.frames) - 1))
    content = bytearray(frames.decompress(specimen.frames[index]))
    start = data.draw(st.integers(0, len(content) - 1))
    content[start : start + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    assert specimen.is_refused_or_unchanged(specimen.with_frame(index, frames.compress([content])))


@seeded
@given(st.data())
def test_any_altered_manifest_value_under_a_valid_checksum(specimen, data):
    manifest = specimen.manifest()
    manifest["description"]["self_test"]["sketches"] = []
    keys = data.draw(st.sampled_from(list(leaves(manifest))))
    value = data.draw(
        st.sampled_from([-1, 0, 1, 3, 2**20, 2**31, 2**63, 10**30, "", "O", None, []])
    )
    assert specimen.is_refused_or_unchanged(specimen.with_value(keys, value))


@pytest.mark.parametrize(
    "keys",
    [
        ("graph_bytes",),
        ("tensors", 0, "size"),
        ("tensors", 0, "grid", "columns"),
        ("tensors", 0, "grid", "taps"),
        ("description", "self_test", "probes", 0, "shape", 0),
        ("description", "preprocessing", "height"),
        ("description", "inputs", 0, "shape", 0),
    ],
)
def test_an_absurd_size(specimen, keys):
    with pytest.raises(errors.LimitError):
        specimen.rebuild(specimen.with_value(keys, 2**40))


@pytest.mark.parametrize("index", [0, 1])
def test_a_decompression_bomb(specimen, index):
    bomb = zstandard.compress(bytes(40 << 20))
    with pytest.raises(errors.LimitError, match="declares 41943040 bytes"):
        specimen.rebuild(specimen.with_frame(index, bomb))


def test_a_deeply_nested_manifest(specimen):
    with pytest.raises(errors.MalformedError):
        specimen.rebuild(specimen.with_frame(0, frames.compress([b'{"x":' + b"[" * 100_000])))


def test_a_model_with_another_hash(specimen):
    with pytest.raises(errors.ChecksumError, match="rebuilt model"):
        specimen.rebuild(specimen.with_value(("model_sha256",), "0" * 64))


def test_bytes_after_the_end(specimen):
    with pytest.raises(errors.ChecksumError):
        specimen.rebuild(specimen.data + b"\n")


def test_a_newer_version(specimen):
    with pytest.raises(errors.UnsupportedVersionError, match=r"version 99.*upgrade"):
        specimen.rebuild(b"SLIM\x63" + specimen.data[5:])


def test_another_kind_of_file(specimen):
    with pytest.raises(errors.NotAPackageError):
        specimen.rebuild(specimen.model)
