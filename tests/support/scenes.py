"""Footage of fixed cameras."""

import numpy as np
from PIL import Image


def footage(scenes, frames):
    """Yield so many frames of each scene, which a square crosses."""
    for scene in range(scenes):
        coarse = np.random.default_rng(scene).integers(30, 226, (16, 24, 3), dtype=np.uint8)
        ground = np.array(Image.fromarray(coarse).resize((96, 64), Image.Resampling.BICUBIC))
        for frame in range(frames):
            picture, left = ground.copy(), 80 * frame // frames
            picture[24:36, left : left + 12] = 255 * (frame % 2)
            yield picture
