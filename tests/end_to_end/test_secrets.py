"""A secret that is given in the wrong place is never shown, and never names a file."""

import base64
import traceback
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from slimcast_client import Device, HealthCheck, Link, SlimcastError
from slimcast_client.agent.config import load_config
from slimcast_client.cli import main as device_main
from slimcast_codec.redaction import redacted
from slimcast_server import publishing
from slimcast_server.cli import main as server_main
from tests.support.golden import KEY, SECRET
from tests.support.packages import tiny_package

PEM = KEY.private_pem().decode()
BODY = PEM.splitlines()[1]
ENCODED = base64.b64encode(PEM.encode()).decode()
KEYS = [PEM, PEM.replace("\n", "\\n"), BODY, ENCODED, SECRET.text().decode()]
URLS = ["ftp://me:hunter2@127.0.0.1/a", "s3://me:a/hunter2@bucket", "ftp://127.0.0.1/?t=hunter2"]
TELLTALES = (BODY[-30:], ENCODED[70:110], SECRET.text()[-30:-1].decode(), "hunter2")
COMMANDS = [(main, name) for main in (device_main, server_main) for name in main.commands]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.key").write_text(PEM)
    Path("k.pub").write_bytes(KEY.public_pem())
    publishing.publish(tiny_package(Path("m.slim")), "store", "m", key="k.key")


def assert_hidden(text):
    shown = text + " ".join(map(str, Path().rglob("*")))
    assert not [telltale for telltale in TELLTALES if telltale in shown], shown


def failure(call, **arguments):
    with pytest.raises(SlimcastError) as caught:
        call(**arguments)
    return "".join(traceback.format_exception(caught.type, caught.value, caught.tb))


@pytest.mark.parametrize(("main", "name"), COMMANDS, ids=[name for _, name in COMMANDS])
def test_no_command_takes_a_keys_text(main, name):
    options = [p.opts[0] for p in main.commands[name].params if isinstance(p, click.Option)]
    for words in (*([key] for key in KEYS), PEM.split(), *([f"{o}={PEM}"] for o in options)):
        result = CliRunner().invoke(main, [name, *words])
        assert result.exit_code == 1 and "give that file's path" in result.output
        assert_hidden(result.output)


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize(
    ("main", "line"),
    [
        (device_main, "{}"),
        (device_main, "--{}"),
        (device_main, "status m {} --dir device"),
        (device_main, "update m {} --trust k.pub --dir device"),
        (device_main, "update store m --trust k.pub --dir device --stall {}"),
        (device_main, "agent --config {}"),
        (device_main, "path m --dir {}"),
        (server_main, "inspect {}"),
        (server_main, "publish m.slim {} m --key k.key"),
    ],
)
def test_a_command_hides_the_credentials_of_a_misplaced_url(main, line, url):
    result = CliRunner().invoke(main, line.format(url).split(), catch_exceptions=False)
    assert result.exit_code
    assert_hidden(result.output)


@pytest.mark.parametrize("secret", [*KEYS, *URLS], ids=range(len(KEYS + URLS)))
def test_no_python_call_quotes_a_secret(secret):
    def update(directory, health, **options):
        Device(directory).update(link=Link(patience=0), health=HealthCheck([health]), **options)

    place = {"store": "store", "name": "m", "trust": "k.pub", "channel": "stable"}
    device = {
        "directory": "d",
        "root": (),
        "secrets": (),
        "device_id": "a",
        "runtime": "cpu",
        "health": "true",
    }
    for call, usual in (
        (update, {**place, **device}),
        (publishing.promote, {**place, "source": "stable", "key": "k.key"}),
        (publishing.publish, {**place, "package": "m.slim", "key": "k.key", "encrypt": None}),
        (publishing.export, {"store": "store", "name": "m", "output": "stick"}),
        (publishing.fleet, {"store": "store", "name": "m"}),
        (publishing.keygen, {"prefix": "new"}),
        (load_config, {"path": "agent.toml"}),
    ):
        for argument in usual:
            assert_hidden(failure(call, **{**usual, argument: secret}))


def test_a_key_in_an_unknown_encoding_is_not_quoted_and_a_path_is():
    place = {"store": "store", "name": "m"}
    assert_hidden(failure(publishing.rollback, key=TELLTALES[-1] * 9, **place))
    assert "absent.key" in failure(publishing.rollback, key="absent.key", **place)


@pytest.mark.parametrize("address", ["me:hunter2@127.0.0.1/fleet", "127.0.0.1/fleet?t=hunter2"])
def test_a_url_without_its_scheme_is_no_folder(address):
    place = {"store": address, "name": "m"}
    assert_hidden(failure(publishing.publish, package="m.slim", key="k.key", **place))


def test_a_key_in_the_agents_configuration():
    lines = f'store = "s"\ndir = "d"\ntrust = ["""{PEM}"""]\n[[models]]\nname = "m"'
    Path("agent.toml").write_text(lines)
    assert_hidden(failure(load_config, path="agent.toml"))


@pytest.mark.parametrize("text", ["https://host:8/a/b", "s3://bucket/m@2", "a@b.png", "why?x=1"])
def test_ordinary_text_is_left_alone(text):
    assert redacted(text) == text
