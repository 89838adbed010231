"""Which samples are near copies, and which are of one scene."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from slimcast_codec.packages.description import Port
from slimcast_server.samples import (
    Origin,
    Sample,
    choose_samples,
    find_samples,
    scenes,
    spool_samples,
)
from tests.support.videos import write_video


def photo(seed, size=(160, 120)):
    """Detail at two scales, as a photo has."""
    rng = np.random.default_rng(seed)
    layers = (rng.integers(20, 110, (size[1] // n, size[0] // n, 3), np.uint8) for n in (4, 30))
    return sum(np.array(Image.fromarray(layer).resize(size)) for layer in layers)


def filmed(seed, moment):
    """A fixed camera's frame: it shakes, the light changes, and things cover a fifth of it."""
    rng = np.random.default_rng([seed, moment])
    frame = np.roll(photo(seed), rng.integers(-2, 3, 2), (0, 1))
    for left, top in rng.integers(0, (130, 60), (2, 2)):
        frame[top : top + 60, left : left + 30] = photo(rng.integers(100, 9999), (30, 60))
    light = np.linspace(*rng.uniform(0.3, 1, 2), 160)[:, None]
    return noisy(255 * light * (frame / 255) ** rng.uniform(0.6, 1.6), moment)


def noisy(frame, seed):
    noise = np.random.default_rng(seed).normal(0, 1.5, frame.shape)
    return (frame + noise).clip(0, 255).astype("u1")


def text(words, size):
    image = Image.new("L", size, 235)
    ImageDraw.Draw(image).text((6, 0), words, 20, ImageFont.load_default(size[1] * 0.7))
    return np.array(image)


def chosen(folder, pictures, most=1024, suffix="png"):
    folder.mkdir(exist_ok=True)
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / f"{index:03}.{suffix}", compress_level=0)
    return choose_samples(find_samples(folder), most)


def numbers(files):
    """Number the scenes in their order of appearance."""
    order = list(dict.fromkeys(files.scenes.values()))
    return [order.index(files.scenes[name]) for name in files.names]


def test_each_fixed_camera_is_one_scene_whatever_happens_before_it(tmp_path):
    frames = [filmed(camera, moment) for moment in range(8) for camera in range(3)]
    assert numbers(chosen(tmp_path, frames, suffix="jpg")) == [0, 1, 2] * 8


def test_a_cut_begins_a_scene_and_another_file_does_not(tmp_path):
    write_video(tmp_path / "a.mp4", [filmed(moment // 3, moment) for moment in range(6)])
    write_video(tmp_path / "b.mkv", [filmed(0, moment) for moment in range(10, 18)])
    assert numbers(chosen(tmp_path, [filmed(1, 20)])) == [0, 1, 1, 1, 0, 0, 0, *[1] * 8]


def test_a_camera_that_turns_slowly_comes_to_new_scenes(tmp_path):
    wide = photo(0, (400, 120))
    found = numbers(chosen(tmp_path, (wide[:, x : x + 160] for x in range(0, 240, 8))))
    assert found == sorted(found) and 3 <= found[-1] <= 8


def test_a_bare_wall_is_one_scene(tmp_path):
    frames = [np.full((120, 160, 3), 150 + 4 * moment, "u1") for moment in range(6)]
    for moment, frame in enumerate(frames):
        frame[40:90, 20 * moment : 20 * moment + 40] = photo(moment, (40, 50))
    assert numbers(choose_samples(find_samples(write_video(tmp_path / "a.mp4", frames)))) == [0] * 6


@pytest.mark.parametrize(
    "picture",
    [
        photo,
        lambda n: np.pad(photo(n), ((30, 30), (0, 0), (0, 0))),
        lambda n: photo(n, (32, 32)),
        lambda n: text(f"Invoice number {1000 + n}", (320, 32)),
        lambda n: text(f"AB {100 + n}", (256, 96)),
        lambda n: np.roll(text("7", (28, 28)), divmod(n, 5), (0, 1)),
        lambda n: np.roll(text("7", (128, 128)), 3 * n, 1),
    ],
)
def test_distinct_pictures_are_each_a_scene(tmp_path, picture):
    assert numbers(chosen(tmp_path, map(picture, range(16)))) == list(range(16))


def test_of_many_distinct_photos_a_fixed_draw_is_taken(tmp_path):
    files = chosen(tmp_path, map(photo, range(12)), 5)
    drawn = random.Random(0).sample(find_samples(tmp_path).names, 12)
    assert set(files.names) == set(drawn[:5])


def test_near_copies_count_once_but_a_small_object_is_no_copy(tmp_path):
    frames = [noisy(photo(0), moment) for moment in range(12)]
    frames[5][50:53, 70:73] = frames[9][20:23, 30:33] = 255
    assert chosen(tmp_path, frames).names == ("000.png", "005.png", "009.png")


def test_pictures_of_two_classes_are_never_copies(tmp_path):
    for seed, name in enumerate(("faulty", "sound")):
        chosen(tmp_path / name, [noisy(photo(0), seed)])
    assert numbers(choose_samples(find_samples(tmp_path))) == [0, 0]


def test_a_rare_scene_is_not_crowded_out(tmp_path):
    frames = [*(filmed(0, moment) for moment in range(18)), photo(1), photo(2)]
    assert numbers(chosen(tmp_path, frames, 5)) == [0, 0, 0, 1, 2]


def test_a_scene_outlasts_what_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(scenes, "REMEMBERED", 4)
    frames = [photo(50 + n) if n % 2 else filmed(0, n) for n in range(16)]
    assert numbers(chosen(tmp_path, frames))[::2] == [0] * 8


def tensor_scenes(arrays):
    samples = [Sample(Origin(""), {"x": array[None]}) for array in arrays]
    feeds = spool_samples(samples, [Port("x", "float32", ("n", *arrays[0].shape))], io.BytesIO())
    assert feeds.samples == len(arrays)
    return feeds.scenes


def test_tensors_that_are_near_copies_share_a_scene():
    rng = np.random.default_rng(0)
    clips = [each + rng.normal(0, 0.01, (10, 64, 8, 8)) for each in rng.random((3, 64, 1, 1))]
    assert tensor_scenes(np.concatenate(clips)) == 3


def test_frames_saved_as_tensors_share_a_scene():
    assert tensor_scenes([filmed(n % 2, n).transpose(2, 0, 1) / 64 - 2 for n in range(10)]) == 2


@pytest.mark.parametrize(
    "tensor",
    [
        lambda rng: 1000 + rng.random((3, 8, 8)),
        lambda rng: rng.random((3, 64, 64)),
        lambda rng: rng.random(2),
        lambda rng: np.pad(rng.integers(1, 30000, 4), (0, 124)),
        lambda rng: rng.random(40) * np.r_[1e6, np.ones(39)],
    ],
)
def test_independent_tensors_are_each_a_scene(tensor):
    rng = np.random.default_rng(0)
    assert tensor_scenes([tensor(rng) for _ in range(30)]) == 30
