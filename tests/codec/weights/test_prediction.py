import io
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from slimcast_codec.errors import PackageError
from slimcast_codec.weights import blocks, frames, prediction, trellis
from slimcast_codec.weights.blocks import Grid
from tests.support import reference
from tests.support.packages import random_quantised


def on_the_trellis(block, lag):
    """Set the lowest bits as the code would, but for a few faults."""
    halves, width = block.matrix >> 1, block.matrix.shape[1]
    faults = np.random.default_rng(0).random(halves.shape) < 0.005
    trellis.Path(lag, np.packbits(np.arange(width) != 1), np.packbits(faults, 1)).restore(halves)
    return replace(block, coefficients=halves.reshape(block.coefficients.shape))


def regridded(old, scale):
    """The same weights with another step, and with the bases in another order."""
    integers = np.rint(scale * old.coefficients[..., ::-1]).astype(np.int16)
    factors = old.row_factors / np.float32(scale)
    return replace(old, bases=old.bases[::-1], row_factors=factors, coefficients=integers)


def grid_of(block):
    return Grid(*block.coefficients.shape[:2], *block.bases.shape[::-1])


def assert_comes_back(old, new):
    frame = prediction.encode(old, new)
    assert blocks.encode(prediction.decode(frame, old, grid_of(new))) == blocks.encode(new)
    before = [old.coefficients.astype(np.int64), old.bases, old.row_factors, old.column_factors]
    layout = tuple(vars(grid_of(new)).values())
    found = reference.apply("predict", before, io.BytesIO(frames.decompress(frame)), layout)
    assert np.array_equal(found[0], new.coefficients)
    return len(frame)


@pytest.mark.parametrize("lag", [0, 1, 4])
def test_a_new_grid_costs_a_fraction_of_the_block(lag):
    old = random_quantised(np.random.default_rng(lag), 203, 37, 9, 3, spread=9)
    new = on_the_trellis(regridded(old, 0.8), lag) if lag else regridded(old, 0.8)
    assert bool(trellis.find(new.matrix)) == bool(lag)
    assert assert_comes_back(old, new) < 0.45 * len(blocks.encode(new))


def test_contexts_that_miss_share_no_run_with_those_that_never_do():
    contexts = np.arange(48, dtype=np.uint8).repeat(500)
    missed = np.random.default_rng(0).integers(-1, 2, len(contexts), np.int16) * (contexts >= 40)
    assert prediction._share_runs(missed, contexts).tolist() == [0] * 40 + [1] * 8


@pytest.mark.parametrize("seed", range(12))
def test_any_two_blocks_of_one_shape_have_a_frame(seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(1, 40, 2), rng.choice([1, 9]))

    def block():
        found = random_quantised(rng, *shape, rng.integers(1, shape[2] + 1))
        largest = rng.choice([0, 3, 32767])
        found.coefficients[:] = rng.integers(-largest - 1, largest + 1, found.coefficients.shape)
        found.row_factors[:] = rng.choice([2.0**-60, 1, 2.0**40])
        found.bases[:] *= rng.integers(0, 4, (len(found.bases), 1), np.int16).clip(0, 1)
        return replace(found, units=(found.row_factors, found.column_factors) if seed % 2 else None)

    assert_comes_back(block(), block())


@pytest.mark.filterwarnings("error")
def test_a_damaged_frame_is_refused_or_gives_some_block():
    rng = np.random.default_rng(0)
    old = random_quantised(rng, 64, 8, 9, 2, spread=9)
    new, refused = on_the_trellis(regridded(old, 0.8), 1), 150
    data = np.frombuffer(frames.decompress(prediction.encode(old, new)), np.uint8)
    for place in rng.choice(len(data), refused):
        damaged = data.copy()
        damaged[place] = rng.integers(256)
        with suppress(PackageError):
            found = prediction.decode(frames.compress([damaged.tobytes()]), old, grid_of(new))
            assert found.coefficients.shape == new.coefficients.shape
            refused -= 1
    assert refused
