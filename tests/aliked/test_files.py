"""Photographs and checkpoints, as people have them."""

import sys

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from safetensors.numpy import save_file

from flax_examples.aliked.checkpoint import read_weights
from flax_examples.photograph import read_photograph
from tests.aliked.weights import random_weights

RGB = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)


@pytest.mark.parametrize("mode", ["RGB", "L", "LA", "RGBA", "P"])
def test_grey_alpha_and_palettes_are_read_as_rgb(mode, tmp_path):
    image = Image.fromarray(RGB).convert(mode)
    if "A" in mode:
        image.putalpha(100)
    image.save(tmp_path / "a.png")
    assert_array_equal(read_photograph(tmp_path / "a.png", 99).pixels, image.convert("RGB"))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("rgb", [RGB, RGB[..., :1]], ids=["colour", "grey"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_any_depth_in_a_file_of_sixteen_bits_gives_the_same_bytes(name, rgb, bits, tmp_path):
    cv2.imwrite(tmp_path / name, np.rint(rgb[..., ::-1] / 255 * (2**bits - 1)).astype(np.uint16))
    assert_array_equal(read_photograph(tmp_path / name, 99).pixels, np.broadcast_to(rgb, RGB.shape))


def test_a_dark_photograph_of_eight_bits_stays_dark(tmp_path):
    cv2.imwrite(tmp_path / "a.png", RGB[..., ::-1] // 8)
    assert_array_equal(read_photograph(tmp_path / "a.png").pixels, RGB // 8)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_pixels_with_no_known_black_and_white_are_refused(dtype, tmp_path):
    cv2.imwrite(tmp_path / "a.tif", RGB.astype(dtype))
    with pytest.raises(ValueError, match=rf"a\.tif has pixels of {dtype}"):
        read_photograph(tmp_path / "a.tif")


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_photograph_is_turned_upright(orientation, turns, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB).save(tmp_path / "turned.jpg", exif=exif)
    Image.fromarray(RGB).save(tmp_path / "plain.jpg")
    turned, plain = (read_photograph(tmp_path / f"{n}.jpg", 99) for n in ("turned", "plain"))
    assert_array_equal(turned.pixels, np.rot90(plain.pixels, turns))


def test_a_wide_photograph_is_shrunk_and_keeps_its_own_coordinates(tmp_path):
    cv2.imwrite(tmp_path / "a.png", RGB[..., ::-1].repeat(10, 0).repeat(500, 1))
    photograph = read_photograph(tmp_path / "a.png", 600)
    assert_array_equal(photograph.pixels, RGB.repeat(50, 1))
    corners = photograph.in_own_pixels(np.array([[0, 0], [599, 7]]))
    assert_allclose(corners, [[4.5, 4.5], [5994.5, 74.5]])


def test_an_unreadable_photograph_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"no photograph at .*a\.jpg"):
        read_photograph(tmp_path / "a.jpg", 99)
    (tmp_path / "a.jpg").write_text("Not a photograph.")
    with pytest.raises(ValueError, match=r"a\.jpg is damaged"):
        read_photograph(tmp_path / "a.jpg", 99)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_safetensors_need_no_torch(prefix, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    state = random_weights() | {"block1.bn1.num_batches_tracked": np.array(7)}
    save_file({prefix + key: array for key, array in state.items()}, tmp_path / "a.safetensors")
    np.testing.assert_equal(read_weights(tmp_path / "a.safetensors"), random_weights())


def test_a_pth_without_torch_gets_advice(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "a.pth").touch()
    with pytest.raises(ValueError, match=r"needs torch\. Install it, or pass a \.safetensors"):
        read_weights(tmp_path / "a.pth")


def test_missing_weights_say_where_they_are_published(tmp_path):
    with pytest.raises(ValueError, match=r"no weights at .*github\.com/Shiaoming/ALIKED"):
        read_weights(tmp_path / "aliked-n16.pth")


def test_a_truncated_checkpoint_is_named(tmp_path):
    save_file(random_weights(), path := tmp_path / "a.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"a\.safetensors cannot be read"):
        read_weights(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("desc_head.agg_weights", None, "expected one ALIKED network"),
        ("conv1.weight", None, r"lacks \['conv1.weight'\]"),
        ("conv1.bias", np.ones(2), r"adds \['conv1.bias'\]"),
        ("block1.bn2.bias", np.ones(3), r"block1.bn2.bias is .* expected floats of \(2,\)"),
        ("block1.bn2.bias", np.full(2, np.nan), "block1.bn2.bias has an infinity, a NaN"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused(key, value, message, tmp_path):
    state = random_weights() | {key: value}
    save_file({k: v for k, v in state.items() if v is not None}, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=message):
        read_weights(tmp_path / "a.safetensors")
