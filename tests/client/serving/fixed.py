"""A detector whose outputs are always the same."""

import numpy as np

from slimcast_codec.packages.description import Columns, Head
from tests.support.releases import parse

HEAD = Head(kind="yolov8", boxes=Columns("y", 6, 0, 4), scores=Columns("y", 6, 4, 6), overlap=0.5)
ROWS = [
    [8, 8, 4, 4, 0.9, 0],
    [8, 8, 4, 5, 0.8, 0],  # the same object
    [8, 8, 4, 4, 0, 0.7],  # another class in its place
    [15, 5, 4, 4, 0.3, 0],  # partly outside the image
    [3, 8, 2, 2, 0.2, 0],
]
FRAME = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)


def giving(output):
    output = np.float32([output])
    shape = ",".join(map(str, output.shape))
    body = "m = ReduceMin<keepdims = 0>(x) zero = Sub(m, m) y = Add(fixed, zero)"
    return parse(f"(float[1,3,16,16] x) => (float[{shape}] y) {{ {body} }}", fixed=output)
