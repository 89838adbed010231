"""Pretrained ResNet-18: how fast it is scored, how good the estimate is, and how fast it runs cut.

The sides of each ratio take turns.
"""

import statistics
import time

import numpy as np
import onnxruntime
import timm
import torch
from pretrained import MODELS, parser, tensor

from slimcast_server import pruning
from slimcast_server.pruning.methods.curl import cuttable, plan
from slimcast_server.training.sources.torch.export import checked_onnx

CALLS = 200


def seconds(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def ranks(scores):
    return scores.argsort().argsort()


def session(model, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    proto = checked_onnx(model, images).SerializeToString()
    return onnxruntime.InferenceSession(proto, options, ["CPUExecutionProvider"])


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--images", type=int, default=256 if torch.cuda.is_available() else 8)
    args = arguments.parse_args()
    files = sorted((args.data / "calibration").glob("*.jpg"))[: args.images]
    images = torch.from_numpy(np.stack([tensor(file) for file in files]))
    model = timm.create_model(MODELS["resnet18"], pretrained=True).eval().requires_grad_(False)
    channels = pruning.analyse(model, images)
    groups = cuttable(channels)
    units = np.concatenate([group.units for group in groups])

    def scores(scoring):
        return seconds(
            lambda: pruning.score_channels(model, channels, groups, images, None, scoring)
        )

    def whole_passes():
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model.to(device)
        return [seconds(lambda: model(images.to(device)).cpu())[1] for _ in range(10)]

    passes, (exact, exact_time) = whole_passes(), scores("exact")
    plain_time = len(units) * statistics.median(passes + whole_passes())
    estimate, estimate_time = scores("gradient")
    print(f"{len(units)} channels, {len(images)} images")
    print(f"a whole pass for each, from 20 of them: {plain_time:.0f} s")
    print(f"exact: {exact_time:.0f} s, {plain_time / exact_time:.1f} times faster")
    print(f"gradient estimate: {estimate_time:.1f} s")
    plans = [plan(channels, groups, each, pruning.Budget(0.5)) for each in (exact, estimate)]
    agreement = np.corrcoef(ranks(exact[units]), ranks(estimate[units]))[0, 1]
    cut = [set(channels.unit_of[each == 0]) for each in plans]
    print(f"rank correlation {agreement:.3f}; {len(cut[0] & cut[1]) / len(cut[0]):.0%} cut by both")

    feed = {"images": images[:1].numpy()}
    for multiple in (1, 8, 16):
        copies = plan(channels, groups, exact, pruning.Budget(0.5, multiple))
        pair = [session(m, images) for m in (model, pruning.resized(model, channels, copies))]
        times = [[seconds(lambda s=s: s.run(None, feed))[1] for s in pair] for _ in range(CALLS)]
        dense, smaller = 1000 * np.median(times, 0)
        faster = statistics.median(a / b for a, b in times)
        print(f"multiple {multiple}: {dense:.1f} ms to {smaller:.1f} ms, {faster:.2f} times faster")


if __name__ == "__main__":
    main()
