"""`report`, from its figures to its page."""

import json
import shutil
import urllib.request
from html.parser import HTMLParser
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from msgspec import structs
from PIL import Image

from slimcast_client import Device
from slimcast_client.cli import main as device_command
from slimcast_client.vision.images import read_image
from slimcast_client.vision.preprocessing import preprocess
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.package import Package
from slimcast_server import packing, publishing
from slimcast_server.cli import main
from slimcast_server.fidelity import Gate, narrowed
from slimcast_server.fidelity.figures import intervals
from slimcast_server.graphs import Notes, count_macs, parameters, write_notes
from slimcast_server.reporting import Connection, report
from slimcast_server.reporting.pages import chart
from slimcast_server.reporting.throttling import throttled
from slimcast_server.reporting.wording import caveat, headlines, savings, verdict
from tests.support.graphs import Builder, classifier, run, smooth_noise

pytestmark = pytest.mark.usefixtures("brief_timings")
quick = pytest.mark.usefixtures("quick_reports")
MARKUP = '"><script>alert(1)</script>'
NAMES = [f"{MARKUP}{number}" for number in range(10)]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """A classifier and its package, with images that are labelled as the original sees them."""
    folder, model = tmp_path_factory.mktemp("given"), classifier(named=False)
    given = SimpleNamespace(
        original=folder / "a.onnx", package=folder / "a.slim", data=folder / "x"
    )
    for node in model.graph.node:
        node.input[:] = [MARKUP if name == "body" else name for name in node.input]
    next(tensor for tensor in model.graph.initializer if tensor.name == "body").name = MARKUP
    onnx.save(model, given.original)
    given.data.mkdir()
    files = [given.data / f"<i>{number}.png" for number in range(80)]
    for file, noise in zip(files, smooth_noise(80, 3, 12, 12), strict=True):
        Image.fromarray(np.uint8((128 + 50 * noise.transpose(1, 2, 0)).clip(0, 255))).save(file)
    how = packing.pack(
        given.original,
        given.package,
        data=given.data,
        preprocess="imagenet",
        class_names=NAMES,
        max_drift=0.1,
    )
    x = np.stack([preprocess(read_image(file), how.preprocessing) for file in files])
    rebuilt = onnx.load(packing.unpack(given.package, folder / "b.onnx").path)
    given.logits = [run(each, {"x": x})[0].astype(float) for each in (model, rebuilt)]
    rows = (
        f"{file.name},{best}\n" for file, best in zip(files, given.logits[0].argmax(1), strict=True)
    )
    given.unlabelled = shutil.copytree(given.data, folder / "unlabelled")
    (given.data / "labels.csv").write_text("".join(rows))
    return given


@quick
def test_the_figures_are_those_of_a_plain_run_and_the_page_keeps_names_as_text(given, tmp_path):
    found = report(given.original, given.package, tmp_path / "r.html", data=given.data, fleet=7)

    p, q = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in given.logits)
    drifts, same = (np.exp(p) * (p - q)).sum(1), np.mean(p.argmax(1) == q.argmax(1))
    fidelity, (top1, top5) = found.fidelity, found.fidelity.accuracy
    assert fidelity.drift.low < fidelity.drift.value == pytest.approx(drifts.mean(), rel=1e-3)
    assert fidelity.agreement.value == top1.rebuilt.value == same < top5.rebuilt.value
    assert top1.original.value == 1
    assert fidelity.most_changed[0].name == f"<i>{drifts.argmax()}.png"
    sizes, errors = zip(*((each.bytes, each.drift) for each in found.downloads), strict=True)
    assert list(sizes) == sorted(sizes, reverse=True) and 0 < errors[2] < errors[3] < errors[4]
    assert found.fleet_saved_bytes == 7 * (given.original.stat().st_size - sizes[-1])
    assert headlines(found)[2].answer == "No faster" and caveat(found) is None

    page = Page(tmp_path / "r.html")
    assert not page.tags & {"script", "i", "link"}
    assert MARKUP in page.text and "does the same work" in page.text
    assert page.addresses and all(a.startswith("data:image/png") for a in page.addresses)


