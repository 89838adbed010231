import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from slimcast_server import publishing
from slimcast_server.cli import main
from slimcast_server.publishing.fleets import reports
from slimcast_server.publishing.store.writable import WritableBucket, open_writable
from tests.support.packages import tiny_package


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout if code == 0 else result.stderr


@pytest.mark.parametrize("option", ["", "--json"])
def test_an_operators_day(option):
    for tweak in range(2):
        tiny_package(Path(f"{tweak}.slim"), width=64, tweak=tweak)
    for line, text, fields in (
        ("keygen k", "k.pub", {"private": "k.key"}),
        ("keygen root", "root.key", {"public": "root.pub"}),
        ("publish 0.slim s m --key k.key", "m/stable is at sequence 1.", {"sequence": 1}),
        ("publish 0.slim s m --key k.key", "no change", {"changed": False}),
        ("publish 1.slim s m --key k.key --channel beta", "m/beta", {"channel": "beta"}),
        ("promote s m --from beta --rollout 2.5 --key k.key", "97.5%", {"sequence": 2}),
        ("rollout s m 40 --key k.key", "60%", {"sequence": 3}),
        ("releases s m", "candidate 40%", {}),
        ("rollback s m --key k.key", "100%", {"candidate": None}),
        ("keys s --root root.key --key k.key", "m/beta", {"emptied": []}),
        ("gc s m --dry-run", "Would remove", {"dry_run": True}),
        ("fleet s m", "No device has reported", {"devices": []}),
    ):
        output = run(f"{line} {option}")
        assert fields.items() <= json.loads(output).items() if option else text in output


@pytest.mark.parametrize(
    "line", ["releases absent m", "releases . m", "fleet absent m", "gc . ../m", "gc . m"]
)
def test_a_failure_is_one_line_and_leaves_nothing(line):
    assert len(run(line, code=1).splitlines()) == 1
    assert list(Path().iterdir()) == []


def test_wrong_usage():
    assert "--key" in run("publish a.slim s m", code=2)
    assert "--rollout" in run("publish a.slim s m --key k --rollout 101", code=2)


def report(**fields):
    usual = {"client": "0.1.0", "standing": "current", "release": "a" * 64, "saved_bytes": 10**6}
    return json.dumps({**usual, **fields}).encode()


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_the_fleet_view_takes_reports_as_untrusted_text(request, kind):
    address = request.getfixturevalue("bucket") if kind == "s3" else "store"
    store = open_writable(address, create=True)
    for number in range(30):
        store.write(f"reports/unit-{number}/m.json", report())
    for device, data in {
        "failing": report(
            standing="failed", error="Disk full.\n\x1b[2J\u202e", client="\x07" * 500
        ),
        "junk": b"\xff\x00",
        "page": b"<html>",
        "huge": report(error="x" * 10**6),
        "deep": b'{"x":' + b"[" * 7000,
        "greedy": report(saved_bytes=10**30),
        "future": report(format=2),
    }.items():
        store.write(f"reports/{device}/m.json", data)
    for stray in ("reports/unit-1/other.json", "reports/m.json", "reports/a b/m.json"):
        store.write(stray, report())

    found = publishing.fleet(address, "m")
    assert (len(found.devices), found.saved_bytes) == (37, 31 * 10**6)
    assert sum(sighting.report is None for sighting in found.devices) == 6
    for option in ("", "--devices"):
        text = run(f"fleet {address} m {option}")
        assert all(line.isprintable() and len(line) < 250 for line in text.splitlines())
        assert "37 devices, 31.00 MB saved" in text and "failing:\n  Disk full." in text
        assert ("unit-29" in text) == bool(option)
    assert len(json.loads(run(f"fleet {address} m --json"))["devices"]) == 37


def test_equal_reports_are_fetched_once_and_no_device_gets_anothers(bucket, monkeypatch):
    def read(store, key, limit):
        fetched.append(key)
        return real(store, key, limit)

    store, fetched, real = open_writable(bucket), [], WritableBucket.read
    for number in range(9):
        store.write(f"reports/{number}/m.json", report(saved_bytes=number % 3))
    monkeypatch.setattr(WritableBucket, "read", read)
    monkeypatch.setattr(reports, "CONNECTIONS", 1)
    assert [s.report.saved_bytes for s in publishing.fleet(bucket, "m").devices] == [0, 1, 2] * 3
    assert len(fetched) == 3
