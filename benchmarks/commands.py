"""Each command on an ImageNet classifier, and then its Python call, in CPU seconds.

    python -m benchmarks.commands MODEL IMAGES [--skip STEP ...] [--longest-call SECONDS]

A command's time includes its start-up. The calls share one process, whose imports are not counted.
"""

import argparse
import importlib
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

VIDEO_FRAMES, VIDEO_SIZE = 100, (1280, 720)
PHOTOS, KEY = "--data ../images --preprocess imagenet", "--key k.key"
UPDATE = "slimcast-device update store m --trust k.pub --dir device"
SETTINGS = """
name = "m"
model = "../m.onnx"
store = "store"
key = "k.key"
data = "../images"
"""
# The inputs and the packages lie in the folder above, where the commands and the calls share them.
COMMANDS = {
    "pack": f"slimcast pack ../m.onnx -o ../a.slim {PHOTOS}",
    "pack --lossless": "slimcast pack ../m.onnx -o ../b.slim --lossless --preprocess imagenet",
    "pack --for": f"slimcast pack ../m.onnx -o c.slim --for cpu,jetpack6 {PHOTOS}",
    "explore": f"slimcast explore ../m.onnx {PHOTOS}",
    "report": "slimcast report ../m.onnx ../a.slim --data ../images -o a.html",
    "prune": f"slimcast prune ../m.onnx -o pruned --macs 0.8 --epochs 1 --max-drop 100 {PHOTOS}",
    "train": f"slimcast train ../m.onnx -o trained --ratio 8 --epochs 1 --max-drop 100 {PHOTOS}",
    "inspect": "slimcast inspect ../a.slim",
    "unpack": "slimcast unpack ../a.slim -o a.onnx",
    "bundle": "slimcast bundle a=../a.slim b=../b.slim -o both.slim",
    "keygen": "slimcast keygen k",
    "publish": f"slimcast publish ../b.slim store m {KEY}",
    "update": UPDATE,
    "canaries": f"slimcast canaries store m gate-7 {KEY}",
    "publish --rollout": f"slimcast publish ../a.slim store m --rollout 5 {KEY}",
    "rollout": f"slimcast rollout store m 100 {KEY}",
    "update --frames": f"{UPDATE} --frames ../images",
    "status": "slimcast-device status --dir device",
    "run, one photo": "slimcast-device run m ../photo.jpg --dir device",
    "run, a video": "slimcast-device run m ../video.mp4 --dir device",
    "bench --data": "slimcast-device bench m --data ../images --dir device",
    "doctor": "slimcast-device doctor --dir device",
    "pull": "slimcast pull store m --trust k.pub -o live.slim",
    "releases": "slimcast releases store m",
    "fleet": "slimcast fleet store m",
    "promote": f"slimcast promote store m --from stable --to field {KEY}",
    "export": "slimcast export store m -o stick",
    "release": "slimcast release slimcast.toml --label 2 --dry-run",
    "rollback": f"slimcast rollback store m {KEY}",
    "gc": "slimcast gc store m",
}


