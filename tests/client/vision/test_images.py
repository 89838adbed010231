import numpy as np
import pytest
from PIL import Image, ImageOps

from slimcast_client.vision.images import ImageError, as_pil, open_image, read_image
from slimcast_client.vision.preprocessing import preprocess
from slimcast_codec.packages.description import Preprocessing

RAW = {"height": 8, "width": 8, "scale": 1.0}


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"])
def test_every_mode_gives_the_same_grey(tmp_path, mode):
    grey = Image.new("L", (30, 20), 102)
    image = Image.new(mode, grey.size, 102 * 257) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / "image.tif")
    pixels = preprocess(read_image(tmp_path / "image.tif"), Preprocessing(**RAW))
    np.testing.assert_array_equal(pixels, np.full((3, 8, 8), 102, np.float32))


def test_channels_layout_and_normalisation():
    how = Preprocessing(2, 4, scale=0.5, mean=(1, 2, 3), std=(2,), channels="bgr", layout="nhwc")
    pixels = preprocess(Image.new("RGB", (9, 9), (10, 20, 30)), how)
    assert pixels.shape == (2, 4, 3) and pixels[0, 0].tolist() == [7, 4, 1]


def test_crop_stretch_and_letterbox():
    wide = np.zeros((40, 80), np.uint8)
    wide[:, 10:70] = 200

    def fitted(resize):
        return preprocess(Image.fromarray(wide), Preprocessing(resize=resize, **RAW))[0]

    assert (fitted("crop") == 200).all()
    assert fitted("stretch")[0, 0] < 50 and fitted("stretch")[0, 4] == 200
    assert fitted("letterbox")[:, 4].tolist() == [114, 114, 200, 200, 200, 200, 114, 114]
    assert fitted("corner")[:, 4].tolist() == [200, 200, 200, 200, 114, 114, 114, 114]
    tall = preprocess(Image.new("L", (10, 20), 9), Preprocessing(resize="line", **RAW))
    assert tall[0, 0].tolist() == [9, 9, 9, 9, 114, 114, 114, 114]


def test_a_file_that_is_no_image(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>")
    with pytest.raises(ImageError, match=r"page\.jpg is not an image"):
        read_image(tmp_path / "page.jpg")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3)).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as plain:
        assert np.array_equal(read_image(tmp_path / "a.png"), ImageOps.exif_transpose(plain))
        assert np.array_equal(open_image(open_image(plain)), ImageOps.exif_transpose(plain))


def test_ink_on_a_transparent_background_lies_on_white():
    ink = np.zeros((1, 2, 4), np.uint8)
    ink[0, 1, 3] = 255
    assert np.asarray(open_image(Image.fromarray(ink)))[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize(
    ("dtype", "brightest"), [("u2", 1023), ("u2", 4095), ("i4", 255), ("f4", 1)]
)
def test_an_image_of_unclear_depth_is_refused(tmp_path, dtype, brightest):
    Image.fromarray(np.array([[0, brightest]], dtype)).save(tmp_path / "a.tif")
    with pytest.raises(ImageError, match="do not show their range"):
        read_image(tmp_path / "a.tif")


def test_junk_in_place_of_exif_is_passed_over(tmp_path):
    Image.new("RGB", (3, 2)).save(tmp_path / "a.png", exif=b"Exif\0\0junk and more junk")
    assert read_image(tmp_path / "a.png").size == (3, 2)


@pytest.mark.parametrize(
    ("depth", "channels"), [(1, None), (3, "rgb"), (3, "bgr"), (4, "rgb"), (4, "bgr")]
)
def test_a_frame_reaches_pillow_with_its_colours_in_order(depth, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, depth), dtype=np.uint8)
    frame = open_image(pixels, channels)
    assert np.array_equal(as_pil(frame).convert("RGB"), pixels[:, :, frame.order])
