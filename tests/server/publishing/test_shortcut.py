"""Reports are read past boto3, with the results and the errors that boto3 would give."""

import datetime

import pytest
from botocore.credentials import RefreshableCredentials

from slimcast_client import StoreError
from slimcast_client.stores import S3Store
from slimcast_server.publishing.store.writable import WritableBucket, open_writable
from tests.support.web import Answer, Handler, certificate, portal, web_server

KEY, DATA = "reports/unit/m.json", b'{"text": "' + b"x" * 40_000 + b'"}'


class KeptAlive(Handler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        super().do_GET()
        self.close_connection = self.server.log[-1].sent < len(DATA)


def quick(server):
    return [exchange.headers.get("user-agent") == "slimcast" for exchange in server.log]


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "bucket" / KEY).parent.mkdir(parents=True)
    (tmp_path / "bucket" / KEY).write_bytes(DATA)
    monkeypatch.setattr(WritableBucket, "attempts", 1)
    with web_server(tmp_path, certificate(tmp_path), KeptAlive) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "tls.pem"))
        yield server


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except StoreError as error:
        return type(error), str(error)


def test_minio_accepts_the_signature_under_any_prefix(s3, bucket, monkeypatch):
    if not s3.is_minio:
        pytest.skip("moto checks no signature, and keeps no connection open")
    store = open_writable(f"{bucket}/é +%~=&")
    for device in "ab":
        store.write(f"reports/{device}/m.json", b'{"is": "%s"}' % device.encode())
    store.read("reports/a/m.json", 100)
    expected = S3Store.read(store, "reports/b/m.json", 100)
    monkeypatch.delattr(S3Store, "read")
    assert store.read("reports/b/m.json", 100) == expected


def test_every_bad_reply_ends_as_it_does_in_boto3(server):
    store = open_writable("s3://bucket")
    for fault, limit in [
        (None, len(DATA)),
        (None, len(DATA) - 1),
        (portal, 10**5),
        (lambda _: Answer(403, DATA), 10**5),
        (lambda _: Answer(503), 10**5),
        (lambda _: Answer(200, DATA, cut_after=20_000), 10**5),
        (lambda _: Answer(200, DATA, {"Content-Encoding": "gzip"}), 10**5),
    ]:
        server.record_fault = None
        assert store.read(KEY, len(DATA)).data == DATA
        server.record_fault, before = fault, len(server.log)
        assert outcome(store.read, KEY, limit) == outcome(S3Store.read, store, KEY, limit)
        assert quick(server)[before]


def test_a_server_that_refuses_the_shortcut_is_soon_spared_it(server, monkeypatch):
    monkeypatch.setattr("slimcast_server.publishing.store.shortcut.CONNECTIONS", 2)
    monkeypatch.setattr(
        "slimcast_server.publishing.store.shortcut._reply", lambda *_: (None, False)
    )
    store = open_writable("s3://bucket")
    assert all(store.read(KEY, len(DATA)).data == DATA for _ in range(6))
    assert sum(quick(server)) == 2


def test_credentials_that_expire_are_renewed(server, monkeypatch):
    def issue():
        issued.append(f"token-{len(issued)}")
        soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=1)
        return {"access_key": "a", "secret_key": "s", "token": issued[-1], "expiry_time": str(soon)}

    issued = []
    expiring = RefreshableCredentials.create_from_metadata(issue(), issue, "test")
    monkeypatch.setattr("botocore.session.Session.get_credentials", lambda _: expiring)
    store = open_writable("s3://bucket")
    for _ in range(3):
        store.read(KEY, len(DATA))
    assert quick(server) == [False, True, True]
    assert [each.headers["x-amz-security-token"] for each in server.log[1:]] == issued[-2:]


def test_a_forwarding_proxy_gets_only_boto3s_requests(server, monkeypatch):
    with web_server(server.root, handler=KeptAlive) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        monkeypatch.setenv("http_proxy", proxy.url)
        store = open_writable("s3://bucket")
        assert store.read(KEY, len(DATA)) == store.read(KEY, len(DATA))
    assert quick(proxy) == [False, False]
