import os
import sys

import numpy as np
import pytest

from slimcast_client.vision.video import Video, VideoError

av = pytest.importorskip("av")
from tests.support.videos import view, write_video  # noqa: E402

BARS = np.array([[220, 30, 30], [30, 220, 30], [30, 30, 220], [240, 240, 240], [12, 12, 12]], "u1")


def pictures(path):
    with Video.of_file(path) as video:
        return [video.picture(frame).pixels for frame in video.frames()]


def error(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize(
    "name, codec",
    [
        ("a.mp4", "libx264"),
        ("a.MKV", "libx265"),
        ("a.avi", "mjpeg"),
        ("a.avi", "libx264"),
        ("a.ts", "libx265"),
        ("a%d.mov", "mjpeg"),
        ("a.webm", "libvpx-vp9"),
    ],
)
def test_every_frame_comes_back_in_order(tmp_path, name, codec):
    shown = [view(seed) for seed in range(6)]
    seen = pictures(write_video(tmp_path / name, shown, codec))
    assert len(seen) == 6 and max(map(error, seen, shown)) < 8


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("matrix", ["bt601", "bt709", "bt2020"])
def test_colours_follow_the_range_and_the_matrix(tmp_path, matrix, full):
    shown = BARS[None].repeat(32, 0).repeat(32, 1)
    (seen,) = pictures(write_video(tmp_path / "a.mp4", [shown], matrix=matrix, full=full))
    assert np.abs(seen[16, 16::32].astype(int) - BARS).max() <= 3


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older PyAV cannot write a rotation")
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_turned_video_is_upright(tmp_path, quarters, mirrored):
    path = write_video(tmp_path / "a.mp4", [view(0)] * 2, turn=(90 * quarters, mirrored))
    upright = np.rot90(view(0), quarters)
    assert error(pictures(path)[1], upright[:, ::-1] if mirrored else upright) < 8


def test_a_tag_that_is_not_utf_8_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.avi", [np.zeros((48, 64, 3), np.uint8)] * 2, "mjpeg")
    data = path.read_bytes()
    assert b"Lavf" in data
    path.write_bytes(data.replace(b"Lavf", b"Caf\xe9"))
    assert len(pictures(path)) == 2


def test_the_size_may_change_on_the_way(tmp_path):
    parts = [write_video(tmp_path / "a.ts", [view(0, (w, 64))]).read_bytes() for w in (96, 48)]
    (tmp_path / "b.ts").write_bytes(b"".join(parts))
    assert [each.shape[1] for each in pictures(tmp_path / "b.ts")] == [96, 48]


@pytest.mark.parametrize(
    "name, codec", [("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.avi", "mjpeg")]
)
def test_a_recording_that_was_cut_short_gives_its_whole_frames(tmp_path, name, codec):
    shown = [view(seed) for seed in range(20)]
    path = write_video(tmp_path / name, shown, codec, gop=1)
    os.truncate(path, path.stat().st_size * 2 // 3)
    seen = pictures(path)
    assert 8 < len(seen) < 20 and max(map(error, seen, shown)) < 8


def test_an_mp4_that_lost_its_index_is_named(tmp_path):
    path = write_video(tmp_path / "cam.mp4", map(view, range(9)))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(VideoError, match=r"cam\.mp4 cannot be opened"):
        pictures(path)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_under_a_videos_suffix_opens_nothing(tmp_path, playlist):
    write_video(tmp_path / "other.ts", [view(0)] * 3)
    (tmp_path / "a.mp4").write_text(playlist)
    with pytest.raises(VideoError, match="is not a video"):
        pictures(tmp_path / "a.mp4")


def test_a_file_name_is_never_taken_for_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "b.ts", [view(0)])
    write_video(tmp_path / "concat:b.ts", [view(1)] * 2)
    assert len(pictures(tmp_path.relative_to(tmp_path) / "concat:b.ts")) == 2


def test_without_pyav_the_error_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "a.mp4").touch()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(VideoError, match=r"slimcast\[video\]"):
        pictures(tmp_path / "a.mp4")
