"""Making bundles, and looking inside them."""

import json
import random
from pathlib import Path

import pytest
from click.testing import CliRunner

from slimcast_codec import limits
from slimcast_codec.errors import PackageError, SlimcastError
from slimcast_codec.files import file_sha256
from slimcast_codec.packages import bundle as bundles
from slimcast_codec.releases.records import Blob, Member
from slimcast_server import packing
from slimcast_server.cli import main
from tests.support.golden import GOLDEN, KEY, SECRET

A, B = GOLDEN / "cnn.slim", GOLDEN / "cnn-next.slim"
WORDS = b"\xef\xbb\xbfone\r\ntwo"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("words.txt").write_bytes(WORDS)


def run(*words, code=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_bundle_inspect_and_unpack():
    Path("a=é 1.cfg").touch()
    run("bundle", f"b={B}", "words.txt", f"a={A}", "a=é 1.cfg", "-o", "x.slim")
    packing.bundle({"a": A, "b": B}, "y.slim", files=["a=é 1.cfg", "words.txt"])
    assert Path("x.slim").read_bytes() == Path("y.slim").read_bytes()
    assert "== b ==" in run("inspect", "x.slim")
    found = json.loads(run("inspect", "x.slim", "--json"))
    assert [file["name"] for file in found["files"]] == ["a=é 1.cfg", "words.txt"]

    for _ in range(2):
        run("unpack", "x.slim", "-o", "out")
    assert len(list(Path("out").iterdir())) == 4
    assert Path("out/words.txt").read_bytes() == WORDS
    assert file_sha256(Path("out/b.onnx")) == found["parts"]["b"]["model_sha256"]
    Path("out/words.txt").write_text("mine")
    assert "--force" in run("unpack", "x.slim", "-o", "out", code=1)
    assert Path("out/words.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["../up=" + str(B)], "part name"),
        (["A=" + str(B)], "twice"),
        (["A.ONNX"], "twice"),
        (["words.txt", "sub/WORDS.txt"], "twice"),
        ([".hidden"], "hidden"),
        (["new\nline"], "control character"),
        (["sub"], "not a plain file"),
        (["b=words.txt"], "not a Slimcast package"),
        ([f"b={GOLDEN / 'bundle.slim'}"], "it is a bundle"),
        ([B], "as PART="),
        (["k.key"], "private key"),
        (["s.secret"], "private key"),
        (["wide.txt"], "private key"),
        (["absent"], "No such file"),
    ],
)
def test_what_cannot_be_bundled_is_named(words, cause):
    Path("sub").mkdir()
    for name in ("A.ONNX", "sub/WORDS.txt", ".hidden", "new\nline"):
        Path(name).touch()
    Path("k.key").write_bytes(KEY.private_pem())
    Path("s.secret").write_bytes(SECRET.text())
    Path("wide.txt").write_text(SECRET.text().decode(), "utf-16")
    (line,) = run("bundle", f"a={A}", *words, "-o", "x.slim", code=1).splitlines()
    assert cause in line and not Path("x.slim").exists()


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "..", "a\\b", "", "a\0", "x" * 201])
def test_a_files_name_cannot_leave_its_folder(name):
    with bundles.Bundle(GOLDEN / "bundle.slim") as golden:
        part = next(m for m in golden.members if m.content.sha256 == file_sha256(A))
    file = Member(name, Blob(file_sha256(Path("words.txt")), len(WORDS)))
    with Path("x.slim").open("wb") as out:
        bundles.write_bundle(out, [(part, A), (file, Path("words.txt"))])
    with pytest.raises(PackageError, match="file name"):
        packing.unpack_bundle("x.slim", "out")
    assert not Path("out").exists()


def test_members_span_frames_and_limits_hold(monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 5000)
    Path("long").write_bytes(random.Random(0).randbytes(10_000))
    packing.bundle({"a": A}, "x.slim", files=["long", "words.txt"])
    with bundles.Bundle(Path("x.slim")) as opened, Path("back").open("wb") as out:
        opened.extract(opened.members[1], out)
    assert Path("back").read_bytes() == Path("long").read_bytes()
    monkeypatch.setattr(bundles, "MAX_FILE_BYTES", 9999)
    for files, cause in ((["long"], "over its limit"), (["long"] * 256, "up to 256")):
        with pytest.raises(SlimcastError, match=cause):
            packing.bundle({"a": A}, "y.slim", files=files)