def test_the_command_measures_a_link_and_shows_images_when_asked(given, tmp_path):
    options = [
        "--link",
        "100,0",
        "--time-links",
        "--show-images",
        "--json",
        "--base",
        given.package,
    ]
    words = ["report", given.original, given.package, "--data", given.data, "-o", tmp_path / "r"]
    result = CliRunner().invoke(main, [*map(str, words + options)], catch_exceptions=False)

    found = json.loads(result.stdout)
    (link,) = found["deliveries"]["links"]
    assert link["package"]["download"] == pytest.approx(8 * given.package.stat().st_size / 1e8)
    assert link["measured_seconds"] > 0
    assert found["inference"]["timed"][0]["rebuilt"]["memory_bytes"] > 0
    assert 0 < found["patch_bytes"] < found["downloads"][-1]["bytes"]
    assert sum("image/jpeg" in address for address in Page(tmp_path / "r").addresses) == 8


def test_a_larger_original_with_other_names_and_a_devices_benches(given, tmp_path):
    wide = onnx.compose.add_prefix(classifier(width=64), "old ")
    onnx.save(wide, tmp_path / "wide.onnx")
    packing.pack(tmp_path / "wide.onnx", tmp_path / "wide.slim", lossless=True)
    keys, benches = publishing.keygen(tmp_path / "key"), []
    for name, package in (("wide", tmp_path / "wide.slim"), ("small", given.package)):
        publishing.publish(package, tmp_path / "store", name, key=keys.private)
        Device(tmp_path / "d").update(tmp_path / "store", name, trust=keys.public, runtime="cpu")
        words = f"bench {name} --runtime cpu --runs 5 --json --dir".split()
        benches.append(tmp_path / f"{name}.json")
        benches[-1].write_text(CliRunner().invoke(device_command, [*words, f"{tmp_path}/d"]).stdout)

    files = tmp_path / "wide.onnx", given.package, tmp_path / "r.html"
    found = report(*files, data=given.unlabelled, benches=benches).inference
    wide_ms, small_ms = (json.loads(b.read_text())["timings"][0]["p50_ms"] for b in benches)
    assert found.on_device and not found.same_work
    assert found.timed[0].times_faster == wide_ms / small_ms
    with pytest.raises(SlimcastError, match="another model"):
        report(given.original, given.package, data=given.data, benches=benches)


@quick
def test_a_lossless_model_that_is_no_classifier(tmp_path, caplog):
    b = Builder()
    b.Relu(b.Conv("x", b.weight(8, 3, 3, 3)), out="y")
    onnx.save(b.model({"x": [2, 3, 6, 6]}, {"y": [2, 8, 4, 4]}), tmp_path / "a.onnx")
    np.save(tmp_path / "x.npy", smooth_noise(16, 3, 6, 6))
    packing.pack(tmp_path / "a.onnx", tmp_path / "a.slim", lossless=True)
    found = report(*(tmp_path / n for n in ("a.onnx", "a.slim", "r.html")), data=tmp_path / "x.npy")
    assert (found.fidelity.drift.value, found.fidelity.most_changed) == (0, ())
    assert "nothing changed" in Page(tmp_path / "r.html").text
    assert "store" not in caplog.text


@quick
def test_other_weights_are_pointed_out_and_a_useless_patch_is_not_offered(given, tmp_path):
    onnx.save(classifier(seed=5), tmp_path / "b.onnx")
    base = packing.pack(tmp_path / "b.onnx", tmp_path / "b.slim", lossless=True).path
    report(
        tmp_path / "b.onnx", given.package, tmp_path / "r.html", data=given.unlabelled, base=base
    )
    text = Page(tmp_path / "r.html").text
    assert "made from other weights" in text and "too unlike it for a patch" in text
    assert "as a patch" not in text


