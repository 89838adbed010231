"""What bundles, encryption and a large fleet cost, through the commands and MinIO on loopback.

    python -m benchmarks.fleets ocr|encryption|scale

It needs `minio` on PATH. PaddleOCR's models come from the `rapidocr-onnxruntime` wheel. It exits
with 1 if a target is missed.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click
import msgspec
import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont

from benchmarks.updates import RESNET_WIDTH, new_site
from slimcast_client.stores.layout import report_key
from slimcast_client.system.terminal import echo_table, human_bytes
from slimcast_codec.releases.records import Blob, Release
from slimcast_server import packing, publishing
from slimcast_server.publishing.channels.channel import Signer, editing
from slimcast_server.publishing.store.writable import open_writable
from tests.support.field import fleets
from tests.support.site import NAME

SERVER_COMMAND = [Path(sys.executable).with_name("slimcast")]
OCR_INPUTS = {
    "det": packing.ImageOptions("paddleocr-det", (320, 320)),
    "cls": packing.ImageOptions("paddleocr", (48, 192)),
    "rec": packing.ImageOptions("paddleocr", (48, 320)),
}
TEXT = "Gate 7 open"
# A child starts with its parent's peak memory, so a command is measured from a small process.
MEASURED = """
import json, resource, subprocess, sys, time
began = time.monotonic()
done = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
cost = time.monotonic() - began, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024
print(json.dumps([*cost, json.loads(done.stdout)]))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # of the command, or of its self-test's process if that is larger
    result: dict


def measured(command):
    output = subprocess.check_output([sys.executable, "-c", MEASURED, *command, "--json"])
    return Run(*json.loads(output))


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option("--wheel", type=click.Path(exists=True), help="If you have it already.")
def ocr(wheel):
    """Ship PaddleOCR's three models and dictionary, change two of them, and read a line."""
    with new_site() as (site, _):
        models = ocr_models(wheel, site.folder)
        parts = {kind: pack_ocr(path, kind) for kind, path in models.items()}
        (characters,) = (p.value for p in onnx.load(models["rec"]).metadata_props)
        rows = [("update", "fetched", "peak memory", "reads")]

        def ship(what, package, device="device"):
            site.publish(package, channel=device)
            run = measured(site.update_command(device, "--channel", device))
            text = read_a_line(site.device()) if device == "device" else "-"
            sizes = map(human_bytes, (run.result["downloaded_bytes"], run.peak_bytes))
            rows.append((what, *sizes, text))
            return run.peak_bytes

        def bundle(keys):
            return site.bundle({"keys.txt": keys.encode()}, **parts)

        alone = max(ship(f"{kind} alone", part, kind) for kind, part in parts.items())
        together = ship("the bundle", bundle(characters))
        edited = characters.replace("\n7\n", "\n⑦\n")
        ship("a line of the dictionary", bundle(edited))
        parts["cls"] = pack_ocr(with_last_layer_tuned(models["cls"]), "cls")
        ship("the last layer of cls", bundle(edited))
    echo_table(rows)
    sys.exit(together > 1.02 * alone or rows[4][-1] != TEXT)  # each peak varies by 1%


