"""A folder store, served on loopback as slowly as a link would carry it."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import getproxies

from slimcast_server.reporting.links import Connection

CHUNK_SECONDS = 0.02


@contextmanager
def throttled(store: Path, link: Connection) -> Iterator[str]:
    """Serve the store and yield its address. No proxy could reach it, so none is used."""
    files = {f"/{path.relative_to(store)}": path for path in store.rglob("*") if path.is_file()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            time.sleep(link.asking)
            if self.path not in files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(files[self.path].stat().st_size))
            self.end_headers()
            due = time.monotonic()
            with files[self.path].open("rb") as file:
                while chunk := file.read(1 + int(CHUNK_SECONDS / link.sending(1))):
                    due += link.sending(len(chunk))
                    time.sleep(max(0, due - time.monotonic()))
                    self.wfile.write(chunk)

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[CHUNK_SECONDS], daemon=True).start()
        before = os.environ.get("no_proxy")
        os.environ["no_proxy"] = f"127.0.0.1,{getproxies().get('no', '')}"
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            if before is None:
                del os.environ["no_proxy"]
            else:
                os.environ["no_proxy"] = before
            server.shutdown()
