"""Recording a self-test that a sound runtime passes and wrong weights fail."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import onnx
from msgspec.structs import replace

from slimcast_codec.packages import selftest
from slimcast_codec.packages.description import Description, Probe, SelfTest, Sketch
from slimcast_server.errors import ModelError
from slimcast_server.graphs import (
    FLOAT_TYPES,
    Runner,
    TensorEdit,
    Tensors,
    emulate_half,
    integer_sources,
    is_quantised,
    selected_tensors,
    set_data,
)

SEEDS = (0, 100, 200, 300)
# A detector finds nothing in noise, and then any weights give its blank answer. Noise with this
# many times the samples' range rouses it.
LOUDNESS = (1, 8, 32)
# With their names, 16 sketches of 192 values in all stay under 4 KB.
MAX_SKETCHES, TOTAL_VALUES, MOST_VALUES = 16, 192, 32
# TF32 and FP16 round weights and activations by about 0.0003 each. The tolerance is a multiple of
# what a few times that noise does; FP16 gets more since a GPU may also add in FP16.
ROUNDING_NOISE = 0.001
ALLOWANCE = {"fp32": 4.0, "fp16": 10.0}
# In INT8, one value that rounds the other way changes the rounding of all after it. So a sound
# runtime may differ by as much as one whose steps are all a little off, but not by thrice that.
STEP_NOISE, INT8_ALLOWANCE = 0.004, 3.0
DAMAGE = 0.2  # the noise that stands for wrong weights
DRAWS = 65521  # noise repeats after so many weights: a prime, so that no two rows get the same
LEAST_POWER = 1.5
# Runtimes approximate sigmoid and softmax differently, by about this much a value.
APPROXIMATION = 1e-6


def record_self_test(
    model: onnx.ModelProto, described: Description, candidates: Iterable[tuple[Probe, ...]]
) -> tuple[SelfTest, bool]:
    """Record the answer to the quietest input that tells damage from rounding. Say if none does."""
    names = [port.name for port in described.outputs if port.dtype != "other"][:MAX_SKETCHES]
    runner = cache(lambda: Runner(model, names))
    probes, answers = first_accepted(runner(), candidates)
    tests: list[SelfTest] = []
    for louder in dict.fromkeys(tuple(_louder(p, gain) for p in probes) for gain in LOUDNESS):
        try:
            answers = answers if louder == probes else _answers(runner(), louder)
            runner.cache_clear()  # one session at a time keeps the memory down
            power, test = _best_seed(model, described, names, answers, louder)
        except ModelError:
            if not tests:
                raise
            break  # the model refuses so loud an input
        if power > LEAST_POWER:
            return test, False
        tests.append(test)
    return tests[0], True


def _louder(probe: Probe, gain: int) -> Probe:
    if probe.dtype != "float32":
        return probe
    further = (gain - 1) * (probe.high - probe.low) / 2
    return replace(probe, low=probe.low - further, high=probe.high + further)


def _best_seed(
    model: onnx.ModelProto,
    described: Description,
    names: Sequence[str],
    originals: Sequence[Tensors],
    probes: tuple[Probe, ...],
) -> tuple[float, SelfTest]:
    """Return the best test with its power: how many tolerances off a damaged model is."""
    feeds = [selftest.inputs(SelfTest(seed, probes, ())) for seed in SEEDS]
    rng, selected = np.random.default_rng(0), selected_tensors(model)
    exact = integer_sources(model)
    length = min(MOST_VALUES, TOTAL_VALUES // max(len(names), 1))
    sketches = [_sketches(answer, length, selected) for answer in originals]

    def distances(variant: onnx.ModelProto, noise: float, in_feed: float) -> list[list[float]]:
        # Unoptimised, a quantised graph computes in floats, as some runtimes do.
        other = Runner(
            variant, names, not is_quantised(model), change=_adding_noise(model, exact, noise, rng)
        )
        answers = (other(_noisy_feed(feed, in_feed, rng)) for feed in feeds)
        pairs = zip(sketches, answers, strict=True)
        return [[selftest.distance(s, answer[s.name]) for s in row] for row, answer in pairs]

    emulated = emulate_half(model)
    rounded = [distances(emulated, ROUNDING_NOISE, ROUNDING_NOISE) for _ in range(2)]
    damaged = distances(model, DAMAGE, 0)
    scored = []
    allowance = INT8_ALLOWANCE if is_quantised(model) else ALLOWANCE[described.precision]
    for index, seed in enumerate(SEEDS):
        noises = allowance * np.maximum(rounded[0][index], rounded[1][index])
        kept = [
            (replace(sketch, tolerance=_short(sketch.tolerance + noise)), damage)
            for sketch, noise, damage in zip(sketches[index], noises, damaged[index], strict=True)
            if np.isfinite(noise)
        ]
        power = max((min(damage / s.tolerance, 1e6) for s, damage in kept), default=0)
        scored.append((power, SelfTest(seed, probes, tuple(sketch for sketch, _ in kept))))
    return max(scored, key=lambda pair: pair[0])


def first_accepted(
    run: Runner, candidates: Iterable[tuple[Probe, ...]]
) -> tuple[tuple[Probe, ...], list[Tensors]]:
    """Return the first probes that the model runs on, with its answer for each seed."""
    failures = []
    for probes in candidates:
        try:
            return probes, _answers(run, probes)
        except ModelError as error:
            failures.append(error)
    raise ModelError(
        "No synthetic input suits the self-test; give --data, so that it can use your samples' "
        f"shapes and ranges. {failures[0]}"
    )


def _answers(run: Runner, probes: tuple[Probe, ...]) -> list[Tensors]:
    return [run(selftest.inputs(SelfTest(seed, probes, ()))) for seed in SEEDS]


def _sketches(outputs: Tensors, length: int, selected: set[str]) -> Sequence[Sketch]:
    """Sketch each output, with the least tolerance that it can have."""
    sketches = []
    for name, output in outputs.items():
        if np.isfinite(output).all():
            ordered = name not in selected
            values = selftest.summarise(output, min(length, max(output.size, 1)), ordered)
            least = ROUNDING_NOISE * np.linalg.norm(values) + APPROXIMATION * np.sqrt(
                output.size + 1
            )
            sketches.append(Sketch(name, ordered, tuple(map(_short, values)), float(least)))
    return sketches


def _adding_noise(
    model: onnx.ModelProto, exact: set[str], noise: float, rng: np.random.Generator
) -> TensorEdit:
    steps = {node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear"}

    def change(tensor: onnx.TensorProto) -> None:
        if tensor.name in steps and not tensor.dims:
            step = onnx.numpy_helper.to_array(tensor)
            set_data(tensor, (step * (1 - STEP_NOISE * rng.uniform(0.5, 1))).astype(step.dtype))
        weights = len(tensor.dims) > 1 and np.prod(tensor.dims) >= 16
        weights = weights and tensor.name not in exact
        integers = tensor.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
        if weights and (tensor.data_type in FLOAT_TYPES or (integers and noise >= DAMAGE)):
            array = onnx.numpy_helper.to_array(tensor)
            with np.errstate(all="ignore"):
                factors = 1 + noise * rng.standard_normal(min(array.size, DRAWS), np.float32)
                noisy = array * np.resize(factors, array.shape)
                set_data(tensor, noisy.astype(array.dtype, copy=False))

    return change


def _noisy_feed(feed: Tensors, noise: float, rng: np.random.Generator) -> Tensors:
    return {
        name: np.asarray(array * (1 + noise * rng.standard_normal(array.shape)), array.dtype)
        if array.dtype.kind == "f"
        else array
        for name, array in feed.items()
    }


def _short(value: float) -> float:
    return float(f"{value:.5g}")
