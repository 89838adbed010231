"""Headers, a private certificate authority and client certificates, against real servers."""

import json
import ssl

import pytest

from slimcast_client import Link, errors
from slimcast_client.agent.config import load_config
from slimcast_client.agent.loop import Agent
from slimcast_client.stores import open_store
from tests.support.repository import Repository
from tests.support.web import Answer, certificate, web_server

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture
def repo(tmp_path):
    repo = Repository(tmp_path)
    repo.new = repo.publish()
    return repo


def redirect_blobs(server, target):
    server.blob_fault = lambda _: Answer(307, headers={"Location": f"{target.url}/{blob}"})
    (blob,) = (path.relative_to(target.root) for path in target.root.rglob("blobs/*"))


def test_headers_go_to_the_store_and_to_no_other_host_or_log(repo, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("SLIMCAST_HEADERS", "X-One: hunter1\r\n\r\nx-two: overridden\r\n")
    with web_server(repo.store) as cdn, web_server(repo.store) as other:
        redirect_blobs(cdn, other)
        (repo.folder / "agent.toml").write_text(
            f'store = "{cdn.url}"\ndir = "device"\ntrust = ["model.pub"]\n'
            '[headers]\nX-Two = "Bearer hunter2"\n[[models]]\nname = "model"'
        )
        config = load_config(repo.folder / "agent.toml")
        (agent := Agent(config)).poll()
    assert repo.serves(repo.new)
    assert {(e.headers["X-One"], e.headers["X-Two"]) for e in cdn.log} == {
        ("hunter1", "Bearer hunter2")
    }
    assert other.log and "hunter" not in f"{other.log} {caplog.text} {config} {agent.link}"


@pytest.mark.parametrize("line", ["hunter2", "Bearer hunter2: x", "A: hunter2é", "Range: hunter2"])
def test_a_bad_header_is_refused_and_not_quoted(repo, monkeypatch, line):
    monkeypatch.setenv("SLIMCAST_HEADERS", line)
    with pytest.raises(errors.SettingError) as caught:
        repo.update()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["https", "s3"])
def test_a_private_authority_and_a_client_certificate(repo, monkeypatch, scheme):
    def update(**files):
        repo.update(
            f"{server.url}/store" if scheme == "https" else "s3://store",
            link=Link(patience=0, **files),
        )

    (mine := repo.folder / "mine").mkdir()
    certificate(mine)
    demanding, ca = certificate(repo.folder), repo.folder / "tls.pem"
    demanding.verify_mode = ssl.CERT_REQUIRED
    demanding.maximum_version = ssl.TLSVersion.TLSv1_2  # in 1.3, a reset may outrun the alert
    demanding.load_verify_locations(mine / "tls.pem")
    with web_server(repo.folder, demanding) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(errors.StoreError, match="not trusted"):
            update()
        with pytest.raises(errors.AccessError, match="client certificate"):
            update(ca=ca, client_cert=ca)
        for files in ({"ca": repo.pub}, {"client_cert": ca, "client_key": mine / "tls.pem"}):
            with pytest.raises(errors.SettingError, match="cannot be used"):
                update(**files)
        monkeypatch.setenv("SLIMCAST_CLIENT_CERT", str(mine / "tls.pem"))
        update(ca=ca)
    assert repo.serves(repo.new)


def test_the_client_certificate_is_not_shown_to_another_host(repo):
    demanding, pem = certificate(repo.folder), repo.folder / "tls.pem"
    demanding.verify_mode = ssl.CERT_REQUIRED
    demanding.load_verify_locations(pem)
    with web_server(repo.store, demanding) as cdn, web_server(repo.store, demanding) as other:
        redirect_blobs(cdn, other)
        with pytest.raises(errors.StoreError):
            repo.update(cdn.url, link=Link(patience=0, ca=pem, client_cert=pem))
    assert len(cdn.log) >= 2 and not other.log


def test_a_damaged_header_from_s3_is_a_bad_link(repo, monkeypatch):
    with web_server(repo.folder) as server:
        server.record_fault = lambda answer: answer.headers.update(damaged)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        damaged = {"x-amz-tagging-count": "q"}
        with pytest.raises(errors.LinkError, match="headers"):
            repo.update("s3://store")
        damaged = {"Last-Modified": "Fri, 01 Jqn"}  # which a device never reads
        assert repo.update("s3://store").outcome == "installed"


def test_s3_credentials_come_from_a_process(repo, monkeypatch):
    keys, config = repo.folder / "keys.json", repo.folder / "aws.conf"
    config.write_text(f"[default]\ncredential_process = cat {keys}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with web_server(repo.folder) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(errors.AccessError, match="credential_process"):
            repo.update("s3://store")
        keys.write_text(json.dumps({"Version": 1, "AccessKeyId": "thing", "SecretAccessKey": "x"}))
        repo.update("s3://store")
    assert "Credential=thing/" in server.log[-1].headers["Authorization"]


@pytest.mark.parametrize(
    ("address", "headers"),
    [("me:hunter2@{}/a", {}), ("{}/a?t=hunter2", {}), ("{}/a", {"X-Key": "hunter2"})],
)
def test_credentials_cross_no_network_in_the_clear_unless_told(address, headers, monkeypatch):
    def store(scheme, host):  # opening one sends nothing
        return open_store(f"{scheme}://{address.format(host)}", Link(headers=headers))

    with pytest.raises(errors.SettingError, match="use https://"):
        store("http", "cdn.invalid")
    assert str(store("https", "cdn.invalid")) == "https://cdn.invalid/a"
    assert all(store("http", host) for host in ("localhost", "127.0.0.1:9", "[::1]"))
    assert open_store("http://cdn.invalid/a", Link())
    monkeypatch.setenv("SLIMCAST_ALLOW_HTTP", "1")
    assert store("http", "cdn.invalid")
