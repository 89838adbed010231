"""Which parts an application needs, when a channel goes back to a bundle that has fewer."""

import pytest

from slimcast_server import publishing
from tests.support.releases import images
from tests.support.site import NAME, Site

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path, tmp_path / "store")
    site.publish(site.bundle(det=1), label="1")
    site.update()
    return site


def add_a_part(site):
    site.publish(site.bundle(det=2, extra=3), label="2")
    site.update()


def roll_back(site):
    site.do(publishing.rollback)
    site.update()


def test_a_part_that_it_never_took_is_not_needed(site):
    add_a_part(site)
    bundle = site.device().load_bundle(NAME)
    det = bundle["det"]
    roll_back(site)
    assert bundle.refresh() and list(bundle) == ["det"]
    assert det.sha256 == site.device().load(f"{NAME}/det").sha256


@pytest.mark.parametrize("way", ["the bundle", "a snapshot", "parts"])
def test_a_part_that_it_started_with_and_took_is_needed(site, way):
    add_a_part(site)
    bundle = site.device().load_bundle(NAME, parts=["extra"] if way == "parts" else None)
    if way != "parts":
        (bundle if way == "the bundle" else bundle.snapshot())["extra"](images())
    roll_back(site)
    assert not bundle.refresh() and bundle.label == "2"


def test_a_part_that_came_later_is_needed_only_while_it_is_held(site):
    bundle = site.device().load_bundle(NAME)
    add_a_part(site)
    assert bundle.refresh()
    extra = bundle["extra"]
    roll_back(site)
    assert not bundle.refresh() and extra(images()).shape == (1, 10)
    del extra
    assert bundle.refresh() and bundle.label == "1"


def test_each_part_counts_its_own_calls_for_the_release_that_answered(site):
    with site.device().load_bundle(NAME) as bundle:
        det = bundle["det"]
        det(images())
        add_a_part(site)
        bundle.refresh()
        for model in (det, det, bundle.snapshot()["extra"]):
            model(images())
    status = site.device().status(NAME)
    assert [
        {name: usage.total.calls for name, usage in figures.parts.items()}
        for figures in (status.previous_figures, status.figures)
    ] == [{"det": 1}, {"det": 2, "extra": 1}]
