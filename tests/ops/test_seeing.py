"""Sampling positions, the summary and the plot."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from jax_dcn import offset_summary, plot, sampling_positions
from tests import oracle


@pytest.mark.parametrize(
    ("space", "out", "taps", "strides", "padding", "dilation"),
    [
        ((9,), (4,), (3,), (2,), ((2, 0),), (2,)),
        ((7, 8), (4, 7), (3, 2), (2, 1), ((1, 2), (0, 1)), (1, 2)),
        ((4, 5, 4), (3, 3, 4), (2, 1, 2), (1, 2, 1), ((0, 0), (0, 0), (1, 0)), (1, 1, 1)),
    ],
)
def test_positions_are_what_sampling_an_image_of_coordinates_returns(
    space, out, taps, strides, padding, dilation
):
    x = np.moveaxis(np.indices(space), 0, -1)[None].astype(float)
    offsets = np.random.default_rng(0).normal(size=(1, *out, 1, np.prod(taps), len(space)))
    geometry = {"strides": strides, "padding": padding}
    locate = functools.partial(
        sampling_positions, kernel_size=taps, kernel_dilation=dilation, **geometry
    )
    positions = np.asarray(jax.jit(locate)(x, offsets))[..., 0, :, :]
    sampled = oracle.sample(x, offsets, None, taps=taps, dilation=dilation, **geometry)
    inside = ((positions >= 0) & (positions <= np.subtract(space, 1))).all(-1)
    assert inside.mean() > 0.2
    assert_allclose(positions[inside], sampled[inside], atol=1e-12)


def test_positions_keep_the_fraction_of_half_precision_offsets():
    offsets = np.full((2052, 1, 1, 1), 0.25, jnp.bfloat16)
    positions = sampling_positions(np.zeros((2052, 1)), offsets, kernel_size=(1,))
    assert positions.dtype == np.float32
    assert_array_equal(np.ravel(positions), np.arange(2052) + 0.25)


def summary(offsets, kernel_size=(1, 1)):
    x = np.zeros((*offsets.shape[:3], 1))
    found = jax.jit(functools.partial(offset_summary, kernel_size=kernel_size))(x, offsets)
    return [float(found[name]) for name in ("mean_offset", "max_offset", "outside")]


def test_summary():
    offsets = np.reshape([(-1, 0), (-0.5, 0), (0, 1.5), (3, -4)], (1, 2, 2, 1, 1, 2))
    assert_allclose(summary(offsets), [2, 5, 0.5])


def test_summary_counts_shared_taps_and_the_padding():
    assert_allclose(summary(np.zeros((1, 4, 4, 1, 1, 2)), (3, 3)), [0, 0, 1 - (10 / 12) ** 2])


def test_summary_of_huge_nan_and_no_offsets():
    offsets = np.zeros((1, 64, 64, 1, 1, 2), np.float32)
    offsets[0, 5, 7, 0, 0] = (0, -1e30)
    assert_allclose(summary(offsets), [1e30 / 4096, 1e30, 1 / 4096], rtol=1e-6)
    offsets[0, 5, 7, 0, 0] = (0, np.nan)
    assert_array_equal(summary(offsets), [np.nan, np.nan, 1 / 4096])
    assert summary(offsets[:0]) == [0, 0, 0]


def test_summary_has_a_finite_gradient_where_training_starts():
    def mean_offset(offsets):
        return offset_summary(np.zeros((2, 2, 1)), offsets, kernel_size=(1, 1))["mean_offset"]

    assert np.isfinite(jax.jit(jax.grad(mean_offset))(np.zeros((2, 2, 1, 1, 2)))).all()


def drawn(ax):
    return {collection.get_label(): collection for collection in ax.collections}


def test_plot_puts_each_sample_at_its_position_sized_by_its_mask():
    rng = np.random.default_rng(0)
    offsets, mask = rng.normal(size=(3, 4, 2, 9, 2)), rng.uniform(size=(3, 4, 2, 9))
    geometry = {"kernel_size": (3, 3), "strides": 2, "padding": 1}
    photograph = rng.normal(size=(24, 32, 3))
    ax = plot.samples(
        photograph,
        offsets,
        mask,
        pixel=(1, 2),
        input_size=(6, 8),
        ax=Figure().subplots(),
        **geometry,
    )
    positions = np.asarray(sampling_positions(np.zeros((6, 8, 2)), offsets, **geometry))
    for group in range(2):
        dots = drawn(ax)[f"group {group}"]
        assert_allclose(dots.get_offsets(), positions[1, 2, group, :, ::-1])
        assert_array_equal(np.argsort(dots.get_sizes()), np.argsort(mask[1, 2, group]))
    assert_array_equal(drawn(ax)["regular grid"].get_offsets()[4], (4, 2))
    assert_array_equal(ax.images[0].get_extent(), (-0.5, 7.5, 5.5, -0.5))


@pytest.mark.parametrize(
    "image", [np.ones((4, 5)), np.ones((4, 5, 3), np.uint8), np.ones((4, 5, 8), jnp.bfloat16)]
)
def test_plot_renders_wild_offsets_and_keeps_the_image_in_view(image):
    offsets = np.zeros((4, 5, 1, 9, 2))
    offsets[1, 1, 0, :4, 0] = np.nan, np.inf, 1e30, -2
    ax = plot.samples(image, offsets, pixel=(1, 1), kernel_size=(3, 3))
    ax.figure.canvas.draw()
    pyplot.close(ax.figure)
    assert ax.get_ylim() == (3.5, -2)  # One pixel above the sample in row -1.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": np.zeros((1, 4, 5, 3))}, r"image\[0\]"),
        ({"offsets": np.zeros((1, 4, 5, 1, 9, 2))}, r"offsets\[0\]"),
        ({"pixel": (4, 0)}, r"pixel is \(4, 0\)"),
        ({"kernel_size": (3,)}, "only 2D"),
        ({"strides": 2}, "an entry for each output position"),
        ({"mask": np.zeros((4, 5, 9))}, "mask has shape"),
    ],
)
def test_plot_mistakes(change, message):
    arguments = {"image": np.zeros((4, 5)), "offsets": np.zeros((4, 5, 1, 9, 2))}
    with pytest.raises(ValueError, match=message):
        plot.samples(**{**arguments, "pixel": (0, 0), "kernel_size": (3, 3), **change})


def test_attention_plot_puts_each_querys_points_on_their_level():
    points = np.random.default_rng(0).random((2, 2, 3, 2))
    points[1, 0, 0] = np.nan, 1e30
    weights = np.arange(12.0).reshape(2, 2, 3)
    options = {"points_per_level": (2, 1), "reference": np.full((2, 1, 4), 0.25)}
    fine, coarse = plot.attention(np.zeros((9, 9)), ((4, 8), (2, 3)), points, weights, **options)
    fine.figure.canvas.draw()
    pyplot.close(fine.figure)

    def drawn(ax, label):
        return next(dots for dots in ax.collections if dots.get_label() == label)

    first, second = drawn(fine, "query 0"), drawn(coarse, "query 1")
    assert_allclose(first.get_offsets(), points[0, :, :2, ::-1].reshape(4, 2) * (8, 4) - 0.5)
    assert_allclose(second.get_offsets(), points[1, :, 2, ::-1] * (3, 2) - 0.5)
    assert_allclose(drawn(fine, "reference").get_offsets(), [(1.5, 0.5)] * 2)
    assert first.get_sizes().max() < second.get_sizes()[0] < second.get_sizes()[1]
    assert coarse.images[0].get_extent() == [-0.5, 2.5, 1.5, -0.5]
    assert fine.get_xlim()[1] < 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shapes": ((4,), (2,))}, "only 2D"),
        ({"points": np.zeros((1, 3, 1, 4, 2))}, r"points\[0, :3\]"),
        ({"weights": np.zeros((3, 4))}, "weights has shape"),
        ({"reference": np.zeros((3, 2))}, "reference has shape"),
        ({"points_per_level": (1, 1)}, "adding up to K = 4"),
        ({"image": [np.zeros((4, 4))]}, "there are 2 levels"),
    ],
)
def test_attention_plot_mistakes(change, message):
    arguments = {"image": np.zeros((4, 4)), "shapes": ((4, 4), (2, 2))}
    with pytest.raises(ValueError, match=message):
        plot.attention(**{**arguments, "points": np.zeros((3, 1, 4, 2)), **change})


def test_positions_in_an_image_that_the_batch_shares():
    offsets = np.arange(3.0).reshape(3, 1, 1, 1, 1)
    found = sampling_positions(np.ones((1, 1, 2)), offsets, kernel_size=(1,))
    np.testing.assert_array_equal(found, offsets)
