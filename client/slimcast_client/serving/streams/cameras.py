"""The newest frame of a live source, through drops and stalls."""

from __future__ import annotations

import errno
import logging
import threading
import time
from dataclasses import dataclass
from typing import Any, Generator, Iterable, Optional

from slimcast_client.serving.streams.addresses import Address
from slimcast_client.serving.streams.files import Decoded
from slimcast_client.serving.streams.stages import Stages
from slimcast_client.vision.video import Video, VideoError, pyav

CONNECT_SECONDS = 10.0
READ_SECONDS = 5.0  # FFmpeg waits twice, so a stall is noticed after twice this
BLIND_SECONDS = 30.0  # of packets that give no frame. Keyframes come more often than this
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 10.0  # seconds before connecting again, doubled each time
CLOSE_SECONDS = 1.0  # nothing can wake a thread that waits in FFmpeg, so it ends at its time-out
MOST_PACKETS = 1000  # that wait for the decoder, if no keyframe comes to replace them
JUMP_SECONDS = 2.0  # by which a camera's clock may gain on ours between two frames

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Packet:
    video: Video  # the connection that it came by, which has its decoder
    number: int
    arrived: float  # by the monotonic clock
    data: Any


@dataclass(frozen=True)
class _Frame:
    packet: _Packet  # the one that completed it
    seconds: float
    data: Any
    took: float


class Camera:
    """Receives on one thread and decodes on another, so that neither waits for what follows.

    Each frame replaces the one before. If even the decoder is too slow, each keyframe replaces
    the packets that wait for it.
    """

    def __init__(self, address: Address, stages: Stages) -> None:
        self._address, self._stop = address, stages.stopped
        self._count, self._last_frame, self._worked = 0, 0.0, threading.Event()
        packets = stages.add(
            self._packets(),
            room=MOST_PACKETS,
            supersedes=lambda packet: packet.data.is_keyframe,
            patience=CLOSE_SECONDS,
        )
        self._frames = stages.add(self._decode(packets), supersedes=lambda _: True)

    def frames(self) -> Generator[Decoded, None, None]:
        """Yield the newest frame each time. Those that are skipped are never converted to RGB."""
        for frame in self._frames:
            began = time.perf_counter()
            picture = frame.packet.video.picture(frame.data)
            took = frame.took + time.perf_counter() - began
            yield Decoded(self._address.name, frame.packet.number, frame.seconds, picture, took)

    def _packets(self) -> Generator[_Packet, None, None]:
        """Connect again and again. A source that has never given a frame is an error."""
        pause = FIRST_PAUSE
        while True:
            began, before = time.monotonic(), self._count
            cause = yield from self._connection()
            if self._stop.is_set():
                return
            # The decoder may still be at work on the first packets.
            if not self._worked.wait(FIRST_PAUSE if self._count else 0):
                raise VideoError(cause)
            if self._count > before and time.monotonic() - began > LONGEST_PAUSE:
                pause = FIRST_PAUSE
            log.warning("%s Connecting again in %g s.", cause, pause)
            if self._stop.wait(pause):
                return
            pause = min(2 * pause, LONGEST_PAUSE)

    def _connection(self) -> Generator[_Packet, None, str]:
        """Yield one connection's packets, and return why it ended.

        PyAV's errors and FFmpeg's log quote the address, so neither gets past here.
        """
        address, began = self._address, time.monotonic()
        with pyav().logging.Capture() as logged:
            try:
                video = Video(
                    address.url,
                    address.name,
                    format=address.format,
                    container_options=dict(address.options),
                    timeout=(CONNECT_SECONDS, READ_SECONDS),
                )
            except VideoError as error:
                return _why_not_opened(error, address, time.monotonic() - began)
            if self._worked.is_set():
                log.info("%s is back.", address.name)
            with video:
                return (yield from self._receive(video, logged))

    def _receive(self, video: Video, logged: list[Any]) -> Generator[_Packet, None, str]:
        self._last_frame = time.monotonic()
        try:
            for packet in video.packets():
                logged.clear()
                if (arrived := time.monotonic()) - self._last_frame > BLIND_SECONDS:
                    return f"{video.name} sends no frame that can be decoded."
                if not packet.is_corrupt:
                    yield _Packet(video, self._count, arrived, _copy(packet))
                self._count += 1
        except VideoError as error:
            timed_out = isinstance(error.__context__, pyav().error.ExitError)
            return f"{video.name} has gone silent." if timed_out else str(error)
        return f"{video.name} ended its stream."

    def _decode(self, packets: Iterable[_Packet]) -> Generator[_Frame, None, None]:
        last: Optional[_Frame] = None
        for packet in packets:
            began = time.perf_counter()
            for data in packet.video.decode(packet.data):
                self._worked.set()
                self._last_frame = time.monotonic()
                seconds = last.seconds + _step(last, packet, data.time) if last else 0.0
                yield (last := _Frame(packet, seconds, data, time.perf_counter() - began))


def _why_not_opened(error: VideoError, address: Address, waited: float) -> str:
    """Explain the failures for which FFmpeg's own words would mislead."""
    name, cause = address.name, error.__context__
    if waited >= CONNECT_SECONDS:
        return f"{name} did not answer in {CONNECT_SECONDS:g} s; check the address and the network."
    if isinstance(cause, pyav().error.HTTPUnauthorizedError):
        return f"{name} refused access (401 Unauthorized); check the user name and password."
    if address.options.get("tls_verify") == "1" and getattr(cause, "errno", 0) == errno.EIO:
        return (
            f"{name} gave no certificate that is trusted for that host; name its authority's file "
            "in SSL_CERT_FILE, or write rtspx:// to connect with no check."
        )
    return str(error)


def _step(last: _Frame, packet: _Packet, stamp: Optional[float]) -> float:
    """Return the seconds since the last frame by the camera's clock, or by ours where it jumps."""
    elapsed = packet.arrived - last.packet.arrived
    if packet.video is last.packet.video and stamp is not None and last.data.time is not None:
        step: float = stamp - last.data.time
        if 0 < step < elapsed + JUMP_SECONDS:
            return step
    return elapsed


def _copy(packet: Any) -> Any:
    """Copy a packet, since a camera device's lie in memory that goes when it is closed."""
    copied = pyav().Packet(packet.size)
    copied.update(packet)
    copied.pts, copied.dts, copied.time_base = packet.pts, packet.dts, packet.time_base
    copied.is_keyframe = packet.is_keyframe
    return copied
