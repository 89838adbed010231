"""A static web server on loopback, with the faults that real ones have."""

import datetime
import hashlib
import ipaddress
import re
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Optional
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PORTAL = b"\r\n<!DOCTYPE html><html><body>Please sign in to use the Wi-Fi.</body></html>"


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)  # a Content-Length of None leaves it out
    cut_after: Optional[int] = None
    stall: bool = False  # fall silent at the cut rather than hang up


@dataclass(frozen=True)
class Exchange:
    path: str
    headers: dict
    status: int
    sent: int


def portal(answer):
    return Answer(200, PORTAL, {"Content-Type": "text/html"})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path  # a proxy is sent the whole URL
        fault = server.blob_fault if "/blobs/" in path else server.record_fault
        answer = self.right_answer(server.root / path.lstrip("/"))
        answer = (fault(answer) if fault else None) or answer
        body = answer.body[: answer.cut_after]
        server.log.append(Exchange(self.path, dict(self.headers), answer.status, len(body)))
        with suppress(OSError):
            self.send_response(answer.status)
            for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
            if answer.stall:
                self.rfile.read(1)

    def do_CONNECT(self):
        self.send_error(407)

    def right_answer(self, file):
        if not file.is_file():
            return Answer(404)
        data = file.read_bytes()
        tag = f'"{hashlib.sha256(data).hexdigest()[:16]}"'
        if self.headers["If-None-Match"] == tag:
            return Answer(304)
        if not (asked := re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")):
            return Answer(200, data, {"ETag": tag})
        start = int(asked[1])
        if start >= len(data):
            return Answer(416)
        span = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return Answer(206, data[start:], {"Content-Range": span})

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    """A fault is given the right answer, and changes it or returns another."""

    blob_fault = record_fault = None

    def __init__(self, root, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.root, self.log = root, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def blob_bytes(self):
        return sum(exchange.sent for exchange in self.log if "/blobs/" in exchange.path)


@contextmanager
def web_server(root, tls=None, handler=Handler):
    with WebServer(root, handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def certificate(folder, starts_in_days=-1):
    """Write a self-signed tls.pem, with its key, and return a server's context that uses it."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "store")])
    start = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(starts_in_days)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, start, start + datetime.timedelta(90)
    ).add_extension(loopback, critical=False)
    pem, path = serialization.Encoding.PEM, folder / "tls.pem"
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context
