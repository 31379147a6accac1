"""`torch_interpolate`, with a free batch, and with free spatial sizes."""

import functools

import pytest

from jax_dcn.compat import torch_interpolate
from tests.cases import assert_close
from tests.onnx.exports import TOLERANCE, check, normal


@pytest.mark.parametrize(
    ("space", "options"),
    [
        ((5,), {"size": 12, "mode": "linear"}),
        ((4, 7), {"size": (9, 3), "mode": "bilinear", "align_corners": True}),
        ((5, 7), {"scale_factor": 1.7}),
        ((2, 3, 4), {"scale_factor": (2, 0.5, 1.5), "mode": "nearest-exact"}),
        ((2, 3, 4), {"scale_factor": 2, "mode": "trilinear"}),
        ((5, 7), {"scale_factor": 1.7, "mode": "bicubic"}),
    ],
)
def test_torch_interpolate(space, options):
    check(functools.partial(torch_interpolate, **options), normal(3, 2, *space))


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 4},
        {"scale_factor": 4, "mode": "bilinear"},
        {"scale_factor": (2, 0.5), "mode": "bilinear", "align_corners": True},
        {"scale_factor": 0.25, "mode": "bicubic"},
        {"size": (2, 41), "mode": "nearest-exact"},
    ],
    ids=str,
)
def test_a_free_height_and_width(options):
    resize = functools.partial(torch_interpolate, **options)
    exported = check(resize, normal(3, 2, 9, 14), free=[("B", None, "H", "W")])
    other = normal(1, 2, 13, 6)
    assert_close(exported(other), resize(other), TOLERANCE)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_the_free_size_of_another_map(mode):
    def merge(coarse, fine):
        return fine + torch_interpolate(coarse, fine.shape[2:], mode=mode)

    free = [("B", None, "h", "w"), ("B", None, "H", "W")]
    exported = check(merge, normal(3, 2, 4, 5), normal(3, 2, 7, 10), free=free)
    others = normal(1, 2, 3, 2), normal(1, 2, 5, 82)
    assert_close(exported(*others), merge(*others), TOLERANCE)
