import random
import string
from urllib.parse import unquote, urlsplit

import pytest

from slimcast_client import SlimcastError
from slimcast_client.serving.streams.addresses import live_address
from slimcast_codec.redaction import redacted


@pytest.mark.parametrize(
    ("given", "url", "name"),
    [
        ("rtsp://cam/1", "rtsp://cam/1", "cam"),
        ("RTSP://me:p@ss@cam:554/1\r\n", "rtsp://me:p@ss@cam:554/1", "cam:554"),
        ("rtsp://me:a%2Fb%@[::1]:8554", "rtsp://me:a%2Fb%25@[::1]:8554", "[::1]:8554"),
        ("rtsp://me:a/b c@cam/1", "rtsp://me:a%2Fb%20c@cam/1", "***"),
        ("rtsp://me:12/3@127.0.0.1/1", "rtsp://me:12%2F3@127.0.0.1/1", "127.0.0.1"),
        ("rtsp://127.0.0.1/1?password=p@ss", "rtsp://127.0.0.1/1?password=p@ss", "127.0.0.1"),
        ("rtsp://cam/user=me&password=a b", "rtsp://cam/user=me&password=a%20b", "cam"),
    ],
)
def test_an_address_is_escaped_for_ffmpeg_and_named_by_its_host_alone(given, url, name):
    address = live_address(given)
    assert (address.url, address.name) == (url, f"rtsp://{name}")
    assert redacted(f"{address.name} broke off (I/O error).").endswith("broke off (I/O error).")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("rtsp://me:hunter2", "no host"),
        ("rtsp://me:hunter2@cam:70000/1", "wrong port"),
        ("rtsp://me:p@hunter2/x@cam/1", "two readings"),
        (f"rtsp://me:{'hunter2' * 20}@cam/1", "over 127"),
        ("me:hunter2@cam/1", "neither a file nor"),
        ("rtsp:/me:hunter2@cam/1", "neither a file nor"),
        ("http://cam/?token=hunter2", "neither a file nor"),
    ],
)
def test_a_wrong_address_is_refused_and_not_quoted(given, cause):
    with pytest.raises(SlimcastError, match=cause) as caught:
        live_address(given)
    assert "hunter2" not in str(caught.value) and redacted(str(caught.value)) == str(caught.value)


def test_a_password_of_any_characters_arrives_whole_and_is_never_shown():
    rng, letters = random.Random(0), string.punctuation.replace("%", "") + "//@@??  \n\té1"
    for _ in range(500):
        password = "Z".join(rng.choices(letters, k=4)) + "Z"
        in_front, behind = f"rtsp://me:{password}@127.0.0.1/1", f"rtsp://127.0.0.1/?pw={password}"
        for given in (in_front, behind):
            assert "Z" not in redacted(f"No such command {given!r}.") + redacted(given)
            try:
                address = live_address(given)
            except SlimcastError as error:
                assert "two readings" in str(error) and "@" in password
                continue
            parts = urlsplit(address.url)
            assert "Z" not in repr(address) and parts.hostname == "127.0.0.1"
            assert given is behind or unquote(parts.password) == password


def test_a_file_is_a_file_whatever_its_name(tmp_path):
    (path := tmp_path / "10:30@gate.mp4").touch()
    assert live_address(path) is None
