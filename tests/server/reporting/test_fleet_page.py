"""A fleet's figures, as numbers, a page and metrics, whatever its devices say."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slimcast_client.system import OutputError
from slimcast_client.usage import Figures, Latency, Tally, UpdateCost, Usage
from slimcast_client.usage.figures import BUCKETS, MAX_COUNT, MAX_SECONDS
from slimcast_server import publishing
from slimcast_server.cli import main
from slimcast_server.reporting import fleet_page
from slimcast_server.reporting.pages import chart
from tests.support.field import fleets
from tests.support.field.prometheus import check_metrics, samples
from tests.support.site import NAME, Site

HOSTILE = '<script>"\\\n\x1b[2J\u202e{{7*7}}'


class Rollout(Site):
    def __init__(self, folder):
        super().__init__(folder, folder / "store")
        self.old, self.new = self.publish(1, label="1.0"), self.publish(2, label="2.0", rollout=50)

    def says(self, number, *, updated=True, **fields):
        report = fleets.report(number, self.old, self.new, updated=updated, **fields)
        path = Path(self.store, f"reports/unit-{number}/{NAME}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(report))

    def fleet(self):
        return publishing.fleet(self.store, NAME)

    def page(self):
        return fleet_page(self.fleet(), self.folder / "fleet.html").read_text()

    def run(self, *words, code=0):
        result = CliRunner().invoke(main, ["fleet", self.store, *map(str, words)])
        assert result.exit_code == code, result.output
        return result.output


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return Rollout(tmp_path_factory.mktemp("fleet"))


@pytest.fixture
def site(published):
    shutil.rmtree(Path(published.store, "reports"), ignore_errors=True)
    return published


def tags(page):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *dict(attributes)])
    parser.feed(page)
    return found


def cost(fetched, onnx, download, rebuild=0):
    return UpdateCost(fetched, onnx, {"download": download, "rebuild": rebuild, "prepare": 500})


def test_this_release_stands_beside_the_last_on_each_target(site):
    for number in range(20):
        site.says(number, updated=number < 10)
    found = site.fleet()
    assert [each.target for each in found.comparisons] == ["jetpack6", "jetpack5", "cpu"]
    for each in found.comparisons:
        assert (each.this.label, each.last.label) == ("2.0", "1.0")
        assert each.last.devices == 2 * each.this.devices
        assert each.last.latency_p50_ms == pytest.approx(fleets.MILLISECONDS[each.target], rel=0.2)
        assert each.this.latency_p50_ms < each.last.latency_p50_ms < each.last.latency_p99_ms
        assert each.this.class_shares[0] == (0, pytest.approx(0.5, abs=1e-5))
    assert [(c.devices, bool(c.agreement)) for c in found.frame_checks] == [(2, 0), (2, 1), (6, 1)]

    output = json.loads(site.run(NAME, "--json", "-o", site.folder / "fleet.html"))
    for each in (output, output["devices"][0], output["comparisons"][0]["last"]):
        assert 0 < each["latency_p50_ms"] < each["latency_p99_ms"]
    page = (site.folder / "fleet.html").read_text()
    assert "<b>10 of 20</b>" in page and "<b>306.00 MB</b>" in page and page.count("<svg") == 3
    assert not tags(page) & {"script", "link", "src", "href"}
    assert re.search(r"stable +cpu +2\.0 \(\w+\) +2 +\d+", site.run(NAME))
    series = f'channel="stable",target="jetpack6",release="{site.new[:12]}",label="2.0"'
    metrics = samples(site.run("--prometheus"))
    seconds = metrics[f'slimcast_fleet_latency_p50_seconds{{model="model",{series}}}']
    assert seconds == pytest.approx(found.comparisons[0].this.latency_p50_ms / 1000)
    assert sum(n for name, n in metrics.items() if name.startswith("slimcast_fleet_devices")) == 20


def test_a_classifiers_headline_is_its_score_and_a_collapse_is_marked(site):
    def figures(release, score_sum):
        return Figures(release, parts={"": Usage(Tally(100, 0, 100, 0, 100, score_sum))})

    site.says(0, figures=figures(site.new, 20), previous_figures=figures(site.old, 80))
    page = site.page()
    assert "on one device, 75% lower than with 1.0" in page and 'class="bad">-75%' in page


def test_time_saved_goes_by_each_devices_own_link(site):
    for number, update in enumerate(
        [
            cost(10**6, 11 * 10**6, download=10, rebuild=4),  # 100 s less 4
            cost(10**6, 11 * 10**6, download=10, rebuild=4),
            cost(10**6, 11 * 10**6, download=0.1, rebuild=4),  # 1 s less 4
            cost(10**3, 9_001_000, download=5),  # too small to time, so 90 s at the median rate
        ]
    ):
        site.says(number, figures=Figures(site.new, update=update), previous_figures=None)
    latest = site.fleet().latest_updates
    assert (latest.fetched_bytes, latest.median_megabits) == (3_001_000, 0.8)
    assert latest.saved_seconds == pytest.approx(96 + 96 - 3 + 90)
    assert "<b>4.7 min</b>" in site.page()


def test_one_report_owns_no_total_and_squashes_no_plot(site):
    for number in range(5):
        site.says(number, updated=False)
    honest = site.fleet()
    slow = Tally(MAX_COUNT, 0, 1, 0, MAX_COUNT, 0, Latency(BUCKETS - 1, (MAX_COUNT,)))
    absurd = {"update": cost(1, MAX_COUNT, MAX_SECONDS), "parts": {"": Usage(slow)}}
    site.says(
        6,
        updated=False,
        figures=Figures(site.old, parts={"mine": Usage(slow)}),
        saved_bytes=0,
        previous_figures=None,
    )
    site.says(11, updated=False, figures=fleets.figures(site.old, 31), saved_bytes=0)
    site.says(5, saved_bytes=10**10, figures=Figures(site.new, **absurd), label="mine")
    site.says(7, updated=False, figures=Figures(site.old, **absurd))
    found = site.fleet()
    assert (found.saved_bytes, found.latest_updates) == (honest.saved_bytes, honest.latest_updates)
    assert found.doubted == ("unit-5", "unit-7") and "leave out unit-5, unit-7" in site.page()
    assert {each.part for each in found.comparisons} == {""}
    pair = found.comparisons[0]
    assert pair.this.label == "2.0" and pair.last.latency_p99_ms < 50
    assert chart.latency_plot([pair.this, pair.last]).ticks[-1][1] <= 1000
    assert chart.bar_widths([pair.this.latency_p50_ms, pair.last.latency_p50_ms], [1, 5])[1] > 0.1


def test_an_absurdly_slow_link_does_not_own_the_time_saved(site):
    for number, seconds in enumerate((1, 1, 1, MAX_SECONDS)):
        update = cost(10**6, 11 * 10**6, seconds)
        site.says(number, figures=Figures(site.new, update=update), previous_figures=None)
    assert site.fleet().latest_updates.saved_seconds == pytest.approx(40)


def test_a_device_that_has_had_every_release_is_believed(site):
    site.says(0, saved_bytes=2 * fleets.ONNX_BYTES - 1)
    site.says(1, saved_bytes=1000)
    assert not site.fleet().doubted


EXTREME = st.sampled_from([0, 1, MAX_COUNT])


@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.tuples(EXTREME, EXTREME, st.sampled_from([0, BUCKETS - 1]), st.sampled_from([0, 1e10])),
        min_size=2,
        max_size=2,
    )
)
def test_the_only_report_may_be_as_absurd_as_it_likes(site, both):
    def figures(release, timed, answers, bucket, seconds):
        tally = Tally(MAX_COUNT, 0, MAX_COUNT, 0, answers, 0, Latency(bucket, (timed,)))
        return Figures(release, update=cost(timed, answers, seconds), parts={"": Usage(tally)})

    now, before = figures(site.new, *both[0]), figures(site.old, *both[1])
    site.says(0, figures=now, previous_figures=before)
    text = site.page() + site.run() + site.run("--prometheus")
    assert len(text) < 30_000 and not re.search(r"\b(nan|inf|None)\b(?! with)", text)


def test_devices_text_stays_text_and_their_names_are_bounded(site):
    used = Usage(fleets.tally(1000, 10))
    for number in range(60):
        release, text = f"{number:064x}"[::-1], f"{number}{HOSTILE}"
        update = UpdateCost(10**6, 10**7, {HOSTILE: 1})
        figures = Figures(release, text, text, update, {f"{n}{text}": used for n in range(8)})
        said = dict.fromkeys(("label", "runtime", "error", "target", "variant", "client"), text)
        channel = f"c{number}" if number % 2 else text
        site.says(number, release=release, channel=channel, figures=figures, **said)
    page, metrics = site.page(), site.run("--prometheus")
    assert "script" not in tags(page) and "&lt;script&gt;" in page and len(page) < 100_000
    assert all(line.isprintable() for line in (page + metrics + site.run()).split("\n"))
    assert len(set(re.findall('channel="(.*?)"', metrics))) == 9
    assert len(samples(metrics)) < 600
    check_metrics(metrics)


def test_promtool_accepts_a_whole_fleets_metrics(site):
    for number in range(5):
        site.says(number)
    text = publishing.fleet_metrics(site.fleet())
    assert "frames_agreement_ratio" in text and "update_saved_seconds" in text
    check_metrics(text)


def test_a_fleet_without_figures_gets_an_honest_page(site):
    assert "No device has reported on this model" in site.page()
    site.says(0, figures=None, previous_figures=None, target=None, frame_check=None)
    page = site.page()
    assert page.count("<b>not known</b>") == 3 and "<svg" not in page and "21.00 MB" in page
    assert json.loads(site.run(NAME, "--json"))["latency_p50_ms"] is None


def test_with_no_history_the_devices_say_which_release_is_newer(site, tmp_path):
    for number in range(10):
        site.says(5 * number, updated=number < 2)
    site.says(100, release="f" * 64, figures=fleets.figures("f" * 64, 1), previous_figures=None)
    shutil.copytree(Path(site.store, "reports"), tmp_path / "reports")
    (pair,) = publishing.fleet(tmp_path, NAME).comparisons
    assert (pair.this.release, pair.last.release) == (site.new, site.old)


def test_the_page_replaces_only_its_own_kind(site, tmp_path):
    (notes := tmp_path / "notes.html").write_text("Mine.")
    with pytest.raises(OutputError):
        fleet_page([], notes)
    site.run("-o", notes, "--prometheus", code=2)
    assert notes.read_text() == "Mine."
    site.run("-o", notes, "--force")
    site.run("-o", notes)
