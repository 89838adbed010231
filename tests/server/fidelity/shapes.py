"""The outputs of detectors that give masks, keypoints or angles, with no model behind them."""

import numpy as np

from slimcast_codec.packages.description import Columns, Head

INPUT, CLASSES, OBJECTS = (128, 96), 2, 6  # the objects stand in two rows of three
KINDS = {"mask": OBJECTS, "keypoint": 17 * 3, "rotated": 1}  # and their further columns


def head_of(kind):
    width = 4 + CLASSES + KINDS[kind]
    boxes, scores, rest = (Columns("y", width, *each) for each in ((0, 4), (4, 6), (6, width)))
    fields = {
        "mask": {"extra": rest, "prototypes": "maps"},
        "keypoint": {"extra": rest, "keypoint_values": 3},
        "rotated": {"angle": rest},
    }
    return Head(kind="yolov8", boxes=boxes, scores=scores, overlap=0.7, **fields[kind])


def outputs_of(kind, images, noise=0.0, seed=0):
    """Whatever the `noise`, a seed gives the same objects."""
    rng = np.random.default_rng(seed)
    return [_image(kind, rng, noise) for _ in range(images)]


def _image(kind, rng, noise):
    def noisy(values, scale):
        return values + noise * scale * rng.normal(size=values.shape)

    centres = np.array([(x, y) for y in (33, 63) for x in (24, 64, 104)], float)
    sizes = rng.uniform((24, 8), (30, 12), (OBJECTS, 2))
    sizes[:, 1] *= 1 if kind == "rotated" else 2.4
    scores = np.eye(CLASSES)[rng.integers(0, CLASSES, OBJECTS)] * rng.uniform(
        0.3, 0.9, (OBJECTS, 1)
    )
    outputs = {}
    if kind == "mask":  # each prototype is an ellipse in one object's box
        cells = np.mgrid[2 : INPUT[1] : 4, 2 : INPUT[0] : 4][::-1].transpose(1, 2, 0)
        radii = np.linalg.norm((cells - centres[:, None, None]) / sizes[:, None, None], axis=3)
        outputs["maps"] = np.float32(noisy(20 * (0.45 - radii).clip(-0.3), 5)[None])
        extra = np.eye(OBJECTS)
    elif kind == "keypoint":
        points = centres[:, None] + sizes[:, None] * rng.uniform(-0.5, 0.5, (OBJECTS, 17, 2))
        extra = np.dstack([noisy(points, 3), rng.random((OBJECTS, 17))]).reshape(OBJECTS, -1)
    else:
        extra = noisy(rng.uniform(0.5, 1, (OBJECTS, 1)), 0.3)
    return {"y": np.float32(np.hstack([centres, sizes, scores, extra])[None]), **outputs}
