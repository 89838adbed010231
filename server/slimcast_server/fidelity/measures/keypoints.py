"""The constants of COCO's object keypoint similarity (OKS), which the loss and the figure share."""

import numpy as np

from slimcast_server.fidelity.measures.measure import Array

# How far COCO's annotators differed, as a share of a person's size, from the nose to the ankles.
SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
BOX_SHARE = 0.53  # of its box, which an object of unknown area is taken to fill, as by Ultralytics


def falloffs(count: int) -> Array:
    """A keypoint's similarity is `exp(-falloff * distance ** 2 / area)`.

    Any other count of keypoints than COCO's gets the mean of its sigmas.
    """
    sigmas = SIGMAS if count == len(SIGMAS) else np.full(count, SIGMAS.mean())
    return np.asarray(1 / (8 * np.square(sigmas)))
