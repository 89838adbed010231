"""Runs on footage: whole scenes are held out, or the user says that there are no others."""

from random import Random

import pytest
from PIL import Image

from slimcast_server.samples import SampleFiles, held_out_scenes
from slimcast_server.training import DataError, Settings, load_splits, train
from tests.support import detectors
from tests.support.videos import footage, write_video


def scenes_of(files):
    return {files.scenes[name] for name in files.names}


def filmed(root, folders, frames=10):
    """Save a scene's frames in each of the folders."""
    for number, picture in enumerate(footage(len(folders), frames)):
        (folder := root / folders[number // frames]).mkdir(exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number:02}.png")
    return root


@pytest.mark.parametrize(("scenes", "frames", "held"), [(18, 3, 18), (4, 10, 10)])
def test_whole_scenes_of_a_video_are_held_out(tmp_path, scenes, frames, held):
    splits = load_splits(write_video(tmp_path / "cam.mp4", footage(scenes, frames)))
    assert (splits.scenes, len(splits.test.names), splits.shares_scenes) == (scenes, held, False)
    assert not scenes_of(splits.train) & scenes_of(splits.test)


def test_another_camera_in_val_is_a_scene_that_is_held_out(tmp_path):
    splits = load_splits(filmed(tmp_path, ["train", "val"]))
    assert splits.scenes == 2 and not splits.shares_scenes


def test_a_folder_is_held_out_whole_unless_it_is_a_class_to_learn(tmp_path):
    filmed(tmp_path, "abcd")
    assert len({name[0] for name in load_splits(tmp_path).test.names}) == 1
    splits = load_splits(tmp_path, every_class=True)
    assert splits.shares_scenes and splits.classes == tuple("abcd")


@pytest.mark.parametrize("seed", range(20))
def test_long_scenes_leave_most_frames_to_train_on(tmp_path, seed):
    lengths = Random(seed).choices([1, 2, 60, 130], k=16)
    scenes = {
        f"{seed}.mp4@{scene}.000s+{frame}": scene
        for scene, length in enumerate(lengths)
        for frame in range(length)
    }
    held = held_out_scenes(SampleFiles(tmp_path, tuple(scenes), True, scenes=scenes))
    assert 8 <= len(held) <= len(scenes) / 3
    assert len(held) == sum(lengths[scene] for scene in {scenes[name] for name in held})


@pytest.mark.parametrize("folders", [("ok", "faulty"), ("train", "val")])
def test_one_scene_in_two_folders_is_known_for_one(tmp_path, folders):
    for number, picture in enumerate(footage(1, 32)):
        (folder := tmp_path / folders[number // 16]).mkdir(exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number:02}.png")
    splits = load_splits(tmp_path)
    assert splits.scenes == 1 and splits.shares_scenes
    last = [*range(12, 16), *range(28, 32)] if "ok" in folders else [*range(16, 32)]
    assert sorted(int(name[-6:-4]) for name in splits.test.names) == last


def test_a_trained_model_needs_several_scenes_or_the_option_and_its_cost_says_which(tmp_path):
    (model := tmp_path / "net.onnx").write_bytes(detectors.detector().SerializeToString())
    video = write_video(tmp_path / "cam.mp4", footage(2, 12))
    options = {"epochs": 1, "batch_size": 8, "mixed_precision": False, "max_drop": 100, "bases": 5}
    with pytest.raises(DataError, match=r"show 2 scenes.*--same-scenes"):
        train(model, video, tmp_path / "run", Settings(**options))

    result = train(model, video, tmp_path / "run", Settings(**options, same_scenes=True))
    assert (result.scenes, result.same_scenes) == (2, True)
    assert "on 8 images of the 2 scenes that it was trained on" in str(result.change)


def test_a_run_from_before_scenes_keeps_its_images_but_holds_out_a_video_s_scenes(tmp_path, caplog):
    for number, picture in enumerate(footage(1, 20)):
        Image.fromarray(picture).save(tmp_path / f"{number}.png")
    before = load_splits(tmp_path, hold_out="contents")
    video = write_video(tmp_path / "cam.mp4", footage(1, 20))
    after = load_splits(tmp_path, hold_out="contents")
    assert (after.train.names, after.test.names) == (before.train.names, before.test.names)
    assert not after.shares_scenes and "Skipping the videos" in caplog.text
    assert load_splits(video, hold_out="contents").shares_scenes
