"""Making sense of HTTP replies and broken connections, for S3 and plain web servers alike."""

from __future__ import annotations

import re
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Callable, ContextManager, Iterator, Mapping, Optional

import msgspec

from slimcast_client.errors import (
    AccessError,
    AlteredError,
    ClockError,
    LinkError,
    MissingError,
    PortalError,
    StoreError,
)
from slimcast_client.stores.base import Body, Read, read_within
from slimcast_client.stores.content_coding import compressions, decompressed

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-\d+/(\d{1,19}|\*)")
_SNIFF_BYTES = 512
_LENGTH = re.compile(r"[0-9]{1,19}")

# What the operating system and OpenSSL say, and how to put it to a person. Their own text is
# never shown, because the libraries wrap it in URLs that may carry credentials.
_LINK_CAUSES = (
    (r"refused", "the connection was refused"),
    (r"timed out|timeout", "the link stalled"),
    (r"resolve|name resolution|not known", "its host name could not be looked up"),
    (r"unreachable|no route", "the network is unreachable"),
    (r"wrong.version.number|record.layer", "it does not speak TLS on that port"),
)


class UnusableRangeError(StoreError):
    """The server refused a range, or sent something that cannot be placed in the file."""


@dataclass(frozen=True)
class Reply:
    where: str
    status: int
    headers: Mapping[str, str]  # looked up in lower case
    read: Read  # the body as it was sent

    def small_file(self, limit: int) -> bytes:
        """Read a JSON file, which unlike a web page cannot begin with a tag."""
        read = decompressed(self.read, self._encoding, self.where)
        opening = read(_SNIFF_BYTES)
        if opening.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise portal_error(self.where)
        data = read_within(read, limit, self.where, opening)
        framed = "content-length" in self.headers or "transfer-encoding" in self.headers
        if not framed and not _is_json(data):  # then nothing else shows that the link was cut
            raise link_error(self.where, "the reply ended early")
        return data

    def blob(self, asked: int, size: int) -> Body:
        """Place the body in a blob of `size` bytes, which was `asked` for from that byte on.

        The status is no guide: some servers honour a range and say 200.
        """
        first = self._first_byte(asked, size)
        if first is not None:
            return Body(first, decompressed(self.read, self._encoding, self.where))
        if self._is_page:
            raise portal_error(self.where)
        if asked:
            raise _unusable_range(self.where)
        raise altered_error(self.where, "size")

    @property
    def _encoding(self) -> str:
        return self.headers.get("content-encoding", "")

    @property
    def _is_page(self) -> bool:
        return "html" in self.headers.get("content-type", "").lower()

    def _first_byte(self, asked: int, size: int) -> Optional[int]:
        length = self.headers.get("content-length", "")
        if not compressions(self._encoding):  # or ranges and lengths count the compressed bytes
            if stated := _CONTENT_RANGE.fullmatch(self.headers.get("content-range", "")):
                fits = int(stated[1]) <= asked and stated[2] in ("*", str(size))
                return int(stated[1]) if fits else None
            if _LENGTH.fullmatch(length):
                return size - int(length) if size - int(length) in (0, asked) else None
        return None if asked or self._is_page else 0


@contextmanager
def open_blob(
    get: Callable[[Mapping[str, str]], ContextManager[Reply]], start: int, size: int
) -> Iterator[Body]:
    """Open a blob from `start` on, or from byte 0 if that fails. `get` takes the headers."""
    if start:
        with suppress(UnusableRangeError), get({"Range": f"bytes={start}-"}) as reply:
            yield reply.blob(start, size)
            return
    with get({}) as reply:
        yield reply.blob(0, size)


def status_error(status: int, where: str, *, ranged: bool = False) -> StoreError:
    """Explain a status that any web server, CDN or proxy may give."""
    if ranged and status in (400, 416, 501):
        return _unusable_range(where)
    if status in (404, 410):
        return MissingError(f"{where} does not exist; check the address, or publish it again.")
    if status in (401, 403):
        return AccessError(
            f"The web server, or a CDN or proxy before it, denied {where} (HTTP {status}); check "
            "the name and channel, any password, token or header, and its access rules."
        )
    if status == 407:
        return AccessError(
            f"The proxy requires a password before it passes on {where}; put the user and "
            "password in the URLs in http_proxy and https_proxy."
        )
    if status in (302, 303, 511):
        return portal_error(where)
    if status in (408, 429) or (status >= 500 and status != 501):
        return LinkError(f"{where} answered with HTTP {status}; try again later.")
    return StoreError(f"{where} answered with HTTP {status}; check the store's address.")


def connection_error(error: Exception, where: str, *, at_proxy: bool = False) -> StoreError:
    text = str(error).lower()
    if tunnel := re.search(r"tunnel connection failed: (\d+)", text):
        if tunnel[1] == "407":
            return status_error(407, where)
        return link_error(where, f"the proxy answered with HTTP {tunnel[1]}")
    if at_proxy:
        where = f"the proxy for {where}"
    if re.search(r"alert[ _](\w+[ _])?(certificate|unknown.ca)", text):  # the server's verdict
        return AccessError(
            f"The server of {where} wants a client certificate that it trusts; check that this "
            "device's is given, and has not expired."
        )
    if "certificate is not yet valid" in text or "certificate has expired" in text:
        return clock_error(f"The TLS certificate of {where} is not valid at this time")
    if "certificate" in text:
        return StoreError(
            f"The TLS certificate of {where} is not trusted; sign in to the network if it has a "
            "captive portal, or name the certificate's authority with --ca or `ca`."
        )
    causes = (cause for pattern, cause in _LINK_CAUSES if re.search(pattern, text))
    return link_error(where, next(causes, "the connection broke"))


def link_error(where: str, cause: str) -> LinkError:
    return LinkError(f"The link to {where} failed: {cause}; check the network and try again.")


def clock_error(symptom: str) -> ClockError:
    now = time.strftime("%Y-%m-%d %H:%M", time.gmtime())
    return ClockError(
        f"{symptom}, and this machine's clock says {now} UTC; if that is wrong, set the clock."
    )


def portal_error(where: str) -> PortalError:
    return PortalError(
        f"A web page came in place of {where}, which suggests a captive portal; sign in to the "
        "network, or check the store's address."
    )


def altered_error(where: str, aspect: str) -> AlteredError:
    return AlteredError(
        f"{where} does not have the {aspect} that was signed, so it was changed in the store or on "
        "its way; clear the cache of any CDN or proxy, or publish the release again."
    )


def _unusable_range(where: str) -> UnusableRangeError:
    return UnusableRangeError(f"{where} cannot be fetched in parts; fetch it whole.")


def _is_json(data: bytes) -> bool:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
