"""The package format's limits. A file that declares more is refused before anything is decoded."""

# Protobuf cannot parse a larger file, and a rebuilt model is always one file.
MODEL_BYTES = 2**31 - 1
# A package or a patch: twice the largest model, which no packing comes near.
PACKAGE_BYTES = 4 << 30
# Room for 100,000 tensors and as many class names.
MANIFEST_BYTES = 32 << 20
FRAMES = 200_000
# A rebuild holds a few blocks at a time, so these two bound its memory.
BLOCK_WEIGHTS = 3 << 20
BLOCK_BYTES = 4 << 20
# The most that a frame may hold, packed or unpacked: many times what the worst block needs.
FRAME_BYTES = 32 << 20
# An 8x8 or 4x4x4 kernel. Larger ones are stored with one tap.
TAPS = 64
RANK = 32
# Per input of the self-test, and per preprocessed image: a batch of eight 1080p frames fits.
INPUT_VALUES = 1 << 26


def block_rows(row_weights: int) -> int:
    """How many rows of a quantised tensor one block holds."""
    return BLOCK_WEIGHTS // row_weights
