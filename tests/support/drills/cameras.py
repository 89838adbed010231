"""Videos whose frames show their own numbers, and a real RTSP server on loopback that sends one."""

import base64
import hashlib
import json
import socket
import subprocess
import threading
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np

from tests.support.s3 import reserved_port, wait_for

PASSWORD = "hunter2 /?#@'é%+hunter3"
WIDTH, HEIGHT, RATE, BITS = 96, 48, 50, 12


def numbered(number):
    """A picture of `number` in binary, as dark and light bars."""
    bars = (number >> np.arange(BITS) & 1).repeat(WIDTH // BITS) * 200 + 20
    return np.broadcast_to(bars[None, :, None], (HEIGHT, WIDTH, 3)).astype(np.uint8)


def number_in(pixels):
    bars = np.asarray(pixels)[-2, WIDTH // BITS // 2 :: WIDTH // BITS, 1] > 120
    return int(bars @ (1 << np.arange(BITS)))


def _encoded(container, rate):
    options = {"preset": "ultrafast", "tune": "zerolatency", "g": "5"}
    stream = container.add_stream("libx264", RATE, options=options)
    encoder = stream.codec_context
    encoder.width, encoder.height, encoder.time_base = WIDTH, HEIGHT, Fraction(1, rate)

    def write(number, tick):
        frame = av.VideoFrame.from_ndarray(numbered(number), "rgb24")
        frame.pts, frame.time_base = tick, Fraction(1, rate)
        container.mux(stream.encode(frame))

    return write


def record(path, milliseconds):
    """Write a video with a frame at each of these times."""
    with av.open(str(path), "w") as container:
        write = _encoded(container, 1000)
        for number, tick in enumerate(milliseconds):
            write(number, tick)
    return path


def played(path):
    """Return the time and the pixels of each frame of a video."""
    with av.open(str(path)) as container:
        return [(each.time, each.to_ndarray(format="rgb24")) for each in container.decode(video=0)]


class Camera:
    """MediaMTX, with a thread that publishes to it. A reader needs `PASSWORD`.

    Given a PEM file with a `certificate` and its key, it also listens with TLS at `tls_host`.
    """

    def __init__(self, folder, certificate=None):
        self.host, self.sent = f"127.0.0.1:{reserved_port()}", 0
        self.address = f"rtsp://me:{PASSWORD}@{self.host}/cam"
        self._settings, self._stopped = folder / "mediamtx.yml", threading.Event()
        self._publisher = None
        digest = base64.b64encode(hashlib.sha256(PASSWORD.encode()).digest()).decode()
        others = ("rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback")
        settings = {
            **dict.fromkeys(others, False),
            "rtspAddress": self.host,
            "rtspTransports": ["tcp"],
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": "me", "pass": f"sha256:{digest}", "permissions": [{"action": "read"}]},
            ],
            "paths": {"cam": {}, "off": {}},
        }
        if certificate:
            self.tls_host = f"127.0.0.1:{reserved_port()}"
            settings.update(rtspEncryption="optional", rtspsAddress=self.tls_host)
            settings.update(rtspServerKey=str(certificate), rtspServerCert=str(certificate))
        self._settings.write_text(json.dumps(settings))

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self._settings.with_suffix(".log").open("ab") as log:
            self.server = subprocess.Popen(["mediamtx", self._settings], stdout=log, stderr=log)
        wait_for(self._listens, "the RTSP server")
        self._stopped.clear()
        before, self._publisher = self.sent, threading.Thread(target=self._publish, daemon=True)
        self._publisher.start()
        wait_for(lambda: self.sent > before, "the first frame", 20)

    def kill(self):
        self.server.kill()
        self.server.wait()
        self._stopped.set()
        if self._publisher:
            self._publisher.join()

    def _listens(self):
        assert self.server.poll() is None, self._settings.with_suffix(".log").read_text()
        with suppress(OSError), socket.create_connection(tuple(self.host.split(":"))):
            return True

    def _publish(self):
        address, options = f"rtsp://{self.host}/cam", {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(address, "w", "rtsp", options) as container:
            write = _encoded(container, RATE)
            while not self._stopped.wait(1 / RATE):
                write(self.sent, self.sent)
                self.sent += 1
