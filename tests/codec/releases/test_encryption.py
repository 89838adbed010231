import io
import random

import pytest

from slimcast_codec.errors import BadKeyError, ChecksumError
from slimcast_codec.redaction import redacted
from slimcast_codec.releases import encryption
from slimcast_codec.releases.encryption import Secret
from tests.support.golden import GOLDEN, SECRET

SEGMENT, HEADER = 100, 12  # our header lies before the first segment's 100 bytes


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(encryption, "SEGMENT_BYTES", SEGMENT)


def through(action, data):
    action(io.BytesIO(data), out := io.BytesIO())
    return out.getvalue()


@pytest.mark.usefixtures("small_segments")
def test_every_length_comes_back_and_no_two_blobs_share_a_salt():
    salts = set()
    for length in range(3 * SEGMENT):
        plain = bytes(random.Random(length).choices(range(256), k=length))
        blob = through(SECRET.encrypt, plain)
        assert through(SECRET.decrypt, blob) == plain
        assert through(SECRET.encrypt, plain) == blob
        salts.add(blob[HEADER + 1 : HEADER + 33])
    assert len(salts) == 3 * SEGMENT


@pytest.mark.usefixtures("small_segments")
def test_any_change_cut_addition_or_reordering_is_refused():
    blob = through(SECRET.encrypt, bytes(350))
    a, b, c = (HEADER + n * SEGMENT for n in (1, 2, 3))
    flipped = (blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :] for at in range(len(blob)))
    cut = (blob[:at] for at in range(len(blob)))
    for altered in (*flipped, *cut, blob + b"\0", blob[:a] + blob[b:c] + blob[a:b] + blob[c:]):
        with pytest.raises(ChecksumError):
            through(SECRET.decrypt, altered)
    with pytest.raises(ChecksumError):
        through(Secret.generate().decrypt, blob)


@pytest.mark.usefixtures("small_segments")
def test_a_blob_that_tink_wrote_opens():
    """Tink 1.16 encrypted it, with AES-256, HKDF-SHA256 and segments of 100 bytes."""
    assert through(SECRET.decrypt, (GOLDEN / "tink.encrypted").read_bytes()) == bytes(range(256))


def test_a_secrets_file_is_read_as_editors_save_it_and_never_quoted():
    text = SECRET.text()
    windows = (f"{text.decode().strip()}\r\n\r\n".encode(each) for each in ("utf-8-sig", "utf-16"))
    for saved in (text, *windows, text.upper()):
        assert Secret.from_text(saved, "It").id == SECRET.id
    for wrong in (b"", text[:-5], text * 2, b"\xff"):
        with pytest.raises(BadKeyError, match="keygen --secret"):
            Secret.from_text(wrong, "It")
    assert redacted(f"see {text.decode()}") == "see ***\n"
