"""Videos as samples: which frames are chosen, and reading them again."""

import io
import os
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from slimcast_client.vision import Video
from slimcast_codec.packages.description import Columns, Head, Port
from slimcast_server.errors import SamplesError
from slimcast_server.samples import (
    Origin,
    Sample,
    choose_samples,
    find_samples,
    footage,
    is_frame,
    preferring_objects,
    read_boxes,
    read_sample,
    spool_samples,
)
from tests.support.videos import view, write_video


def chosen(path, most=1024):
    return choose_samples(find_samples(path), most)


def numbered(count):
    """Frames of one view, each with a mark in a place of its own."""
    for index in range(count):
        frame, (row, column) = view(0), divmod(index, 20)
        frame[4 * row : 4 * row + 4, 4 * column : 4 * column + 4] = 255
        yield frame


def places(files, video):
    """Say which frame each name is, by its exact pixels when the whole video is played."""
    with Video.of_file(video) as playing:
        played = [playing.picture(frame).pixels.tobytes() for frame in playing.frames()]
    return [played.index(read_sample(files.root, name).tobytes()) for name in files.names]


@pytest.mark.parametrize(
    "name, codec, gop",
    [
        ("a.MP4", "libx264", 100),
        ("a.mkv", "libx265", 8),
        ("a.avi", "mjpeg", 1),
        ("a.avi", "libx264", 8),
        ("a.ts", "libx264", 100),
        ("a@1.000s.ts", "libx265", 8),
        ("a.h264", "libx264", 8),
    ],
)
def test_frames_come_from_all_over_and_can_be_read_by_name(tmp_path, name, codec, gop):
    video = write_video(tmp_path / name, numbered(32), codec, gop)
    files = chosen(video, 6)
    found = places(files, video)
    assert len(set(found)) == 6 and found == sorted(found) and found[-1] - found[0] > 8
    assert all(map(is_frame, files.names)) and len(set(files.scenes.values())) == 1
    assert chosen(video, 6).names == files.names


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.avi"])
def test_a_recording_that_was_cut_short_gives_every_frame_that_it_has(tmp_path, name):
    video = write_video(tmp_path / name, map(view, range(24)), gop=4)
    os.truncate(video, video.stat().st_size // 2)
    found = places(chosen(video, 32), video)
    assert 8 <= len(found) < 24 and found == list(range(len(found)))


def test_recordings_joined_into_one_stream_are_all_sampled(tmp_path):
    parts = [write_video(tmp_path / "a.ts", [view(seed)] * 8).read_bytes() for seed in range(3)]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert len(set(chosen(tmp_path / "a.ts").scenes.values())) == 3


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_most_of_a_long_video_is_never_decoded(tmp_path, monkeypatch, name):
    video, decoded = write_video(tmp_path / name, numbered(300), gop=100), []
    decode = Video.decode
    monkeypatch.setattr(footage, "DECODED_PIXELS", 3 * 96 * 64)
    monkeypatch.setattr(Video, "decode", lambda self, p: decoded.append(p) or decode(self, p))
    files = chosen(video, 3)
    assert len(decoded) < 50 and max(places(files, video)) >= 100


def test_a_looped_clip_gives_more_than_its_keyframe(tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "DECODED_PIXELS", 1)
    video = write_video(tmp_path / "a.mp4", [*numbered(8)] * 40, gop=8)
    assert len(chosen(video, 8).names) == 8


def test_a_video_that_cannot_be_read_is_named(tmp_path, caplog):
    (tmp_path / "broken.mp4").write_bytes(bytes(1000))
    with pytest.raises(SamplesError, match=r"broken\.mp4 cannot be opened"):
        chosen(tmp_path / "broken.mp4")
    write_video(tmp_path / "whole.mp4", numbered(3))
    assert len(chosen(tmp_path).names) == 3 and "broken.mp4" in caplog.text


def test_a_video_is_an_input_that_no_output_may_replace(tmp_path):
    video = write_video(tmp_path / "a.mp4", numbered(1))
    assert video in find_samples(video).paths() and video in find_samples(tmp_path).paths()


def test_a_stray_video_displaces_no_labelled_image_and_gets_no_labels(tmp_path):
    for index in range(12):
        Image.fromarray(view(index + 1)).save(tmp_path / f"{index}.png")
        (tmp_path / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.2")
    write_video(tmp_path / "stray.mp4", numbered(30))
    files = chosen(tmp_path, 16)
    images = {name for name in files.names if not is_frame(name)}
    assert len(images) == 12 and len(files.names) == 16
    origins = [Origin(name, (96, 64)) for name in files.names]
    head = Head(kind="yolov8", boxes=Columns("y", 5, 0, 4), scores=Columns("y", 5, 4, 5))
    for listed in (find_samples(tmp_path), files):
        assert set(read_boxes(listed, origins, ["thing"], 1, head)) == images


def test_some_of_the_chosen_are_not_chosen_from_again(tmp_path):
    files = chosen(write_video(tmp_path / "a.mp4", numbered(6)))
    some = replace(files, names=files.names[2:4])
    assert choose_samples(some, 100) is some


@pytest.mark.parametrize("batch", ["n", 4])
@pytest.mark.parametrize("busy, kept", [(0, 20), (6, 20), (30, 40), (99, 100)])
def test_a_detector_keeps_frames_with_objects_and_some_empty_ones(batch, busy, kept):
    samples = (Sample(Origin(str(n), scene=n // 99), {"x": np.float32([[n]])}) for n in range(100))
    feeds = spool_samples(samples, [Port("x", "float32", (batch, 1))], io.BytesIO())
    fewer = preferring_objects(feeds, lambda feed: [int(n < busy) for n in feed["x"][:, 0]], 20)
    left = {int(n) for feed in fewer for n in feed["x"][:, 0]}
    assert len(left) == kept and left >= {*range(busy), 99}
