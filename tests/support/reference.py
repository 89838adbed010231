"""A slow decoder that follows docs/reference/package-format.md, and none of the codec's code."""

import hashlib
import io
import json
import struct
from functools import partial

import numpy as np
import zstandard

DIGITS = {4: 4, 10: 2, 16: 2, 255: 1}


def envelope(data, kind):
    magic, version, count = struct.unpack_from("<4sHI", data)
    assert magic == kind and version in (1, 2, 3)
    assert hashlib.sha256(data[:-32]).digest() == data[-32:]
    body = io.BytesIO(data[10 + 4 * count :])
    lengths = struct.unpack_from(f"<{count}I", data, 10)
    frames = (io.BytesIO(zstandard.decompress(body.read(n)) if n else b"") for n in lengths)
    return json.load(next(frames)), frames


def decode(data):
    manifest, frames = envelope(data, b"SLIM")
    return rebuild(manifest, map(read, frames, layouts(manifest)))


def patched(base, data):
    """Return the model that a patch leads to."""
    (manifest, frames), (patch, changes) = envelope(base, b"SLIM"), envelope(data, b"SLIP")
    old = list(map(read, frames, layouts(manifest)))
    steps = zip(patch["steps"], changes, layouts(patch["manifest"]))
    return rebuild(
        patch["manifest"], (apply(kind, old[source], *rest) for (kind, source), *rest in steps)
    )


def apply(kind, old, block, layout):
    if kind in ("whole", "copy"):
        return read(block, layout) if kind == "whole" else old
    if kind == "predict":
        return quantised(block, *layout, partial(predicted, old))
    change = read(block, layout)
    if isinstance(old, bytes):
        return bytes(a ^ b for a, b in zip(old, change))
    before, moves = old[0] * {"change": 1, "refine": 2}[kind], change[0]
    others = [(a.view("u1") ^ b.view("u1")).view(a.dtype) for a, b in zip(old[1:], change[1:])]
    return [(before + moves).astype(np.int16).astype(np.int64), *others, *change[len(old) :]]


def layouts(manifest):
    for tensor in [{"size": manifest["graph_bytes"], "width": 1}, *manifest["tensors"]]:
        yield from layouts_of(tensor)


def layouts_of(tensor):
    if "grid" not in tensor:
        size = tensor["size"]
        return [(min(2**22, size - start), tensor["width"]) for start in range(0, size, 2**22)]
    rows, columns, taps, bases = (tensor["grid"][k] for k in ("rows", "columns", "taps", "bases"))
    step = 3 * 2**20 // (columns * taps)
    return [(min(step, rows - start), columns, taps, bases) for start in range(0, rows, step)]


def read(block, layout):
    return planes(block, *layout) if len(layout) == 2 else quantised(block, *layout)


def rebuild(manifest, blocks):
    def tensor_bytes(tensor):
        own = [next(blocks) for _ in layouts_of(tensor)]
        return b"".join(weights(tensor["dtype"], *b) if "grid" in tensor else b for b in own)

    graph, model = io.BytesIO(tensor_bytes({"size": manifest["graph_bytes"], "width": 1})), b""
    for tensor in manifest["tensors"]:
        model += graph.read(tensor["gap"]) + tensor_bytes(tensor)
    return model + graph.read()


def planes(block, size, width):
    return np.frombuffer(block.read(size), np.uint8).reshape(width, -1).T.tobytes()


def quantised(block, height, columns, taps, bases, stored=None):
    """Return the coefficients, the bases, the two factors and any two units."""

    def factors():
        return [np.frombuffer(planes(block, 4 * n, 4), "<f4") for n in (height, columns)]

    b = np.frombuffer(block.read(2 * bases * taps), "<i2").reshape(bases, taps)
    r, c = factors()
    shape = height, columns * bases
    a = coefficients(block, *shape, partial(stored or alone, block, shape, r, c))
    a = a.reshape(height, columns, bases)
    return [a, b, r, c, *(factors() if block.tell() < len(block.getvalue()) else ())]


def weights(dtype, a, b, r, c, *units):
    if units:
        r, c = r / units[0], c / units[1]
    values = (a @ b.astype(np.int64)).astype(np.float32) * r[:, None, None] * c[:, None]
    values += np.float32(0)
    values = np.rint(values.clip(-127, 127)) if dtype == "int8" else values
    return values.astype(dtype).tobytes()


