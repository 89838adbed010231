"""Rounding along the trellis, and the bit that it saves."""

from dataclasses import replace

import numpy as np
import pytest

from slimcast_codec import blocks, trellis
from slimcast_server.packing.viterbi import nearest_paths
from tests.support.graphs import Builder
from tests.support.packages import random_quantised


def wanted(rows, columns=200, spread=8):
    return np.random.default_rng(0).normal(0, spread, (rows, columns)).astype(np.float32)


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


def test_changed_values_and_even_columns_cost_little():
    coded = nearest_paths(wanted(300))
    before = stored_bytes(coded)
    coded[:, ::3] = 2 * np.rint(wanted(300)[:, ::3] / 2)
    coded.flat[::601] += 1
    assert stored_bytes(coded) < before + 6 * 100 + 100


def test_other_integers_are_stored_plainly():
    assert trellis.find(np.rint(wanted(300)).astype(np.int16)) is None
    assert trellis.find(np.rint(wanted(300, spread=0.2)).astype(np.int16)) is None


def test_a_patch_keeps_a_layer_on_its_trellis(packed, tmp_path):
    def model(moved):
        b = Builder()
        weights = wanted(128, 96, 0.1)
        weights[:2] += moved * wanted(2, 96, 0.1)[::-1]
        b.Gemm("x", b.constant(weights, name="w"), transB=1, out="y")
        return b.model({"x": ["n", 96]}, {"y": ["n", 128]})

    first = packed(model(0), name="first", task="other").result
    second = packed(model(0.3), name="second", base=first.path).result
    assert second.patch_bytes < 0.15 * first.bytes
    assert second.bytes < 1.05 * first.bytes  # off the trellis, it would be a seventh larger