def calls():
    # A child's peak memory begins at its parent's, so these wait until the commands are done.
    from slimcast_client import Device, stream
    from slimcast_server import packing, pruning, publishing, releasing, reporting, training
    from slimcast_server.cli.release_file import read_plan

    for module in ("packing.pipeline", "reporting.pipeline", "publishing.releasing"):
        importlib.import_module(f"slimcast_server.{module}")
    model, device, live = "../m.onnx", Device("device"), ("store", "m")
    photos, key = {"data": "../images", "preprocess": "imagenet"}, {"key": "k.key"}
    run = {"epochs": 1, "max_drop": 100, "preprocess": "imagenet"}
    return {
        "pack": lambda: packing.pack(model, "a.slim", **photos),
        "pack --lossless": lambda: packing.pack(
            model, "b.slim", preprocess="imagenet", lossless=True
        ),
        "pack --for": lambda: packing.pack(model, "c.slim", targets="cpu,jetpack6", **photos),
        "explore": lambda: reporting.explore(model, **photos),
        "report": lambda: reporting.report(model, "../a.slim", data="../images", output="a.html"),
        "prune": lambda: pruning.prune(model, "../images", "pruned", macs=0.8, **run),
        "train": lambda: training.train(model, "../images", "trained", ratio=8, **run),
        "inspect": lambda: packing.inspect("../a.slim"),
        "unpack": lambda: packing.unpack("../a.slim", "a.onnx"),
        "bundle": lambda: packing.bundle({"a": "../a.slim", "b": "../b.slim"}, "both.slim"),
        "keygen": lambda: publishing.keygen("k"),
        "publish": lambda: publishing.publish("../b.slim", *live, **key),
        "update": lambda: device.update(*live, trust="k.pub"),
        "canaries": lambda: publishing.set_canaries(*live, ["gate-7"], **key),
        "publish --rollout": lambda: publishing.publish("../a.slim", *live, rollout=5, **key),
        "rollout": lambda: publishing.rollout(*live, 100, **key),
        "update --frames": lambda: device.update(*live, trust="k.pub", frames="../images"),
        "status": lambda: device.status("m"),
        "run, one photo": lambda: device.load("m").classify("../photo.jpg"),
        "run, a video": lambda: sum(1 for _ in stream(device.load("m"), "../video.mp4")),
        "pull": lambda: publishing.pull(*live, "live.slim", trust="k.pub"),
        "releases": lambda: publishing.releases(*live),
        "fleet": lambda: publishing.fleet(*live),
        "promote": lambda: publishing.promote(*live, source="stable", channel="field", **key),
        "export": lambda: publishing.export(*live, "stick"),
        "release": lambda: releasing.release(read_plan("slimcast.toml"), "2", dry_run=True),
        "rollback": lambda: publishing.rollback(*live, **key),
        "gc": lambda: publishing.gc(*live),
    }


def timed_command(line):
    """Return the CPU seconds and the peak gigabytes."""
    program, *arguments = shlex.split(line)
    with tempfile.TemporaryFile() as log:
        path = Path(sys.executable).with_name(program)
        child = subprocess.Popen([path, *arguments], stdout=log, stderr=log)
        _, status, used = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            print(f"`{line}` failed:\n{log.read().decode()[-500:]}", file=sys.stderr)
    return math.nan if status else used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9


def timed_call(call):
    """Return the CPU seconds, with those of any child process."""
    started = time.process_time() + sum(os.times()[2:4])
    call()
    return time.process_time() + sum(os.times()[2:4]) - started


def write_video(photos):
    import av
    from PIL import Image

    with av.open("video.mp4", "w") as video:
        stream = video.add_stream("libx264", 25, {"preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = VIDEO_SIZE
        for photo in islice(cycle(photos), VIDEO_FRAMES):
            picture = Image.open(photo).convert("RGB").resize(VIDEO_SIZE)
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())


def enter(folder):
    folder.mkdir()
    os.chdir(folder)
    Path("slimcast.toml").write_text(SETTINGS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--skip", nargs="*", default=[], choices=COMMANDS, metavar="STEP")
    parser.add_argument("--longest-call", type=float, default=math.inf, help="skip slower ones")
    args = parser.parse_args()
    model, photos = args.model.resolve(), sorted(args.images.resolve().iterdir())
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        links = {"m.onnx": model, "images": photos[0].parent, "photo.jpg": photos[0]}
        for name, target in links.items():
            Path(name).symlink_to(target)
        with ProcessPoolExecutor(1) as child:  # which keeps this process small
            child.submit(write_video, photos).result()
        enter(Path(work, "commands"))
        commands = {}
        for step in (each for each in COMMANDS if each not in args.skip):
            commands[step] = timed_command(COMMANDS[step])
            print(f"{step}: {commands[step][0]:.2f} s", file=sys.stderr)
        enter(Path(work, "calls"))
        print("| step | command, s | its peak, GB | Python, s |")
        known = calls()
        for step, (seconds, peak) in commands.items():
            is_repeated = step in known and seconds <= args.longest_call
            again = f"{timed_call(known[step]):.2f}" if is_repeated else ""
            print(f"| {step} | {seconds:.2f} | {peak:.2f} | {again} |", flush=True)


if __name__ == "__main__":
    main()