def coefficients(block, height, width, stored):
    """`stored()` gives a function from a row's number and its lowest bits to its stored values."""
    (lag,) = block.read(1)
    if not lag:
        row = stored()
        return np.array([row(r, None) for r in range(height)]).astype(np.int16).astype(np.int64)
    coded = np.unpackbits(np.frombuffer(block.read(-(-width // 8)), np.uint8))
    faults = np.unpackbits(np.uint8(run(block, height * len(coded) // 8))).reshape(height, -1)
    row, high, low, found = stored(), {}, {}, []
    for r in range(height):
        earlier = low.get(r - 2 * lag, 0) + high.get(r - 3 * lag, 0) + low.get(r - 5 * lag, 0)
        low[r] = (faults[r, :width].astype(np.int64) + earlier) % 2
        halves = row(r, low[r])
        high[r] = halves % 2 * coded[:width]
        found.append(2 * halves + low[r])
    return np.array(found).astype(np.int16).astype(np.int64)


def alone(block, shape, *factors):
    found = matrix(block, *shape)
    return lambda r, low: found[r]


def predicted(old, block, shape, r, c):
    (height, width), (a, b, old_r, old_c, *_) = shape, old
    (exponent,), bases = struct.unpack("b", block.read(1)), width // len(c)
    mix = np.frombuffer(block.read(2 * len(b) * bases), "<i2").reshape(-1, bases)
    class_gains, numbers, row_gains = list(block.read(12)), block.read(48), block.read(height)
    runs = [
        iter(run(block, int.from_bytes(block.read(3), "little"))) for _ in range(max(numbers) + 1)
    ]
    ratios = (np.clip(each, 2.0**-30, 2.0**30) for each in (old_r / r, old_c / c))
    p = np.frombuffer(weights("float32", a, mix, *ratios), "f4") * np.float32(2.0 ** (exponent + 5))
    p = np.rint(p.clip(-(2**20), 2**20)).astype(np.int64).reshape(shape)
    classes = [min(int(2 * total // height).bit_length(), 11) for total in abs(p).sum(0)]

    def row(r, low):
        g, unit = p[r] * np.take(class_gains, classes) * row_gains[r] // 4096, 32
        if low is not None:
            g, unit = g - 32 * low, 64
        whole = (g + unit // 2) // unit
        left = g - unit * whole
        contexts = 4 * np.array(classes) + np.minimum(8 * abs(left) // unit, 3)
        misses = np.array([signed(next(runs[numbers[each]])) for each in contexts])
        return np.where(left > 0, whole - misses, whole + misses)

    return row


def signed(value):
    return -(value + 1) // 2 if value % 2 else value // 2


def matrix(block, height, width):
    rows, columns, values = block.read(height), block.read(width), []
    while len(values) < height * width:
        values += run(block, int.from_bytes(block.read(3), "little"))
    places = sorted((a + b, a, r, c) for r, a in enumerate(rows) for c, b in enumerate(columns))
    found = np.zeros((height, width), np.int64)
    for (_, _, r, c), value in zip(places, values):
        found[r, c] = signed(value)
    return found


def run(block, count):
    (mode,) = block.read(1)
    if mode == 0:
        return [0] * count
    if mode == 1:
        return [low + 256 * high for low, high in zip(block.read(count), run(block, count))]
    if mode == 2:
        gaps = block.read(int.from_bytes(block.read(3), "little"))
        beyond, values = iter(run(block, len(gaps) - gaps.count(255))), []
        for gap in gaps:
            values += [0] * gap + ([] if gap == 255 else [1 + next(beyond)])
        return values + [0] * (count - len(values))
    packed = block.read(-(-count // DIGITS[mode]))
    digits = [byte // mode**place % mode for byte in packed for place in range(DIGITS[mode])]
    beyond = iter(run(block, digits[:count].count(mode - 1)))
    return [digit + next(beyond) if digit == mode - 1 else digit for digit in digits[:count]]


def delta(old, data):
    body, both = io.BytesIO(data), bytearray(old)
    assert body.read(6) == b"SLID\3\0"
    while header := body.read(16):
        listed, coded, place, length = struct.unpack("<4I", header)
        table = zstandard.decompress(body.read(listed))
        raw = zstandard.ZstdCompressionDict(both[place:][:length], zstandard.DICT_TYPE_RAWCONTENT)
        rest, back = io.BytesIO(zstandard.ZstdDecompressor(raw).decompress(body.read(coded))), 0
        rows = planes(io.BytesIO(table), len(table), 12)
        for skip, length, change in struct.iter_unpack("<3i", rows):
            both += rest.read(skip)
            back += change
            both += both[-back:][:length]
        both += rest.read()
    return bytes(both[len(old) :])
