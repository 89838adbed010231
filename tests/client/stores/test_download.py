"""Links and servers that misbehave."""

import base64
import datetime
import gzip
import subprocess
import sys
import zlib
from http.server import SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest

from slimcast_client import Link, errors
from slimcast_client.stores import download, open_store
from tests.support.repository import IMPATIENT, Repository
from tests.support.s3 import reserved_port, wait_for
from tests.support.web import Answer, certificate, portal, web_server

pytestmark = pytest.mark.usefixtures("no_child")
CUT = 4 * download.CHUNK_BYTES


@pytest.fixture
def repo(tmp_path):
    """The device serves `repo.old`, and the store offers `repo.new`, of 80 kB."""
    repo = Repository(tmp_path)
    repo.old, repo.new = repo.install(1), repo.publish(2, width=200)
    return repo


@pytest.fixture(params=["http", "s3"])
def web(request, repo, monkeypatch):
    """The store over HTTP, or as a bucket: reading from S3 is plain HTTP with a signature."""
    with web_server(repo.folder) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        server.store = f"{server.url}/store" if request.param == "http" else "s3://store"
        yield server


only_http = pytest.mark.parametrize("web", ["http"], indirect=True)


def cut(answer):
    answer.cut_after = CUT


def leave_part(repo, data):
    place = repo.device.folder("model").release(repo.new.id)
    place.mkdir()
    (place / f"{repo.new.id}.part").write_bytes(data)


def package(repo):
    return repo.blob_path(repo.new.package).read_bytes()


def test_a_link_that_keeps_breaking_costs_no_byte_twice(repo, web):
    web.blob_fault = cut
    repo.update(web.store)
    assert repo.serves(repo.new)
    assert web.blob_bytes() == repo.new.package.size


def test_a_server_that_ignores_the_range(repo, web):
    leave_part(repo, package(repo)[:30_001])
    web.blob_fault = lambda answer: Answer(200, package(repo))
    assert repo.update(web.store).downloaded_bytes == repo.new.package.size
    assert repo.serves(repo.new)


@pytest.mark.parametrize("says_which_range", [True, False])
def test_a_server_that_honours_the_range_and_says_200(repo, web, says_which_range):
    leave_part(repo, package(repo)[:30_001])
    web.blob_fault = lambda a: Answer(200, a.body, a.headers if says_which_range else {})
    repo.update(web.store)
    assert repo.serves(repo.new)
    assert web.blob_bytes() == repo.new.package.size - 30_001


@pytest.mark.parametrize("honours", [True, False])
def test_a_server_that_says_neither_range_nor_length(repo, web, honours):
    leave_part(repo, package(repo)[:30_001])
    web.blob_fault = lambda a: Answer(
        200, a.body if honours else package(repo), {"Content-Length": None}
    )
    repo.update(web.store)
    assert repo.serves(repo.new)


@pytest.mark.parametrize(
    "mishandled",
    [
        Answer(416),
        Answer(400),
        Answer(501),
        Answer(206, b"x", {"Content-Range": "bytes 40000-40000/*"}),
        Answer(200, b"of another length"),
    ],
)
def test_a_range_that_fails_is_followed_by_the_whole_file(repo, web, mishandled):
    leave_part(repo, package(repo)[:30_001])
    web.blob_fault = lambda answer: mishandled if answer.status == 206 else None
    repo.update(web.store)
    assert repo.serves(repo.new)


def test_a_server_whose_ranges_hold_the_wrong_bytes(repo, web):
    def fault(answer):
        if answer.status == 206:
            answer.body = package(repo)[: len(answer.body)]
        elif next(cuts, False):
            cut(answer)

    web.blob_fault, cuts = fault, iter([True] * 3)
    repo.update(web.store)
    assert repo.serves(repo.new)


def test_an_altered_blob_on_a_bad_link_is_still_called_altered(repo, web):
    repo.blob_path(repo.new.package).write_bytes(package(repo)[::-1])
    web.blob_fault = cut
    with pytest.raises(errors.AlteredError, match="hash"):
        repo.update(web.store)


def encoded(name, compress):
    return lambda answer: Answer(answer.status, compress(answer.body), {"Content-Encoding": name})


