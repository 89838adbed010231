"""A store behind a CDN or any static web server."""

from __future__ import annotations

import os
from contextlib import contextmanager
from functools import partial
from ipaddress import ip_address
from typing import ContextManager, Iterator, Mapping, Optional
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from slimcast_client.errors import SettingError, StoreError
from slimcast_client.stores.base import Body, Link, Version
from slimcast_client.stores.proxies import Routes
from slimcast_client.stores.replies import Reply, connection_error, open_blob, status_error
from slimcast_client.stores.tls import Tls
from slimcast_codec.redaction import redacted

MAX_REDIRECTS = 5


class WebStore:
    """The address's password and query, and the link's headers, go to its host and nowhere else."""

    def __init__(self, address: str, link: Link) -> None:
        try:
            url = urlsplit(address)
            usable = url.hostname and url.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise SettingError("The store's address is not a URL such as https://host/prefix.")
        credentials, _, host = url.netloc.rpartition("@")
        self._root = f"{url.scheme}://{host}{url.path.rstrip('/')}"
        self._query = f"?{url.query}" if url.query else ""
        password = urllib3.make_headers(basic_auth=unquote(credentials) or None)
        given = (*password.items(), *link.headers.items())
        self._headers = {name.title(): value for name, value in given}
        exposed = url.scheme == "http" and not _is_loopback(url.hostname or "")
        if exposed and (given or url.query) and os.environ.get("SLIMCAST_ALLOW_HTTP") != "1":
            raise SettingError(
                "Over http://, anyone on the network could read the store's password, token or "
                "headers; use https://, or set SLIMCAST_ALLOW_HTTP=1 on a network that you trust."
            )
        self._routes, self._stall = Routes(Tls.of(link)), link.stall

    def __str__(self) -> str:
        return redacted(self._root)

    def read(self, key: str, limit: int, known: Optional[Version] = None) -> Version:
        headers = {"Cache-Control": "no-cache"}
        if known and known.tag:  # an ETag ends in a quote; a date does not
            headers["If-None-Match" if known.tag.endswith('"') else "If-Modified-Since"] = known.tag
        with self._get(key, headers) as reply:
            if known and reply.status == 304:
                return known
            tag = reply.headers.get("etag") or reply.headers.get("last-modified")
            return Version(reply.small_file(limit), tag)

    def open(self, key: str, start: int, size: int) -> ContextManager[Body]:
        return open_blob(partial(self._get, key), start, size)

    def write(self, key: str, data: bytes) -> None:
        raise StoreError(f"{self} can only be read; write to the bucket or folder behind it.")

    @contextmanager
    def _get(self, key: str, headers: Mapping[str, str]) -> Iterator[Reply]:
        where = f"{self}/{key}"
        try:
            response = self._follow(f"{self._root}/{key}{self._query}", headers)
            try:
                if response.status not in (200, 206, 304):
                    raise status_error(response.status, where, ranged="Range" in headers)
                if response.status == 304:
                    response.drain_conn()  # there is no body, and the next poll reuses the link
                yield Reply(where, response.status, response.headers, response.read)
            finally:
                _close(response)
        except urllib3.exceptions.HTTPError as error:
            at_proxy = isinstance(error, urllib3.exceptions.ProxyError)
            raise connection_error(error, where, at_proxy=at_proxy) from None

    def _follow(self, url: str, headers: Mapping[str, str]) -> urllib3.BaseHTTPResponse:
        """Follow redirects, each by its own proxy. Only the store's own host gets its tokens."""
        for redirects_left in range(MAX_REDIRECTS, -1, -1):
            own = urlsplit(url)[:2] == urlsplit(self._root)[:2]
            response = self._routes.pool_for(url, own_host=own).request(
                "GET",
                url,
                headers={**(self._headers if own else {}), **headers},
                timeout=self._stall,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
                enforce_content_length=True,
            )
            location = response.get_redirect_location()
            if not location or not redirects_left:
                break
            _close(response)
            try:
                url = urljoin(url, location)
            except ValueError:
                break
        return response


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _close(response: urllib3.BaseHTTPResponse) -> None:
    response.close()
    response.release_conn()
