"""Small videos, really encoded."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

MATRICES = {"bt601": (6, 0.299, 0.114), "bt709": (1, 0.2126, 0.0722), "bt2020": (9, 0.2627, 0.0593)}
_QUICK = {
    "libx264": {"preset": "veryfast", "crf": "12", "sc_threshold": "0"},
    "libx265": {"preset": "ultrafast", "crf": "12", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"deadline": "realtime", "crf": "12", "b": "0"},
    "mjpeg": {"qmin": "2", "qmax": "2"},
}


def view(seed, size=(96, 64)):
    """A smooth picture, (height, width, 3), that is unlike that of any other seed."""
    coarse = np.random.default_rng(seed).integers(30, 226, (8, 12, 3), dtype=np.uint8)
    return np.array(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))


def write_video(
    path, pictures, codec="libx264", gop=12, rate=10, matrix="bt601", full=False, turn=(), **opening
):
    """Encode RGB arrays. `turn` is degrees anticlockwise, then whether to mirror."""
    pictures, full = list(pictures), full or codec == "mjpeg"
    with av.open(str(path), "w", **opening) as container:
        stream = container.add_stream(codec, rate, options=dict(_QUICK[codec]))
        context = stream.codec_context
        context.height, context.width = pictures[0].shape[:2]
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        context.gop_size, context.thread_count = gop, 1
        context.colorspace, context.color_range = MATRICES[matrix][0], 2 if full else 1
        if turn:
            stream.set_display_rotation(*turn)
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(_yuv(picture, matrix, full), context.pix_fmt)
            frame.pts, frame.time_base = index, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def _yuv(picture, matrix, full):
    """Convert by the standards' formulas, so that FFmpeg's way back is checked against them."""
    _, of_red, of_blue = MATRICES[matrix]
    red, green, blue = np.moveaxis(picture.astype("f4") / 255, 2, 0)
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    planes = [255 * luma if full else 16 + 219 * luma]
    for chroma in ((blue - luma) / (2 - 2 * of_blue), (red - luma) / (2 - 2 * of_red)):
        halved = chroma.reshape(len(luma) // 2, 2, -1, 2).mean((1, 3))
        planes.append(128 + (255 if full else 224) * halved)
    flat = np.concatenate([plane.ravel() for plane in planes])
    return flat.round().clip(0, 255).astype("u1").reshape(-1, luma.shape[1])


def footage(scenes, frames):
    """Yield so many frames of each scene, which a square crosses."""
    for scene in range(scenes):
        coarse = np.random.default_rng(scene).integers(30, 226, (16, 24, 3), dtype=np.uint8)
        ground = np.array(Image.fromarray(coarse).resize((96, 64), Image.Resampling.BICUBIC))
        for frame in range(frames):
            picture, left = ground.copy(), 80 * frame // frames
            picture[24:36, left : left + 12] = 255 * (frame % 2)
            yield picture
