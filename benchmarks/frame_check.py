"""What the check on a device's frames refuses: the tables in docs/explanation/release-checks.md.

WORK holds the packages that benchmarks/succession.py made, and any others to try: each NAME.slim
is run in FP16 and with faults, and each "NAME, INT8.slim" is run in integers and in floats. No GPU
is used: a runtime is imitated by changing the graph or its outputs. FRAMES is a folder or a video.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime

from benchmarks.succession import PAIRS, altered
from slimcast_client.frames.answers import answers_of
from slimcast_client.frames.comparing import judged, with_agreement, with_retention
from slimcast_client.frames.sampling import sample_frames
from slimcast_client.serving.answers import batch_of
from slimcast_client.usage import FrameCheck
from slimcast_codec.packages.description import Preprocessing
from slimcast_codec.packages.package import Package
from slimcast_server import packing
from slimcast_server.graphs import emulate_half, to_half

FP16_FRAMES = 4  # by which the layers that stay FP32 are chosen
OTHER_PAIRS = [("MobileNetV2", "ResNet-18"), ("ResNet-18", "MobileNetV2")]
OTHER_PAIRS += [(name, f"{name}, ruined") for name in ("MobileNetV2", "YOLOv8n", "DeepLabv3")]


def opened(path):
    with Package(path) as package, TemporaryDirectory() as folder:
        return package.description, onnx.load(packing.unpack(path, Path(folder, "m.onnx")).path)


def runner(model, **config):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    for key, value in config.items():
        settings.add_session_config_entry(f"session.{key}", value)
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def with_noisy_weights(model, share):
    """Move each weight by a share of its layer's spread, as a wrong scale or kernel would."""
    noisy, rng = onnx.ModelProto(), np.random.default_rng(0)
    noisy.CopyFrom(model)
    weights = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for tensor in (each for each in noisy.graph.initializer if each.name in weights):
        values = onnx.numpy_helper.to_array(tensor)
        values = values + share * values.std() * rng.standard_normal(values.shape, np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return noisy


def runtimes(name, described, model, frames):
    """Yield each imitation's name, the graph as the CPU runs it, and as the runtime does."""
    if described.int8:
        cpu = runner(model, x64quantprecision="1")
        yield "INT8, rounded otherwise", cpu, runner(emulate_half(model), disable_quant_qdq="1")
        return
    cpu = runner(model)
    half = to_half(model, [batch_of(described, frame) for frame in frames[:FP16_FRAMES]])
    yield "FP16", cpu, runner(emulate_half(half))
    yield "weights 5% off", cpu, runner(with_noisy_weights(model, 0.05))


def row(first, second, share, *rest):
    cells = first, second, "-" if share is None else f"{share:.1%}", *rest
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def compare_runtimes(path, frames):
    described, model = opened(path)
    references = {}
    for imitation, cpu, other in runtimes(path.stem, described, model, frames):
        if cpu not in references:
            references[cpu] = answers_of(cpu, described, frames)
        own = answers_of(other, described, frames)
        check = with_agreement(judged(FrameCheck(runtime=""), own), own, references[cpu])
        row(path.stem, imitation, check.agreement, check.verdict)


def compare_releases(work, models, frames, pairs):
    changed, runs = dict(altered(models)), {}

    def run(name):
        if name not in runs:
            source = name.partition(",")[0] if name in changed else name.removesuffix(", ruined")
            described, model = opened(work / f"{source}.slim")
            if name.endswith(", ruined"):
                model = with_noisy_weights(model, 0.5)
            runs[name] = described, answers_of(runner(changed.get(name, model)), described, frames)
        return runs[name]

    for live, new in pairs:
        check = with_retention(
            judged(FrameCheck(runtime=""), run(new)[1]), frames, run(live), run(new)
        )
        row(live, new, check.kept, check.objects, check.verdict)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "work", "frames"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--runtimes", nargs="*", metavar="NAME", help="only these packages")
    parser.add_argument("--pairs", nargs="*", type=int, metavar="N", help="only these rows")
    given = parser.parse_args()
    frames = sample_frames(given.frames, Preprocessing(480, 480)).frames
    print(len(frames), "frames")
    for path in sorted(given.work.glob("*.slim")):
        if given.runtimes is None or path.stem in given.runtimes:
            compare_runtimes(path, frames)
    pairs = PAIRS + OTHER_PAIRS
    chosen = pairs if given.pairs is None else [pairs[n] for n in given.pairs]
    compare_releases(given.work, given.models, frames, chosen)


if __name__ == "__main__":
    main()
