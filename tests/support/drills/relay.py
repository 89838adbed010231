"""A TCP relay on loopback that counts what a server sends, and can cut the link or flip a bit."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        relay.contacted.set()
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.target)) as server:
            while True:
                for source in select.select([client, server], [], [])[0]:
                    room = relay.cut_every - relay.sent % relay.cut_every
                    data = source.recv(min(65536, room) if source is server else 65536)
                    if not data:
                        return
                    if source is client:
                        server.sendall(data)
                        continue
                    if 0 <= (at := relay.flip_at - relay.sent) < len(data):
                        data = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
                        relay.flips += 1
                    relay.sent += len(data)
                    client.sendall(data)
                    if len(data) == room:
                        relay.cuts += 1
                        return


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target, cut_every):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.cut_every = target, cut_every
        self.sent = self.cuts = 0  # `sent` is every byte towards the device, headers included
        self.flip_at, self.flips = -1, 0
        self.contacted = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"


@contextmanager
def relay_to(port, cut_every=2**62):
    with Relay(port, cut_every) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
