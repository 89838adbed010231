"""Small, seeded runs of what benchmarks/updates.py runs in full."""

import onnx
import pytest

from slimcast_server import packing
from tests.support.detectors import detector
from tests.support.drills import fleet_drills
from tests.support.drills.fault_drill import FAULTS, FaultDrill
from tests.support.drills.relay import relay_to
from tests.support.photos import photo_folder
from tests.support.site import Site

pytestmark = pytest.mark.drill


@pytest.fixture
def site(tmp_path, bucket):
    return Site(tmp_path, bucket)


def test_killed_updates_leave_a_working_model(site, s3):
    packages = [site.package(seed, width=200, tweak=tweak) for seed in (1, 2) for tweak in (0, 1)]
    _, broken = fleet_drills.kill_updates(
        site, s3, packages, 5, seed=0, options=["--max-rate", "200000"]
    )
    assert broken == 0


def test_an_encrypted_bundle_with_variants_is_never_broken_or_mixed(site, s3):
    with relay_to(s3.port) as relay:
        drill = FaultDrill(site, relay, "varied, bundled and encrypted", seed=0)
        drill.run(2 * len(FAULTS))
    assert drill.problems == []


def test_a_link_cut_every_200_kb_costs_at_most_a_tenth_more(site, s3):
    package = site.package(width=700)
    relay = fleet_drills.update_over_a_cut_link(site, s3, package, every=200_000)
    assert relay.cuts >= 4
    assert relay.sent <= 1.1 * package.stat().st_size


def test_agents_follow_a_rollout_a_rollback_and_watched_rollouts(site):
    counts = [count for _, count in fleet_drills.follow_a_rollout(site, 3, [50, 100], interval=1)]
    assert (counts[0], counts[2:]) == (0, [3, 0, 3, 3])


def test_agents_whose_applications_stop_finding_things_withdraw_a_release(site, tmp_path):
    packages, photos = [], photo_folder(tmp_path / "photos", 8)
    for number, bias in enumerate((-3, -30)):
        onnx.save(detector(bias=bias), path := tmp_path / f"{number}.onnx")
        packages.append(packing.pack(path, path.with_suffix(".slim"), lossless=True).path)
    pace = {"steps": [50, 100], "interval": 1, "pause": 0.04}
    (watched,) = fleet_drills.watch_served_releases(site, 3, packages, photos, **pace)
    assert watched["outcome"] == "withdrawn" and watched["cause"].startswith("Worse answers: 0 a")
