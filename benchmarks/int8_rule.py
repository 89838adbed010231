"""Fit the rule by which `pack --int8` foretells speed, and see how well it does on other models.

Each model is timed in floats, and with several choices of operations in integers, on one thread.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from scipy.optimize import nnls

from slimcast_server import graphs
from slimcast_server.graphs.int8.partition import COSTS

TURNS, PRICES = 15, (0, 0.3, 1, 3)
TERMS = [(kind, integers) for kind in COSTS for integers in (False, True)]
RULE, PULL = np.array([COSTS[kind][integers] for kind, integers in TERMS]), 0.2


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def choices(partition, rng):
    """None, all, a front and a back, only the layers, and the best for some random losses."""
    every = list(partition.operations)
    yield from ([], every, every[: len(every) // 3], every[len(every) // 3 :])
    yield [each for each in every if each.layer]
    yield [each for each in every if not each.layer or each.layer.shape[1] > 1]
    names = [
        n for each in every for n in (*each.rounds, *([each.layer.name] if each.layer else ()))
    ]
    for price in PRICES:
        yield partition.cheapest(
            {name: rng.lognormal(-1, 1.5) / len(names) for name in names}, price
        )


def observe(path):
    """Yield each choice's work, and its time in nanoseconds."""
    model, rng = graphs.ready_for_int8(graphs.fold(onnx.load(path))), np.random.default_rng(0)
    (port,) = graphs.input_ports(model)
    feed = {port.name: rng.random([s if isinstance(s, int) else 1 for s in port.shape], np.float32)}
    shapes = graphs.activation_shapes(model, feed)
    layers = [layer for layer in graphs.find_layers(model) if layer.nodes]
    operations = graphs.find_operations(model, layers, shapes, "cpu")
    partition, scales = (
        graphs.Partition(model, "cpu", operations, shapes),
        dict.fromkeys(shapes, graphs.Scale(0.02)),
    )
    tried = list(choices(partition, rng))
    sessions = [session(graphs.to_int8(model, "cpu", chosen, scales)[0]) for chosen in tried]
    turns = [[seconds(each, feed) for each in sessions] for _ in range(TURNS)]
    for chosen, times in zip(tried, zip(*turns, strict=True), strict=True):
        work = partition.work(chosen)
        yield [work[term] for term in TERMS], 1e9 * statistics.median(times)


def seconds(each, feed):
    """In CPU time. A session of one thread computes on the caller's."""
    each.run(None, feed)
    started = time.thread_time()
    each.run(None, feed)
    return time.thread_time() - started


def fit(observed):
    """Some kinds of work nearly always come together, so each cost is held near its present one."""
    work, times = (np.array(side) for side in zip(*observed, strict=True))
    rows = np.vstack([work * RULE / times[:, None], PULL * np.eye(len(RULE))])
    return RULE * nnls(rows, np.r_[np.ones(len(times)), np.full(len(RULE), PULL)])[0]


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("models", type=Path, nargs="+", help="FP32 ONNX files of one input")
    found = {path.stem: list(observe(path)) for path in arguments.parse_args().models}
    print("| model | times faster | by the rule | its median error | if fitted to the others |")
    print("|---" * 5 + "|")
    for name, rows in found.items():
        work, times = (np.array(side) for side in zip(*rows, strict=True))
        unseen = fit([row for other in found if other != name for row in found[other]])
        real, ruled, blind = (each[0] / each for each in (times, work @ RULE, work @ unseen))
        errors = [f"{np.median(abs(each / real - 1)[1:]):.0%}" for each in (ruled, blind)]
        best = ruled.argmax()
        print(f"| {name} | {real[best]:.2f} | {ruled[best]:.2f} | {' | '.join(errors)} |")
    costs = fit([row for rows in found.values() for row in rows]).reshape(-1, 2)
    print(
        {
            kind: tuple(float(f"{c:.2g}") for c in pair)
            for kind, pair in zip(COSTS, costs, strict=True)
        }
    )


if __name__ == "__main__":
    main()