@pytest.mark.parametrize("part", [0, 30_001])
@pytest.mark.parametrize(
    "fault",
    [
        encoded("gzip", gzip.compress),
        encoded("deflate", zlib.compress),
        encoded("deflate", lambda data: zlib.compress(data)[2:-4]),
        encoded("gzip, GZIP", lambda data: gzip.compress(gzip.compress(data))),
        encoded("gzip", bytes),
        encoded("aws-chunked", bytes),
    ],
    ids=["gzip", "deflate", "bare deflate", "twice", "only labelled", "no compression"],
)
def test_compression_on_the_way_is_undone(repo, web, fault, part):
    leave_part(repo, package(repo)[:part])
    web.record_fault = web.blob_fault = fault
    repo.update(web.store)
    assert repo.serves(repo.new)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (encoded("br", bytes), "compressed with br"),
        (encoded("gzip", lambda data: gzip.compress(data)[:100]), "arrived damaged"),
        (encoded("gzip", lambda data: gzip.compress(b" " * 10**7)), "over its limit"),
        (encoded("deflate", lambda data: b"\x78\x9c" + b"\0\0\0\xff\xff" * 10**5), "damaged"),
        (lambda a: Answer(200, a.body, {"Content-Length": None}, cut_after=99), "ended early"),
        (lambda answer: Answer(403, b"<html>"), "CDN or proxy before it, denied"),
        (lambda answer: Answer(407), "proxy requires a password"),
    ],
)
def test_a_fault_of_the_transport_is_named_as_such(repo, web, fault, cause):
    web.record_fault = fault
    with pytest.raises(errors.StoreError, match=cause) as caught:
        repo.update(web.store)
    assert "S3" not in str(caught.value)


@pytest.mark.parametrize("web", ["s3"], indirect=True)
def test_s3s_own_denial_gets_advice_about_s3(repo, web):
    web.record_fault = lambda answer: Answer(403, b"<Error><Code>AccessDenied</Code></Error>")
    with pytest.raises(errors.AccessError, match="S3 also denies"):
        repo.update(web.store)


@pytest.fixture(params=["web", "s3"])
def behind_a_proxy(request, monkeypatch):
    """A function that gives the address of a store at a closed port, for a URL scheme."""

    def address(scheme):
        url = f"{scheme}://127.0.0.1:{reserved_port()}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        return f"{url}/store" if request.param == "web" else "s3://store"

    return address


def test_the_usual_proxy_settings(repo, behind_a_proxy, monkeypatch):
    with web_server(repo.folder) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:a%40b@"))
        repo.update(behind_a_proxy("http"))
        assert repo.serves(repo.new)
        password = proxy.log[0].headers.get("proxy-authorization")
        password = password or proxy.log[0].headers["Proxy-Authorization"]
        assert base64.b64decode(password.split()[1]) == b"me:a@b"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(errors.LinkError, match="refused"):
            repo.update(behind_a_proxy("http"))


def test_a_failing_proxy_is_named_without_its_password(repo, behind_a_proxy, monkeypatch):
    with web_server(repo.folder) as proxy:
        for port, cause in (
            (proxy.server_port, "requires a password"),
            (reserved_port(), "the proxy for"),
        ):
            monkeypatch.setenv("https_proxy", f"http://me:hunter2@127.0.0.1:{port}")
            with pytest.raises(errors.StoreError, match=cause) as caught:
                repo.update(behind_a_proxy("https"))
            assert "hunter2" not in str(caught.value)


def test_a_proxy_of_another_kind(repo, monkeypatch):
    monkeypatch.setenv("http_proxy", "socks5://127.0.0.1:9")
    with pytest.raises(errors.SettingError, match="http_proxy"):
        repo.update("http://127.0.0.1:9")


def test_a_complete_part_is_verified_and_used(repo, web):
    leave_part(repo, package(repo))
    repo.update(web.store)
    assert repo.serves(repo.new)
    assert [exchange.status for exchange in web.log] == [200]


@pytest.mark.parametrize("size", [30_000, 200_000])
def test_a_part_that_a_power_cut_damaged(repo, web, size):
    leave_part(repo, bytes(size))
    repo.update(web.store)
    assert repo.serves(repo.new)


def test_a_link_that_stalls_near_the_end(repo, web):
    def stall_once(answer):
        answer.cut_after, answer.stall, web.blob_fault = len(answer.body) - 10, True, None

    web.blob_fault = stall_once
    repo.update(web.store, link=Link(stall=0.5))
    assert repo.serves(repo.new)
    assert web.blob_bytes() < repo.new.package.size + download.CHUNK_BYTES


