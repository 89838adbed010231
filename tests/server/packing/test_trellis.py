"""Rounding along the trellis, and the bit that it saves."""

from dataclasses import replace

import numpy as np
import pytest

from slimcast_codec import limits
from slimcast_codec.packages.package import Package
from slimcast_codec.weights import blocks, trellis
from slimcast_server.packing.quantiser import grids, rate_distortion
from slimcast_server.packing.quantiser.trellis import cheapest_paths
from tests.support.graphs import Builder
from tests.support.packages import random_quantised


def wanted(rows, columns=200, spread=8):
    return np.random.default_rng(0).normal(0, spread, (rows, columns)).astype(np.float32)


def nearest_paths(values):
    return cheapest_paths(values, np.zeros_like(values))


def stored_bytes(matrix):
    block = random_quantised(np.random.default_rng(0), *matrix.shape)
    block = replace(block, coefficients=matrix.astype(np.int16)[:, :, None])
    frame = blocks.encode(block)
    decoded = blocks.decode(frame, blocks.Grid(*matrix.shape, 1, 1))
    np.testing.assert_array_equal(decoded.matrix, matrix)
    return len(frame)


@pytest.mark.parametrize("rows", [64, 129, 1000])
def test_it_costs_what_even_integers_do_and_errs_a_fifth_less(rows):
    values = wanted(rows, 800)
    coded, even = nearest_paths(values), 2 * np.rint(values / 2)
    assert np.mean((coded - values) ** 2) < 0.81 * np.mean((even - values) ** 2)
    assert stored_bytes(coded) < 1.01 * stored_bytes(even / 2)


def test_a_price_on_bits_beats_moving_the_values_toward_zero_first():
    values, shift = wanted(512, 400, spread=1.2), np.float32(0.25)

    def cost(coded):  # in bits, with the error at its slope for steps of 2
        return 8 * stored_bytes(coded) + np.square(coded - values).sum() / (
            0.8 * 4 * np.log(4) / 12
        )

    priced = cheapest_paths(values, np.full_like(values, shift))
    moved = nearest_paths(values - values.clip(-shift, shift))
    assert cost(priced) < cost(moved) - 0.03 * values.size


def test_changed_values_and_even_columns_cost_little():
    coded = nearest_paths(wanted(300))
    before = stored_bytes(coded)
    coded[:, ::3] = 2 * np.rint(wanted(300)[:, ::3] / 2)
    coded.flat[::601] += 1
    assert stored_bytes(coded) < before + 6 * 100 + 100


def test_other_integers_are_stored_plainly():
    assert trellis.find(np.rint(wanted(300)).astype(np.int16)) is None
    assert trellis.find(np.rint(wanted(300, spread=0.2)).astype(np.int16)) is None


def dense(weights, turned=False):
    b = Builder()
    stored = b.constant(weights.T.copy() if turned else weights, name="w")
    b.Gemm("x", stored, transB=int(not turned), out="y")
    return b.model({"x": ["n", weights.shape[1]]}, {"y": ["n", len(weights)]})


def paths(package):
    with Package(package) as opened:
        return [trellis.find(opened.block(index).matrix) for index in opened.indices(1)]


def test_each_block_of_a_large_layer_has_paths_of_its_own(packed, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_WEIGHTS", 130 * 96)
    found = paths(packed(dense(wanted(330, 96, 0.1)), task="other").result.path)
    assert [(path.lag, path.faults.any()) for path in found] == [(1, False)] * 3


def test_a_grouped_layer_follows_one_path_through_all_its_groups(packed):
    b = Builder()
    weights = b.constant(wanted(512, 9, 0.1).reshape(512, 1, 3, 3), name="w")
    b.Conv("x", weights, group=512, out="y")
    model = b.model({"x": ["n", 512, 4, 4]}, {"y": ["n", 512, 2, 2]})
    (path,) = paths(packed(model, task="other").result.path)
    assert not path.faults.any()


@pytest.mark.parametrize("inputs", [96, 2100])
def test_paths_along_the_inputs_go_on_through_every_stage_and_span(packed, inputs):
    model = dense(wanted(64, inputs, 0.1), turned=True)
    (path,) = paths(packed(model, task="other").result.path)
    assert path.lag == 1 and not path.faults.any()


def test_paths_along_the_inputs_err_less_at_the_same_size(packed, monkeypatch):
    model, options = dense(wanted(256, 256, 0.1), turned=True), {"task": "other", "ratio": 6}
    coded = packed(model, name="coded", **options).result
    monkeypatch.setattr(grids, "PATH_INPUTS", 1000)
    assert coded.drift.value < 0.95 * packed(model, **options).result.drift.value


@pytest.mark.parametrize("trait", ["like neighbours", "zero rows"])
def test_paths_along_the_inputs_are_left_out_where_they_would_lose(packed, monkeypatch, trait):
    weights, samples = wanted(128, 192, 0.1), wanted(192, 400, 1).T.copy()
    if trait == "zero rows":
        weights[:, ::3] = 0
    else:
        samples = samples.cumsum(1)
    model, options = dense(weights, turned=True), {"task": "other", "ratio": 10}
    chosen = packed(model, {"x": samples}, name="chosen", **options).result
    monkeypatch.setattr(grids, "PATH_INPUTS", 1000)
    plain = packed(model, {"x": samples}, **options).result
    assert chosen.drift.value < 1.05 * plain.drift.value and paths(chosen.path) == [None]


def test_a_transposed_convolution_follows_paths_too(packed):
    b = Builder()
    b.ConvTranspose("x", b.constant(wanted(96, 64, 0.1).reshape(96, 16, 2, 2), name="w"), out="y")
    model = b.model({"x": ["n", 96, 4, 4]}, {"y": ["n", 16, 5, 5]})
    (path,) = paths(packed(model, task="other").result.path)
    assert not path.faults.any()


def test_a_layer_of_few_outputs_is_rounded_plainly(packed, monkeypatch):
    monkeypatch.setattr(rate_distortion, "cheapest_paths", None)
    assert packed(dense(wanted(4, 1200, 0.1)), task="other").compressed("w")


@pytest.mark.parametrize("turned", [False, True])
def test_a_patch_keeps_a_layer_on_its_trellis(packed, turned):
    weights = wanted(128, 96, 0.1)
    first = packed(dense(weights, turned), name="first", task="other").result
    weights[:2] += 0.3 * weights[2:4]
    second = packed(dense(weights, turned), name="second", base=first.path).result
    assert second.patch_bytes < 0.15 * first.bytes
    assert paths(second.path)[0].faults.any() and second.bytes < 1.05 * first.bytes


def test_the_rate_term_moves_small_values_to_zero_and_leaves_large_ones():
    def chosen(size):
        rounder = rate_distortion.RateDistortion(
            None, np.full((1, 1, 1, 1), size), np.ones((1, 1, 1, 1))
        )
        return rounder.chooser(1.0, 1)(np.float32([[[[0.6, -0.6, 0.9]]]]), [0]).ravel().tolist()

    assert chosen(0.3) == [0, 0, 1] and chosen(5) == [1, -1, 1]
