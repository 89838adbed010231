"""Reading thousands of small files from a bucket, for a sixth of the CPU that boto3 takes.

boto3 finds the address, renews the credentials and opens every connection, with its proxies and
certificates. The shortcut borrows a connection that is open, and asks for another file on it. It
accepts only a whole file, sent plainly. After any other reply boto3 makes the read itself, and so
retries it and explains its failure.
"""

from __future__ import annotations

import hashlib
import hmac
import re
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from botocore.auth import EMPTY_SHA256_HASH
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from slimcast_client.stores import CONNECTIONS, Version

MOST_HEAD_BYTES = 16_384

_SIGV4 = "AWS4-HMAC-SHA256"
_SCOPE = re.compile(rb"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([\w-]*)/s3/aws4_request,")
_HEADERS = re.compile(
    rb"\r\n(content-length|content-encoding|transfer-encoding|connection|etag): *([^\r]*)", re.I
)
# The last is for a botocore or urllib3 that keeps its credentials or connections elsewhere.
_FAILURES = (BotoCoreError, ClientError, HTTPError, OSError, AttributeError)


@dataclass(frozen=True)
class _Route:
    pool: Any  # urllib3's
    host: str
    bucket_path: str  # empty if the bucket is in the host's name
    region: str


class Shortcut:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._route: _Route | None = None
        self._passed_on = threading.local()  # the `path` and `request` of the read that boto3 makes
        self._credit = CONNECTIONS  # a failure costs a connection, so mostly failing ends the tries
        client.meta.events.register("before-send.s3.GetObject", self._note)
        client.meta.events.register("after-call.s3.GetObject", self._learn)

    def read(self, key: str, limit: int) -> Version | None:
        """Return a JSON file of at most `limit` bytes, or None if boto3 must be asked."""
        path = self._passed_on.path = f"/{quote(key)}"
        if (route := self._route) and self._credit > 0:
            with suppress(*_FAILURES):
                return self._read(route, path, limit)
        return None

    def _note(self, request: Any, **_: object) -> None:
        self._passed_on.request = request

    def _learn(self, http_response: Any, **_: object) -> None:
        """Copy the route of a read that worked, unless a proxy forwarded it without a tunnel."""
        with suppress(AttributeError):
            path, request = self._passed_on.path, self._passed_on.request
            scope = _SCOPE.match(request.headers.get("Authorization", b""))
            url, pool = urlsplit(request.url.removesuffix(path)), http_response.raw._pool
            direct = not pool.proxy or (url.scheme == "https" and pool.host == url.hostname)
            if http_response.status_code == 200 and scope and direct and request.url.endswith(path):
                self._route = _Route(pool, url.netloc, url.path, scope[1].decode())

    def _read(self, route: _Route, path: str, limit: int) -> Version | None:
        credentials = self._client._get_credentials().get_frozen_credentials()
        connection, version, reusable = route.pool._get_conn(), None, False
        try:
            if connection.sock:
                self._credit -= 1
                connection.sock.sendall(_request(credentials, route, route.bucket_path + path))
                version, reusable = _reply(connection.sock, limit)
                self._credit += 2 if version else 0
            return version
        finally:
            if not reusable:
                connection.close()
            route.pool._put_conn(connection)


def _request(credentials: Any, route: _Route, path: str) -> bytes:
    """Write a GET, signed by AWS Signature Version 4."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {"host": route.host, "x-amz-content-sha256": EMPTY_SHA256_HASH, "x-amz-date": now}
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    names, lines = ";".join(headers), "".join(f"{n}:{value}\n" for n, value in headers.items())
    canonical = f"GET\n{path}\n\n{lines}\n{names}\n{EMPTY_SHA256_HASH}"
    scope = f"{now[:8]}/{route.region}/s3/aws4_request"
    text = f"{_SIGV4}\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    key = f"AWS4{credentials.secret_key}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    proof = f"{credentials.access_key}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    headers |= {"authorization": f"{_SIGV4} Credential={proof}", "user-agent": "slimcast"}
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"GET {path} HTTP/1.1\r\n{fields}\r\n".encode()


def _reply(link: socket.socket, limit: int) -> tuple[Version | None, bool]:
    """Return the file if it came whole, and whether the connection can be used again."""
    data = b""
    while b"\r\n\r\n" not in data:
        if len(data) > MOST_HEAD_BYTES or not (chunk := link.recv(MOST_HEAD_BYTES)):
            return None, False
        data += chunk
    head, _, body = data.partition(b"\r\n\r\n")
    headers = {name.lower(): value for name, value in _HEADERS.findall(head)}
    length = headers.get(b"content-length", b"")
    coded = b"content-encoding" in headers or b"transfer-encoding" in headers
    if coded or not head.startswith(b"HTTP/1.1 200") or not re.fullmatch(rb"\d{1,9}", length):
        return None, False
    while len(body) < int(length) <= limit and (chunk := link.recv(int(length) - len(body))):
        body += chunk
    if not (len(body) == int(length) <= limit and body.startswith(b"{")):  # as a web page does not
        return None, False
    tag = headers.get(b"etag", b"").decode("latin-1")
    return Version(body, tag or None), headers.get(b"connection", b"").lower() != b"close"
