"""A camera's address as people write it, made into one for FFmpeg and one for messages."""

from __future__ import annotations

import os
import re
import ssl
import string
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping, Optional
from urllib.parse import quote, unquote_to_bytes

from slimcast_client.vision.video import VideoError, pyav
from slimcast_codec.redaction import HIDDEN

MOST_CREDENTIALS = 127  # characters, once escaped. FFmpeg would silently cut off the rest
CHECKS_CERTIFICATES = (62, 12)  # libavformat in FFmpeg 8.1. An older one may ignore the option

_SCHEME = re.compile(r"(rtsp[sx]?)://(.*)", re.IGNORECASE | re.DOTALL)
_HOST = re.compile(r"(\[[\w:.%]+\]|[\w.-]+)(?::(\d{1,5}))?(?=[/?]|\Z)", re.ASCII)
_IP_ADDRESS = re.compile(r"\d+(\.\d+){3}|\[.*\]")
_MEANT_AS_ADDRESS = re.compile(r"^\W*rtsp[sx]?[:/]|://|:.*@|[?&]\w+=|password=", re.I | re.DOTALL)


@dataclass(frozen=True)
class Address:
    """Where a live source is. Only `name` may be shown."""

    name: str
    url: str = field(repr=False)
    format: str  # FFmpeg's name for it
    options: Mapping[str, str] = field(default_factory=dict, repr=False)


def live_address(source: str | os.PathLike[str]) -> Optional[Address]:
    """Return the address of a camera device or an RTSP stream, or None for any other path."""
    text = os.fspath(source)
    if os.path.lexists(text) or not _MEANT_AS_ADDRESS.search(text):
        with suppress(OSError):  # reading the file will name the cause
            if Path(text).is_char_device():
                return Address(text, text, "v4l2")
        return None
    if parts := _SCHEME.fullmatch(text.strip()):
        return _rtsp(parts[1].lower(), parts[2])
    raise VideoError(
        "A source is neither a file nor an RTSP address, and is not shown since it may hold a "
        "password; an address has the form of USER:PASSWORD@HOST:PORT/PATH after rtsp://."
    )


def _rtsp(scheme: str, rest: str) -> Address:
    host = _host_in(rest)
    given = unquote_to_bytes(os.fsencode(rest[: host.start()][:-1]))
    credentials = quote(given, safe="!$&'()*,:;=@")
    if len(credentials) > MOST_CREDENTIALS:
        raise VideoError(
            f"The user name and password are over {MOST_CREDENTIALS} characters long, once "
            "escaped; give the camera a shorter password."
        )
    path = quote(os.fsencode(rest[host.end() :]), safe=string.punctuation)
    protocol = "rtsp" if scheme == "rtsp" else "rtsps"
    url = f"{protocol}://{credentials}{'@' if credentials else ''}{host[0]}{path}"
    # Cameras also take passwords in the path. After a /, ? or #, an @ may be in either kind, so
    # a name that was taken for the host's could be a piece of one.
    is_sure = _IP_ADDRESS.fullmatch(host[1]) or not re.search("[/?#].*@", rest, re.DOTALL)
    name = f"{scheme}://{host[0] if is_sure else HIDDEN}"
    # UDP loses packets, which smears frames. Measuring the frame rate would delay the start.
    options = {"rtsp_transport": "tcp", "allowed_media_types": "video", "fpsprobesize": "0"}
    return Address(name, url, "rtsp", {**options, **_tls_options(scheme)})


def _tls_options(scheme: str) -> dict[str, str]:
    """FFmpeg accepts any certificate unless told not to. Here only rtspx:// does, as in go2rtc."""
    if scheme != "rtsps":
        return {"tls_verify": "0"} if scheme == "rtspx" else {}
    if pyav().library_versions["libavformat"] < CHECKS_CERTIFICATES:
        raise VideoError(
            "This PyAV cannot check a camera's certificate; install one with FFmpeg 8.1 or later, "
            "or write rtspx:// to connect with no check."
        )
    authorities = ssl.get_default_verify_paths().cafile  # or the file that SSL_CERT_FILE names
    return {"tls_verify": "1", **({"ca_file": authorities} if authorities else {})}


def _host_in(rest: str) -> re.Match[str]:
    """Find the host, after a password that may hold any character and before such a path."""
    starts = [0, *(at.end() for at in re.finditer("@", rest))]
    found = (_HOST.match(rest, start) for start in starts)
    hosts = [host for host in found if host and int(host[2] or 0) < 1 << 16]
    if len(hosts) > 1:
        hosts = [host for host in hosts if re.search(r"[.:]|^localhost$", host[1])] or hosts
    if len(hosts) != 1:
        cause = "has two readings" if hosts else "has no host, or a wrong port"
        raise VideoError(
            f"The RTSP address {cause}; write it as USER:PASSWORD@HOST:PORT/PATH, with %40 for "
            "any other @ and %2F for a / in the password."
        )
    return hosts[0]
