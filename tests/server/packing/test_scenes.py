"""Footage of few scenes: what is held out, what stands in for other scenes, and what is claimed."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

from slimcast_codec.packages.description import Change, Scenes
from slimcast_server import packing
from slimcast_server.errors import SamplesError, TargetError
from slimcast_server.fidelity import Estimate, Fidelity, Gate
from slimcast_server.fidelity.figures.scenes import by_scenes
from slimcast_server.graphs import Notes, write_notes
from slimcast_server.packing.calibrated import Calibrated
from slimcast_server.samples import choose_samples, find_samples, held_out_scenes
from tests.support import detectors
from tests.support.graphs import classifier, smooth_noise
from tests.support.videos import footage, view, write_video

OTHER_SCENES = np.stack([view(seed, (12, 12)) for seed in range(500, 700)])
OTHER_SCENES = OTHER_SCENES.transpose(0, 3, 1, 2).astype("f4") / 255


@pytest.fixture
def calibrations(monkeypatch):
    """Collect the calibrated model of each rounding."""
    found, round_once = [], Calibrated.round

    def noting(model, *arguments):
        found.append(model)
        return round_once(model, *arguments)

    monkeypatch.setattr(Calibrated, "round", noting)
    return found


@pytest.fixture
def dull(tmp_path):
    """One dim, grey frame."""
    (folder := tmp_path / "dull").mkdir()
    Image.fromarray(view(0) // 4).convert("L").save(folder / "frame.png")
    return folder


def origins(feeds):
    return [each for batch in range(len(feeds)) for each in feeds.origins_of(batch)]


def test_one_dull_frame_gives_a_package_that_holds_on_other_scenes(packed, dull):
    safe = packed(classifier(), data=dull, preprocess="unit")
    assert safe.kl(x=OTHER_SCENES) <= safe.result.drift.value <= 0.02
    assert safe.result.scenes == 1 and safe.result.fidelity.agreement is None
    assert "only 1 scene;" in packing.inspect(safe.result.path).drift.evidence
    with pytest.raises(TargetError, match="from only 1 scene"):
        packed(classifier(), data=dull, preprocess="unit", ratio=14)


def test_the_same_scenes_give_a_smaller_package_that_claims_no_others(packed, tmp_path):
    video = write_video(tmp_path / "cam.mp4", footage(1, 6))
    safe, same = (
        packed(detectors.detector(), data=video, same_scenes=same).result for same in (False, True)
    )
    assert same.bytes < 0.95 * safe.bytes and same.fidelity.boxes.kept
    assert "unknown on any other" in packing.inspect(same.path).drift.evidence


def test_a_fixed_batch_is_filled_from_few_scenes(packed, tmp_path):
    video = write_video(tmp_path / "cam.mp4", footage(3, 4))
    result = packed(classifier(batch=5), data=video, preprocess="unit").result
    assert result.drift.scenes == Scenes(3, widened=True) and result.drift.value <= 0.02


@pytest.mark.parametrize("scenes, widened", [(6, True), (34, False)])
def test_no_scene_is_in_two_roles(packed, calibrations, tmp_path, scenes, widened):
    video = write_video(tmp_path / "cam.mp4", footage(scenes, 5))
    result = packed(classifier(), data=video, preprocess="unit").result

    roles = calibrations[0].roles
    parts = [origins(each) for each in (roles.calibration, roles.search.feeds, roles.check.feeds)]
    assert sum(len({each.scene for each in part}) for part in parts) == scenes == result.scenes
    assert max(Counter(each.scene for part in parts for each in part).values()) == 4
    assert result.drift.scenes == Scenes(scenes, widened)
    assert (result.fidelity.agreement is None) == widened


def test_a_run_s_model_is_checked_on_the_scenes_that_it_was_tested_on(
    packed, calibrations, tmp_path
):
    video, model = write_video(tmp_path / "cam.mp4", footage(20, 2)), classifier()
    write_notes(model, Notes(changes=(Change(step="pruning", figure="mAP", drop=1, samples=8),)))
    packed(model, data=video, preprocess="unit")
    checked = {each.name for each in origins(calibrations[0].roles.check.feeds)}
    assert checked == set(held_out_scenes(choose_samples(find_samples(video))))


def test_the_same_scenes_must_show_a_detector_something(packed, dull):
    with pytest.raises(SamplesError, match="finds nothing in these scenes"):
        packed(detectors.detector(bias=-4.75), data=dull, same_scenes=True)


def test_tensors_that_are_all_alike_are_refused_with_advice_that_works(packed):
    alike = {"x": smooth_noise(1, 3, 12, 12) + 0.01 * smooth_noise(64, 3, 12, 12, seed=1)}
    with pytest.raises(SamplesError, match=r"count as 1 scene.*--same-scenes"):
        packed(classifier(), alike)
    assert packed(classifier(), alike, same_scenes=True).result.drift.scenes == Scenes(1, same=True)


def test_frames_of_a_scene_count_as_one_in_an_interval_and_excuse_no_loss():
    found = Fidelity("kl", 36, Estimate(0.5, 0.4, 0.6), (), agreement=Estimate(0.7, 0.6, 0.82))
    assert by_scenes(found, [2] + [1] * 34) == found

    widened = by_scenes(found, [9] * 4)
    assert widened.scenes == 4 and not Gate.of(widened).passed
    assert (widened.drift.low, widened.drift.high) == pytest.approx((0.2, 0.8))
    assert (widened.agreement.low, widened.agreement.high) == pytest.approx((0.4, 1.0))