@only_http
def test_killed_mid_download_again_and_again(repo, web):
    def stall(answer):
        answer.cut_after, answer.stall = 2 * download.CHUNK_BYTES, True

    def has(size):
        return [path.stat().st_size for path in repo.files("*.part")] == [size]

    web.blob_fault = stall
    for kill in range(1, 4):
        command = [sys.executable, "-m", "slimcast_client", *repo.update_arguments(web.store)]
        with subprocess.Popen(command) as process:
            wait_for(lambda: has(2 * kill * download.CHUNK_BYTES), "the download")  # noqa: B023
            process.kill()
        assert repo.serves(repo.old)
    web.blob_fault = None
    repo.update(web.store)
    assert repo.serves(repo.new)
    assert web.blob_bytes() == repo.new.package.size
    assert repo.files("*.part") + repo.files("*.tmp") == []


def test_a_link_that_makes_no_progress_is_given_up_with_its_cause(repo, web):
    web.blob_fault = lambda answer: Answer(200, package(repo), cut_after=CUT)
    with pytest.raises(errors.LinkError, match="connection broke"):
        repo.update(web.store)
    web.record_fault = lambda answer: Answer(503)
    with pytest.raises(errors.LinkError, match="503"):
        repo.update(web.store)
    assert repo.serves(repo.old)
    assert repo.device.status("model").failures == ()


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only by sleeping."""
    sleeps = []
    fake = SimpleNamespace(sleep=sleeps.append, monotonic=lambda: sum(sleeps))
    monkeypatch.setattr(download, "time", fake)
    return sleeps


def test_waits_grow_with_jitter_until_patience_runs_out(repo, clock):
    with pytest.raises(errors.LinkError, match="refused"):
        repo.update(f"http://127.0.0.1:{reserved_port()}", link=Link(patience=60))
    assert clock[:7] == sorted(clock[:7])
    assert len(set(clock)) == len(clock)
    assert max(clock) <= download.LONGEST_WAIT
    assert sum(clock[:-1]) < 60 <= sum(clock)


def test_the_bandwidth_cap(repo, clock):
    repo.update(link=Link(max_rate=1000))
    assert sum(clock) == pytest.approx(repo.new.package.size / 1000)


@pytest.mark.parametrize("stage", ["record_fault", "blob_fault"])
@pytest.mark.parametrize("fault", [portal, lambda answer: Answer(511)])
def test_a_captive_portal(repo, web, stage, fault):
    leave_part(repo, package(repo)[:30_000])
    setattr(web, stage, fault)
    with pytest.raises(errors.PortalError, match="captive portal"):
        repo.update(web.store)
    setattr(web, stage, None)
    assert repo.update(web.store).downloaded_bytes == repo.new.package.size - 30_000


@only_http
def test_a_redirect_is_followed(repo, web):
    (repo.folder / "moved").write_bytes(package(repo))
    web.blob_fault = lambda answer: Answer(302, headers={"Location": "/moved"})
    repo.update(web.store)
    assert repo.serves(repo.new)


@only_http
def test_a_redirect_gives_no_password_to_another_host_and_no_token_to_a_log(repo, web, caplog):
    caplog.set_level("INFO")
    (repo.folder / "moved").write_bytes(package(repo))
    with web_server(repo.folder) as other:
        web.blob_fault = lambda answer: Answer(307, headers={"Location": f"{other.url}/moved"})
        repo.update(web.store.replace("//", "//user:hunter2@") + "?token=hunter2")
    assert "authorization" not in map(str.lower, other.log[0].headers)
    assert "hunter2" not in caplog.text


def test_a_blob_of_another_size_is_not_read(repo, web):
    repo.blob_path(repo.new.package).write_bytes(package(repo) + b"more")
    for store in (web.store, repo.store):
        with pytest.raises(errors.AlteredError, match="signed"):
            repo.update(store)
        assert [path.stat().st_size for path in repo.files("*.part")] == [0]


@only_http
def test_reading_stops_at_the_signed_size(repo, web):
    web.blob_fault = lambda a: Answer(200, a.body + bytes(10**7), {"Content-Length": None})
    assert repo.update(web.store).downloaded_bytes == repo.new.package.size


def test_a_huge_record_is_refused(repo, web):
    repo.record_path.write_bytes(b" " * 10**7)
    for store in (web.store, repo.store):
        with pytest.raises(errors.StoreError, match="limit of 64,000 bytes"):
            repo.update(store)


def test_an_unchanged_record_is_not_sent_again(repo, web):
    store, key = open_store(web.store, IMPATIENT), "models/model/channels/stable.json"
    known = store.read(key, 10_000)
    assert store.read(key, 10_000, known) == known
    repo.publish(3)
    assert store.read(key, 10_000, known) != known
    assert [exchange.status for exchange in web.log] == [200, 304, 200]


def test_pythons_own_web_server_will_do(repo):
    def handler(*args):
        return SimpleHTTPRequestHandler(*args, directory=str(repo.store))

    leave_part(repo, package(repo)[:30_000])
    with web_server(None, handler=handler) as server:
        repo.update(server.url)
        store, key = open_store(server.url, IMPATIENT), "models/model/channels/stable.json"
        known = store.read(key, 10_000)
        assert store.read(key, 10_000, known) is known
    assert repo.serves(repo.new)


@only_http
def test_credentials_in_the_address_are_sent_and_never_shown(repo, web, caplog):
    address = web.store.replace("//", "//user:hunter2@") + "?token=hunter2"
    repo.update(address)
    assert all(e.headers["Authorization"] and e.path.endswith("=hunter2") for e in web.log)
    web.record_fault = lambda answer: Answer(403)
    for place in (address, address.replace(str(web.server_port), str(reserved_port()))):
        with pytest.raises(errors.StoreError) as caught:
            repo.update(place, link=Link(patience=0.01))
        assert "hunter2" not in f"{caught.value}{repo.device.status('model')}{caplog.text}"


@pytest.mark.parametrize(
    "address",
    ["", "ftp://x", "http://", "http://[x", "s3://", "s3://a:b@c", "s3:/bucket", "s3//bucket"],
)
def test_addresses_that_are_none(address):
    with pytest.raises(errors.SettingError):
        open_store(address, IMPATIENT)


@pytest.mark.parametrize("scheme", ["https", "s3"])
def test_a_clock_years_behind_is_named_and_the_old_model_serves(repo, monkeypatch, scheme):
    def update(starts_in_days):
        with web_server(repo.folder, certificate(repo.folder, starts_in_days)) as server:
            monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
            repo.update(f"{server.url}/store" if scheme == "https" else "s3://store")

    with pytest.raises(errors.StoreError, match="not trusted"):
        update(-1)
    for variable in ("SSL_CERT_FILE", "AWS_CA_BUNDLE"):
        monkeypatch.setenv(variable, str(repo.folder / "tls.pem"))
    with pytest.raises(errors.ClockError, match="clock says"):
        update(3650)
    assert repo.serves(repo.old)
    update(-1)
    assert repo.serves(repo.new)


def test_s3_refusing_a_wrong_clock(repo, s3, bucket, monkeypatch):
    if not s3.is_minio:
        pytest.skip("moto checks no signature")
    import botocore.auth

    if not hasattr(botocore.auth, "get_current_datetime"):
        pytest.skip("this botocore has no one place where it reads the clock")
    monkeypatch.setattr(
        botocore.auth, "get_current_datetime", lambda: datetime.datetime(1970, 1, 2)
    )
    with pytest.raises(errors.ClockError, match="clock"):
        repo.update(bucket)


def test_a_missing_bucket_channel_or_folder(repo, bucket):
    with pytest.raises(errors.NoStoreError, match="bucket absent does not exist"):
        repo.update("s3://absent/prefix")
    with pytest.raises(errors.MissingError, match="no channel stable of model"):
        repo.update(bucket)
    with pytest.raises(errors.NoStoreError, match="mounted"):
        repo.update(repo.folder / "stick")


def test_missing_credentials(repo, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(errors.AccessError, match="No AWS credentials"):
        repo.update("s3://bucket")


def test_wrong_credentials(repo, s3, bucket, monkeypatch):
    if not s3.is_minio:
        pytest.skip("moto checks no signature")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(errors.AccessError, match="rejected the AWS credentials"):
        repo.update(bucket)
