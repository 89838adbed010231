"""The user's own versions and notes."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from slimcast_client.agent.config import Config, ModelConfig
from slimcast_client.agent.loop import Agent
from slimcast_client.cli import main as device_main
from slimcast_codec.releases.signing import SignatureError
from slimcast_server import publishing
from slimcast_server.cli import main
from slimcast_server.publishing import LabelError, PublishError
from slimcast_server.publishing.channels import labels
from tests.support.site import NAME, Site

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, tmp_path / "store")


def shown(program, *words):
    result = CliRunner().invoke(program, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0 and all(map(str.isprintable, result.output.splitlines()))
    return result.output


def test_a_label_and_a_note_are_signed_and_shown_as_text(site, caplog):
    caplog.set_level("INFO", "slimcast_client")
    label, place = "../1.4 $(é)", ["--key", site.pair.private, "--note", "Fog\n\x1b[2J"]
    assert label in shown(
        main, "publish", site.package(), site.store, NAME, "--label", label, *place
    )
    settings = {"store": site.store, "dir": str(site.folder / "d"), "models": (ModelConfig(NAME),)}
    Agent(Config(trust=(str(site.pair.public),), report=True, device_id="u", **settings)).poll()
    assert label in caplog.text
    for text in (
        shown(main, "releases", site.store, NAME),
        shown(device_main, "status", "--dir", site.folder / "d"),
    ):
        assert label in text and "Fog" in text

    publishing.publish(site.package(), site.store, "unused", key=site.pair.private)
    report = json.loads(Path(site.store, "reports/u/model.json").read_text())
    del report["label"]  # as a 0.1 agent writes it
    Path(site.store, "reports/old").mkdir()
    Path(site.store, "reports/old/model.json").write_text(json.dumps(report))
    text = shown(main, "fleet", site.store)
    assert text.count(label) == 2 and "== unused ==" in text

    record = Path(site.store, "models/model/channels/stable.json")
    record.write_bytes(record.read_bytes().replace(b"Fog", b"Fig"))
    with pytest.raises(SignatureError):
        site.update()


def test_a_label_never_names_two_contents(site):
    package = site.package(1)
    site.publish(package, label="é1", note="First")
    site.update()
    site.publish(package)
    assert publishing.releases(site.store, NAME)[0].note == "First"
    site.publish(package, label="2")
    assert site.update().label == "2"
    for label, channel in (("e\u03011", "stable"), ("2", "beta"), ("é1", "beta")):
        with pytest.raises(LabelError, match="already names"):
            site.publish(2, label=label, channel=channel)


def test_of_two_publishers_at_once_one_gets_the_label(site, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.setattr(labels, "claim", real)
        site.publish(1, label="1", channel="beta")
        real(*arguments)

    real = labels.claim
    monkeypatch.setattr(labels, "claim", overtaken)
    with pytest.raises(LabelError):
        site.publish(2, label="1")
    assert [each.channel for each in publishing.releases(site.store, NAME)] == ["beta"]


@pytest.mark.parametrize(
    "text",
    [{"label": each} for each in ("", " 1", "1\n", "\udcff", "x" * 65)]
    + [{"note": "x" * 1001}, {"note": "\udcff"}],
)
def test_bad_text_leaves_no_store(site, text):
    with pytest.raises(LabelError):
        site.publish(1, **text)
    assert not Path(site.store).exists()


def test_promote_and_rollback_take_a_label(site):
    ids = [site.publish(n, label=f"1.{n}", channel="beta") for n in range(4)]
    for n in range(3):
        assert site.do(publishing.promote, label=f"1.{n}").stable.label == f"1.{n}"
    site.do(publishing.promote, source="beta", rollout=10)
    for to, cause in (("9", "no release 9"), ("1.3", "being rolled out")):
        with pytest.raises(PublishError, match=cause):
            site.do(publishing.rollback, to=to)
    assert site.do(publishing.rollback, to="1.0").candidate is None
    assert list(site.roles().values()) == ["withdrawn"] * 3 + ["stable"]
    assert not site.do(publishing.rollback, to=ids[0][:12]).changed
    assert site.update().label == "1.0"
    for action, options in ((publishing.rollback, "to"), (publishing.promote, "label")):
        with pytest.raises(PublishError, match="withdrawn"):
            site.do(action, **{options: "1.2"})
