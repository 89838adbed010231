"""Which axis of a tensor file counts its samples."""

import numpy as np
import pytest

from slimcast_client.serving import samples_in
from slimcast_codec.packages.description import Port

ARRAYS = {
    "images": np.random.default_rng(0).random((12, 3, 4, 4), np.float32),
    "sizes": np.full((12, 2), 4),
}


def ports(images, sizes):
    return [Port("images", "float32", (images, 3, 4, 4)), Port("sizes", "int64", (sizes, 2))]


def pooling(feed):
    return {"scores": feed["images"].mean((2, 3)), "boxes": feed["images"].reshape(-1, 4)}


@pytest.mark.parametrize("batches", [("n", "m"), ("n", None), (1, "m"), ("n", 4), (4, "m")])
def test_images_stacked_beside_their_sizes_are_samples(batches):
    samples = samples_in(ARRAYS, ports(*batches), pooling)
    assert [each.shape for each in samples.values()] == [(12, 1, 3, 4, 4), (12, 1, 2)]


def test_frames_that_depend_on_each_other_stay_one_sample_beside_pooled_boxes():
    def tracking(feed):
        return {**pooling(feed), "so far": feed["images"].cumsum(0)}

    assert samples_in(ARRAYS, ports("t", "t"), tracking)["images"].shape == (1, 12, 3, 4, 4)
