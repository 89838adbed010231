import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from slimcast_codec.errors import MalformedError
from slimcast_codec.weights import entropy, frames, scale_classes


def coded(matrix):
    frame = frames.compress(scale_classes.encode(matrix))
    cursor = frames.Cursor(frame)
    decoded = scale_classes.decode(cursor, *matrix.shape)
    cursor.finish()
    np.testing.assert_array_equal(decoded, matrix)
    return len(frame)


def ideal_bytes(values):
    counts = np.unique(values, return_counts=True)[1]
    return -(counts * np.log2(counts / counts.sum())).sum() / 8


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    arrays(
        np.int16,
        array_shapes(min_dims=2, max_dims=2, max_side=30),
        elements=st.integers(-2, 2) | st.integers(-(2**15), 2**15 - 1),
    )
)
def test_any_integers_come_back(matrix):
    coded(matrix)


@pytest.mark.parametrize("spread", [0.14, 0.2, 0.35, 0.6, 1, 2, 5, 20, 300])
def test_size_is_near_the_entropy(spread):
    values = np.rint(np.random.default_rng(0).laplace(0, spread, (600, 700))).astype(np.int16)
    assert coded(values) < 1.04 * ideal_bytes(values)


@pytest.mark.parametrize("shape", [(400, 1), (1, 500), (400, 500)], ids=["rows", "columns", "both"])
def test_rows_and_columns_of_different_scales_are_coded_apart(shape):
    rng = np.random.default_rng(0)
    spreads = rng.choice([0.5, 2, 8], (shape[0], 1)) * rng.choice([0.5, 2, 8], shape[1])
    values = np.rint(rng.normal(0, 1, (400, 500)) * spreads).astype(np.int16)
    spreads = np.broadcast_to(spreads, values.shape)
    apart = sum(ideal_bytes(values[spreads == s]) for s in np.unique(spreads))
    assert coded(values) < 1.03 * apart < 0.93 * ideal_bytes(values)


@pytest.mark.parametrize("gap", [254, 255, 256, 510, 70_000])
def test_long_gaps(gap):
    values = np.zeros((1, 40 * (gap + 1) + 3), np.int16)
    values[0, gap :: gap + 1] = -7
    coded(values)


def test_endless_escapes_are_refused():
    cursor = frames.Cursor(frames.compress([bytes([4, 3]) * 5000]))
    with pytest.raises(MalformedError, match="nested too deeply"):
        entropy.decode_integers(cursor, 1)


def test_a_gap_past_the_end_is_refused():
    cursor = frames.Cursor(frames.compress([bytes([entropy.SPARSE, 1, 0, 0, 9, entropy.ZEROS])]))
    with pytest.raises(MalformedError, match="past its end"):
        entropy.decode_integers(cursor, 9)
