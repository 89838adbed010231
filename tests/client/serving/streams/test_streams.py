"""Frames with their answers, from files and from a real RTSP server."""

import os
import shutil
import signal
import threading
import time
import traceback
from contextlib import closing
from itertools import islice

import av
import numpy as np
import pytest
from PIL import Image

from slimcast_client import SlimcastError, stream
from slimcast_client.serving.streams import cameras
from slimcast_client.serving.streams.addresses import CHECKS_CERTIFICATES, Address
from slimcast_client.serving.streams.pipeline import answered_frames
from slimcast_client.vision.video import Video
from slimcast_codec.packages.description import Preprocessing
from tests.support.drills.cameras import (
    HEIGHT,
    PASSWORD,
    RATE,
    WIDTH,
    Camera,
    number_in,
    numbered,
    record,
)
from tests.support.repository import Repository
from tests.support.s3 import wait_for
from tests.support.web import certificate


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "slimcast-stream"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not threads()


@pytest.fixture
def video(tmp_path):
    return record(tmp_path / "cam.mp4", range(0, 1200, 40))


@pytest.fixture
def camera(tmp_path):
    if not shutil.which("mediamtx"):
        pytest.skip("needs mediamtx on PATH")
    certificate(tmp_path)
    with Camera(tmp_path, tmp_path / "tls.pem") as camera:
        yield camera


def test_every_frame_of_a_video_gets_the_answer_that_it_gets_alone(load, video):
    model = load()
    frames = list(stream(model, video, top=2))
    assert [(f.number, number_in(f.pixels), f.skipped) for f in frames] == [
        (number, number, 0) for number in range(30)
    ]
    assert [f.seconds for f in frames] == pytest.approx(np.arange(30) * 0.04)
    assert [f.answer for f in frames] == [
        model.classify(f.pixels, 2, channels="rgb") for f in frames
    ]
    assert list(frames[0].times) == ["decode", "prepare", "inference", "answer"]


def test_a_folder_goes_in_natural_order_and_on_past_a_bad_file(load, tmp_path):
    (folder := tmp_path / "frames" / "more").mkdir(parents=True)
    for name in ("10.png", "9.PNG", ".hidden.png"):
        Image.fromarray(numbered(1)).convert("L").save(folder.parent / name)
    for name in ("notes.txt", "9b.jpg", "9c.mp4"):
        (folder.parent / name).write_text("text")
    record(folder / "a.mkv", [0, 40])
    errors, model = [], load()
    frames = list(stream(model, folder.parent, on_error=errors.append))
    assert [f.source.rpartition("/")[2] for f in frames] == ["9.PNG", "10.png", "a.mkv", "a.mkv"]
    assert [error.path.name for error in errors] == ["9b.jpg", "9c.mp4"]
    assert frames[0].seconds is None and number_in(frames[0].pixels) == 1
    with pytest.raises(SlimcastError, match=r"9b\.jpg is not an image"):
        list(stream(model, folder.parent))


def test_the_threads_work_a_little_ahead_and_stop_when_it_is_closed(load, video, monkeypatch):
    converted, picture = [], Video.picture
    monkeypatch.setattr(Video, "picture", lambda *a: converted.append(1) or picture(*a))
    frames = stream(load(), video)
    next(frames)
    wait_for(lambda: len(converted) >= 7, "the frames ahead", 20)
    assert len(threads()) == 2
    frames.close()
    assert len(converted) == 7 and not threads()


def test_the_frame_after_a_refresh_is_answered_by_the_new_release(tmp_path, no_child, video):
    repo = Repository(tmp_path)
    old, model, frames = repo.install(1), repo.device.load("model"), []
    for frame in stream(model, video):
        assert frame.answer == model.classify(frame.pixels, channels="rgb")
        frames.append(frame)
        if frame.number == 9:
            new = repo.install(2, classes=4, preprocessing=Preprocessing(16, 16, "letterbox"))
            assert model.refresh()
    assert [frame.release for frame in frames] == [old.id] * 10 + [new.id] * 20


def test_what_cannot_be_streamed_is_a_clear_error(load, video, tmp_path):
    (tmp_path / "empty").mkdir()
    model, (leader, terminal) = load(), os.openpty()
    for source, cause in (
        (0, "such as /dev/video0"),
        (tmp_path / "empty", "holds no images"),
        (tmp_path / "absent.mp4", "No such file"),
        (["rtsp://127.0.0.1/cam", video], "the only source"),
        (os.ttyname(terminal), r"cannot be opened \(Inappropriate ioctl"),  # V4L2 has asked it
    ):
        with pytest.raises(SlimcastError, match=cause):
            next(stream(model, source))
    os.close(leader), os.close(terminal)
    with pytest.raises(SlimcastError, match="--preprocess"):
        next(stream(load(preprocessing=None), video))