@quick
def test_a_regression_that_was_pruned_elsewhere(tmp_path):
    for name, width in (("a", 16), ("b", 12)):
        b = Builder()
        pooled = b.Flatten(b.GlobalAveragePool(b.Conv("x", b.weight(width, 3, 3, 3, name="w"))))
        b.Gemm(pooled, b.weight(4, width), b.constant([1, 2, 9, 3]), transB=1, out="y")
        onnx.save(b.model({"x": ["n", 3, 6, 6]}, {"y": ["n", 4]}), tmp_path / f"{name}.onnx")
    np.save(tmp_path / "x.npy", smooth_noise(16, 3, 6, 6))
    packing.pack(tmp_path / "b.onnx", tmp_path / "b.slim", lossless=True)
    found = report(tmp_path / "a.onnx", tmp_path / "b.slim", data=tmp_path / "x.npy")
    assert headlines(found)[3].answer.endswith("% error")
    assert found.layers[0].widths == (16, 12)


def test_what_does_not_belong_together_is_refused_and_nothing_is_written(given, tmp_path):
    onnx.save(classifier(classes=4), tmp_path / "other.onnx")
    onnx.save(classifier(), tmp_path / "e.onnx", save_as_external_data=True, location="weights")
    np.save(tmp_path / "few.npy", smooth_noise(3, 3, 12, 12))
    for cause, changes in {
        "has shape": {"original": tmp_path / "other.onnx"},
        "at least 8": {"data": tmp_path / "few.npy"},
        "bench --json": {"benches": [tmp_path / "few.npy"]},
        "would be lost": {"output": given.package},
        "labels.csv is an input": {"output": given.data / "labels.csv"},
        "weights is an input": {"original": tmp_path / "e.onnx", "output": tmp_path / "weights"},
    }.items():
        arguments = {"original": given.original, "package": given.package, "data": given.data}
        with pytest.raises(SlimcastError, match=cause):
            report(**{**arguments, "output": tmp_path / "r.html", **changes})
    assert not (tmp_path / "r.html").exists()


def test_no_file_of_labels_is_replaced_even_by_force(given, tmp_path):
    shutil.copytree(given.unlabelled, tmp_path / "images")
    (tmp_path / "labels").mkdir()
    for name in ("labels/<i>0.txt", "data.yaml"):
        (tmp_path / name).write_text("precious")
        with pytest.raises(SlimcastError, match="is an input"):
            report(
                given.original, given.package, tmp_path / name, data=tmp_path / "images", force=True
            )
        assert (tmp_path / name).read_text() == "precious"


@quick
def test_a_larger_release_claims_no_saving_over_the_live_one(given, tmp_path):
    options = {"preprocess": "imagenet", "class_names": NAMES, "data": given.data}
    new = packing.pack(given.original, tmp_path / "new.slim", lossless=True, **options)
    found = report(given.package, new.path, tmp_path / "r.html", data=given.data, max_drop=100)

    live = packing.inspect(given.package)
    download, first_answer, *_ = headlines(found)
    assert download.answer == f"{new.bytes / live.bytes:.1f}x larger"
    assert [each.times_smaller for each in found.downloads] == [live.ratio, new.ratio]
    assert found.original_bytes == given.original.stat().st_size
    assert "sooner" not in first_answer.answer and "saves" not in savings(found)
    assert found.gate.passed and found.runs_in == live.runs_in == "FP32"


@quick
def test_a_release_that_lost_classes_fails_the_gate(given, tmp_path):
    kept = tuple(sorted({*range(10)} - {np.bincount(given.logits[0].argmax(1)).argmax()}))
    with Package(given.package) as live:
        described = structs.replace(live.description, kept_classes=kept)
    model = narrowed(onnx.load(given.original), described, {"x": smooth_noise(1, 3, 12, 12)})
    write_notes(model, Notes(described.preprocessing, tuple(NAMES), kept_classes=kept))
    onnx.save(model, tmp_path / "new.onnx")
    new = packing.pack(tmp_path / "new.onnx", tmp_path / "new.slim", lossless=True).path

    found = report(given.package, new, tmp_path / "r.html", data=given.data, max_drop=100)
    (lost,) = set(range(10)).difference(kept)
    assert found.lost_classes == NAMES[lost] and NAMES[lost] in verdict(found)
    assert not found.gate.passed and found.gate.drop > 10
    assert found.fidelity.accuracy[0].samples == 80
    assert "script" not in Page(tmp_path / "r.html").tags
    assert report(given.original, new, data=given.data, max_drop=0).gate.passed