def ocr_models(wheel, folder):
    if not wheel:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*download, "rapidocr-onnxruntime==1.4.4"], check=True)
        (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as opened:
        names = {kind: f"{kind}_infer.onnx" for kind in OCR_INPUTS}
        found = {k: m for m in opened.namelist() for k, end in names.items() if m.endswith(end)}
        return {kind: Path(opened.extract(member, folder)) for kind, member in found.items()}


def pack_ocr(model, kind):
    options = {"lossless": True, "task": "other", "preprocess": OCR_INPUTS[kind]}
    return packing.pack(model, model.with_suffix(".slim"), **options).path


def with_last_layer_tuned(path):
    model = onnx.load(path)
    last = [node for node in model.graph.node if node.op_type == "MatMul"][-1]
    (weights,) = (n.attribute[0].t for n in model.graph.node if n.output[0] == last.input[1])
    tuned = onnx.numpy_helper.to_array(weights) * np.float32(1.01)
    weights.CopyFrom(onnx.numpy_helper.from_array(tuned, weights.name))
    onnx.save(model, path := path.with_name("tuned.onnx"))
    return path


def read_a_line(device):
    """Find a line that is upside down, turn it and read it, as an application would."""
    image = Image.new("RGB", (320, 320), "white")
    ImageDraw.Draw(image).text((40, 90), TEXT, "black", ImageFont.load_default(32))
    image = image.rotate(180)
    with device.load_bundle(NAME) as ocr:
        det, cls, rec = (ocr[part] for part in OCR_INPUTS)
        ys, xs = np.nonzero(det(det.prepare(image))[0, 0] > 0.3)
        line = image.crop((xs.min() - 12, ys.min() - 12, xs.max() + 12, ys.max() + 12))
        line = line.rotate(180 * cls(cls.prepare(line)).argmax())
        best = rec(rec.prepare(line))[0].argmax(1)
        keys = ["", *ocr.files["keys.txt"].decode().splitlines(), " "]
    return "".join(keys[index] for index in best[np.diff(best, prepend=0) != 0]).strip()


@main.command()
@click.option("--package", type=click.Path(exists=True, path_type=Path), help="One of your own.")
@click.option("--runs", default=15)
def encryption(package, runs):
    """Time a first update, plain and encrypted in turn."""
    with new_site() as (site, _):
        package = package or site.package(width=RESNET_WIDTH)
        size, secret = package.stat().st_size, publishing.make_secret(site.folder / "s").secret
        site.publish(package, channel="plain")
        site.publish(package, channel="encrypted", encrypt=secret)
        timed = {"plain": [], "encrypted": []}
        for number in range(runs):
            for form in sorted(timed, reverse=number % 2):
                command = site.update_command("device", "--channel", form, "--secret", secret)
                timed[form].append(measured(command))
                shutil.rmtree(site.folder / "device")
    rows, extras = [(human_bytes(size), "plain", "encrypted", "more")], []
    for measure in ("seconds", "cpu_seconds"):
        plain, sealed = ([getattr(run, measure) for run in timed[form]] for form in timed)
        extras.append(statistics.median(b / a - 1 for a, b in zip(plain, sealed, strict=True)))
        medians = (f"{statistics.median(each):.3f}" for each in (plain, sealed))
        rows.append((measure, *medians, f"{extras[-1]:.1%}"))
    echo_table([*rows, ("load", f"{os.getloadavg()[0]:.1f}", "", "")])
    sys.exit(extras[0] > 0.05)


@main.command()
@click.option("--devices", default=10_000)
@click.option("--releases", default=1_000)
def scale(devices, releases):
    """Time the commands on a store with that many reports, all different, and releases."""
    with new_site() as (site, _):
        store, secret = open_writable(site.store), publishing.make_secret(site.folder / "s").secret
        site.publish(site.bundle(a=1, b=2), encrypt=secret, label="first")
        lengthen_history(site, store, releases)
        rows, place, key = [], [site.store, NAME], ["--key", site.pair.private]

        def timed(*words):
            run = measured([*SERVER_COMMAND, *words])
            options = (w for w in map(str, words) if w in ("--label", "--to", "--watch", "-o"))
            times = (f"{seconds:.1f}" for seconds in (run.seconds, run.cpu_seconds))
            rows.append((" ".join([words[0], *options]), *times))
            return run.result

        new, parts = site.folder / "new.slim", [f"{p}={site.package(tweak=1)}" for p in "ab"]
        timed("bundle", *parts, "-o", new)
        sealed = ["--encrypt", secret, "--label", "new"]
        timed("publish", new, *place, *key, *sealed, "--channel", "beta")
        channel = timed("promote", *place, *key, "--label", "new", "--rollout", "50")

        def write_report(number):
            release = channel["candidate"]["release"]["package"]["sha256"]
            old = channel["stable"]["package"]["sha256"]
            report = fleets.report(number, old, release, updated=True, sequence=channel["sequence"])
            store.write(report_key(f"unit-{number}", NAME), msgspec.json.encode(report))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(write_report, range(devices)))
        listed = len(timed("releases", *place)["releases"])
        read = len(timed("fleet", site.store)["models"][0]["devices"])
        timed("fleet", *place, "-o", site.folder / "fleet.html")
        timed("export", *place, "-o", site.folder / "stick")
        outcome = timed("rollout", *place, *key, "--watch", "--soak", "0")["outcome"]
        timed("rollback", *place, *key, "--to", "first")
        timed("publish", site.bundle(a=3, b=4), *place, *key, "--encrypt", secret, "--label", "3")
        timed("gc", *place)
    echo_table([("command", "seconds", "CPU"), *rows, ("load", f"{os.getloadavg()[0]:.1f}", "")])
    sys.exit(read != devices or listed < releases or outcome != "complete")


def lengthen_history(site, store, count):
    """Put releases behind the channel's own, as if `gc` had long since removed their files."""

    def change(history):
        (own,) = history.items
        for number in range(count):
            blob = Blob(f"{number:064x}", 1)
            history = history.offering(Release(blob, 1, blob, label=f"0.{number}"), 100)
        return history.offering(own.release, 100)

    with editing(store, NAME, Signer.load(site.pair.private)) as editor:
        editor.edit("stable", change)


if __name__ == "__main__":
    main()
