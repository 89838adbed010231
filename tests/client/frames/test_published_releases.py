"""These releases are published by the server, which a device's own Python may not run."""

import sys

import pytest

from slimcast_client.runtimes import FindsLessError
from tests.client.frames.spots import detector

pytestmark = pytest.mark.skipif(
    sys.version_info < (3, 10), reason="the server needs a newer Python"
)


@pytest.fixture
def site(tmp_path, machine):
    from tests.support.site import Site

    return Site(tmp_path, tmp_path / "store")


def test_a_blind_variant_gives_way_to_the_next(site, frames, machine, tmp_path):
    machine.runtimes["tensorrt"] = None
    site.publish(site.varied({"jetpack6": detector(tmp_path / "spots-1.slim", blind=(2,))}))
    site.update(target="jetpack6:int8,jetpack6")
    blind, good = (
        detector(tmp_path / "spots-2.slim", blind=(0, 1, 2)),
        detector(tmp_path / "spots-3.slim"),
    )
    site.publish(site.varied({"jetpack6:int8": blind, "jetpack6": good}))
    update = site.update(frames=frames)
    assert (update.variant, update.frame_check.verdict) == ("jetpack6", "passed")
    assert "finds less" in site.device().status("model").passed_over[0].cause


def test_each_part_is_compared_with_its_own_but_a_later_stage_is_not(site, frames, tmp_path):
    site.publish(site.bundle(finder=detector(tmp_path / "spots-1.slim"), namer=1))
    site.update()
    site.publish(site.bundle(finder=detector(tmp_path / "spots-2.slim", blind=(2,)), namer=2))
    assert site.update(frames=frames).frame_check.kept == 0.667
    site.publish(site.bundle(finder=detector(tmp_path / "spots-3.slim", blind=(0, 1, 2)), namer=2))
    with pytest.raises(FindsLessError, match="Part finder"):
        site.update(frames=frames)


def test_a_publisher_can_lift_a_refusal_without_reaching_the_device(site, frames, tmp_path):
    site.publish(detector(tmp_path / "keen.slim"))
    site.update()
    site.publish(quiet := detector(tmp_path / "quiet.slim", blind=(0, 1, 2)))
    with pytest.raises(FindsLessError, match="--allow-finding-less"):
        site.update(frames=frames)
    site.publish(quiet, allow_finding_less=True)
    assert site.update(frames=frames).frame_check.gaps == ("may find less",)