@pytest.mark.parametrize(
    ("drop", "limit", "words"),
    [(-0.0, 0, "fell by 0.0 "), (-0.004, 0, "fell by 0.0 "), (0.504, 0.5, "fell by 0.504 ")],
)
def test_a_drop_is_shown_with_no_false_sign_and_enough_digits(drop, limit, words):
    assert words in str(Gate("top-1", drop, limit, drop <= limit))


def test_no_label_of_the_chart_hides_another():
    rng, names = (
        np.random.default_rng(0),
        ("ONNX", "zstd", "FP16 + zstd", "INT8 + zstd", "Slimcast"),
    )
    for _ in range(200):
        sizes = 1e7 / np.cumprod(rng.choice([1, 1.05, 1.3, 2, 9], 5))
        drifts = [0, 0, *rng.choice([0, 0.01, 0.1, 1], 3)]
        marks = chart.marks([*map(chart.Point, names, sizes, drifts)])
        for one, other in combinations([np.array(mark.label) for mark in marks], 2):
            assert (one[2:] <= other[:2]).any() or (other[2:] <= one[:2]).any()


def test_macs_of_each_kind_of_layer():
    b = Builder()
    h = b.Conv("x", b.weight(8, 2, 3, 3), group=2)  # 8 x 4 x 4
    h = b.ConvTranspose(h, b.weight(8, 5, 2, 2), strides=[2, 2])  # 5 x 8 x 8
    b.Gemm(b.Flatten(b.MatMul(h, b.weight(8, 3))), b.weight(7, 120), transB=1, out="y")
    model = b.model({"x": ["n", 4, 6, 6]}, {"y": ["n", 7]})
    assert (
        count_macs(model, {"x": smooth_noise(1, 4, 6, 6)})
        == 128 * 18 + 128 * 20 + 120 * 8 + 7 * 120
    )
    assert parameters(model) == 144 + 160 + 24 + 840


def test_the_intervals_hold_the_truth_about_95_times_in_100():
    rng, held = np.random.default_rng(0), []
    for _ in range(1000):
        before = rng.random(200) < 0.8
        after = before & (rng.random(200) < 0.95) | ~before & (rng.random(200) < 0.1)
        share, change = intervals.share(before), intervals.change(before, after)
        held.append((share.low < 0.8 < share.high, change.low < -0.02 < change.high))
    assert np.mean(held, 0) == pytest.approx(0.95, abs=0.025)


def test_a_throttled_store_paces_a_file_and_serves_no_other(tmp_path, monkeypatch):
    (tmp_path / "blob").write_bytes(data := bytes(range(250)) * 400)
    waits = []
    clock = SimpleNamespace(monotonic=lambda: sum(waits), sleep=waits.append)
    monkeypatch.setattr("slimcast_server.reporting.throttling.time", clock)
    with throttled(tmp_path, Connection("slow", 0.1, 500)) as address:
        with urllib.request.urlopen(f"{address}/blob") as reply:
            assert reply.read() == data
        assert sum(waits) == pytest.approx(1 + 8)
        with pytest.raises(OSError, match="404") as refused:
            urllib.request.urlopen(f"{address}/other")
        refused.value.close()


def test_the_old_name_for_timing_the_links_names_the_new_one():
    with pytest.raises(SlimcastError, match="time_links="):
        report("a.onnx", "a.slim", data="frames", measure=True)
    result = CliRunner().invoke(main, ["report", "a.onnx", "a.slim", "--measure"])
    assert result.exit_code == 2 and "--measure is now --time-links" in result.stderr