@pytest.mark.parametrize(("codec", "pixels"), [("rawvideo", "yuyv422"), ("mjpeg", "yuvj422p")])
def test_a_webcams_formats_are_decoded_from_a_file_in_its_place(load, tmp_path, codec, pixels):
    with av.open(path := str(tmp_path / "webcam.nut"), "w") as container:
        track = container.add_stream(codec, RATE)
        encoder = track.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = WIDTH, HEIGHT, pixels
        container.mux(track.encode(av.VideoFrame.from_ndarray(numbered(77), "rgb24")))
        container.mux(track.encode(None))
    with closing(answered_frames(load(), Address("webcam", path, "nut"), 0, 1, None)) as frames:
        assert number_in(next(frames).pixels) == 77


@pytest.mark.drill
def test_a_slow_reader_gets_the_newest_frame_and_the_count_of_the_others(load, camera):
    with closing(stream(load(), camera.address)) as frames:
        last = next(frames)
        for _ in range(2):
            wait_for(lambda last=last: camera.sent > number_in(last.pixels) + RATE // 2, "frames")
            frame = next(frames)
            sent = number_in(frame.pixels) - number_in(last.pixels)
            assert sent > 10 and frame.skipped + 1 == frame.number - last.number == sent
            assert frame.source == f"rtsp://{camera.host}"
            last = frame


@pytest.mark.drill
def test_a_slow_decoder_jumps_to_the_newest_keyframe(load, camera, monkeypatch):
    decode = Video.decode
    monkeypatch.setattr(Video, "decode", lambda *a: time.sleep(10 / RATE) or decode(*a))
    with closing(stream(load(), camera.address)) as frames:
        numbers = [number_in(frame.pixels) for frame in islice(frames, 4)]
    assert numbers == sorted(numbers) and numbers[-1] - numbers[0] > 6


@pytest.mark.drill
def test_a_stream_that_cannot_be_decoded_is_an_error(load, camera, monkeypatch):
    monkeypatch.setattr(Video, "decode", lambda *_: [])
    monkeypatch.setattr(cameras, "BLIND_SECONDS", 0.2)
    with pytest.raises(SlimcastError, match="no frame that can be decoded"):
        next(stream(load(), camera.address))


@pytest.mark.drill
def test_it_comes_back_after_a_killed_server_and_a_stall(load, camera, caplog, monkeypatch):
    monkeypatch.setattr(cameras, "READ_SECONDS", 0.4)
    monkeypatch.setattr(cameras, "FIRST_PAUSE", 0.05)

    def is_back():
        sent = camera.sent
        return next(frame for frame in frames if number_in(frame.pixels) > sent)

    with closing(stream(load(), camera.address)) as frames:
        first = next(frames)
        camera.kill()
        wait_for(lambda: "Connecting again in 0.2 s" in caplog.text, "longer pauses", 20)
        camera.start()
        second = is_back()
        caplog.clear()
        camera.server.send_signal(signal.SIGSTOP)
        wait_for(lambda: "gone silent" in caplog.text, "the stall to be noticed", 20)
        camera.server.send_signal(signal.SIGCONT)
        third = is_back()
    assert first.seconds < second.seconds < third.seconds - 0.4
    assert first.number < second.number < third.number


@pytest.mark.drill
def test_a_wrong_start_is_an_error_and_nothing_shows_the_password(load, camera, caplog, capfd):
    caplog.set_level(1, "libav")
    av.logging.set_level(av.logging.TRACE)
    model, shown, query = load(), [], "?password=hunter2 'hunter3"
    try:
        with closing(stream(model, camera.address + query)) as frames:
            shown += [repr(frames), repr(next(frames))]
        for address, cause in (
            (camera.address.replace("/cam", "/off"), "404 Not Found"),
            (camera.address.replace(f"me:{PASSWORD}@", ""), "user name and password"),
            (camera.address, "Connection refused"),
        ):
            if "refused" in cause:
                camera.kill()
            with pytest.raises(SlimcastError, match=cause) as caught:
                next(stream(model, address + query))
            assert caught.value.__context__ is None
            shown += traceback.format_exception(caught.type, caught.value, caught.tb)
    finally:
        av.logging.set_level(None)
    assert "hunter" not in "".join([*shown, caplog.text, *capfd.readouterr()])


@pytest.mark.drill
def test_a_certificate_is_checked_unless_the_address_says_not_to(
    load, camera, tmp_path, monkeypatch
):
    def first(scheme, host=camera.tls_host):
        with closing(stream(model, f"{scheme}://me:{PASSWORD}@{host}/cam")) as frames:
            return next(frames).source

    model = load()
    assert first("rtspx") == f"rtspx://{camera.tls_host}"
    if av.library_versions["libavformat"] >= CHECKS_CERTIFICATES:
        with pytest.raises(SlimcastError, match="no certificate that is trusted"):
            first("rtsps")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "tls.pem"))
        assert first("rtsps") == f"rtsps://{camera.tls_host}"
        with pytest.raises(SlimcastError, match="no certificate that is trusted"):
            first("rtsps", camera.tls_host.replace("127.0.0.1", "localhost"))
    monkeypatch.setitem(av.library_versions, "libavformat", (60, 16, 100))
    with pytest.raises(SlimcastError, match="cannot check"):
        first("rtsps")
