"""The operators in ONNX Runtime, against the NumPy oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dcn
from tests.cases import Attention, Boxes, Case, Points, Warp, assert_close
from tests.onnx.exports import TOLERANCE, Exported, check, normal

UNEQUAL = {"strides": (2, 1), "padding": ((2, 0), (1, 3)), "dilation": (1, 2)}
LINE, VOLUME = {"space": (7,), "taps": (3,)}, {"space": (3, 4, 3), "taps": (2, 1, 2)}
RULES = ("edge", "reflect", "symmetric", "wrap")
AS_DEFORM_CONV = [
    Case(bias=True, feature_groups=2, strides=2, padding=((2, 0), (1, 3)), dilation=2),
    Case(taps=(3, 3), padding=((1, 1), (2, 2))),
    Case(taps=(1, 5), padding=((0, 0), (2, 2))),
    Case(taps=(3, 1), padding=((2, 2), (0, 0)), dilation=(2, 3)),
    Case(padding=2, dilation=2, **LINE),
    Case(mask=False, border="open", offset_groups=1, feature_groups=4, features=4),
    Case(strides=3, padding=0),
    Case(strides=2, padding=1, space=(10, 14), taps=(3, 3)),
    Case(strides=2, padding=((0, 1), (0, 1)), space=(10, 14), taps=(3, 3)),
    Case(strides=2, padding=((0, 9),), **LINE),
]
AS_GRID_SAMPLE = [
    Case(bias=True, strides=(2, 1)),
    Case(dilation=(2, 1)),
    Case(feature_groups=2, border=("wrap", "zeros"), **UNEQUAL),
    Case(padding=((-1, 1), (0, 0))),
    Case(padding=((1, -2), (0, 0))),
    Case(**VOLUME),
    Case("sample", **UNEQUAL),
    Case("aggregate", mask=False, border="reflect", **LINE),
    *(Points(border=border, queries=40) for border in RULES),
    *(Points(border=(border, "zeros"), space=(1, 3)) for border in RULES),
    Points(space=(3, 4, 2), border=("symmetric", "wrap", "edge"), queries=40),
    Points(interpolation="nearest", border=("wrap", "reflect"), queries=40),
    Points(interpolation="cubic", border=("zeros", "symmetric")),
    Warp(),
    Warp(interpolation="nearest"),
    Warp(interpolation="cubic", border="edge"),
    Attention(),
    Attention(shapes=((5,), (2,), (3,)), counts=(2, 0, 1), border="wrap"),
]


def prepared(case, **replaced):
    """A function of the batched operands, those operands, and all that the oracle finds."""
    case = case.but(dtype="float32", batch=3)
    operands = case.operands() | replaced
    names = [name for name in operands if name not in ("kernel", "bias")]

    def function(*arrays):
        return case.apply(operands | dict(zip(names, arrays, strict=True)))

    return function, [operands[n] for n in names], case.expected(operands, case.cotangent())


@pytest.mark.parametrize("case", AS_DEFORM_CONV + AS_GRID_SAMPLE, ids=str)
def test_values_with_a_free_batch(case):
    function, arrays, expected = prepared(case)
    exported = check(function, *arrays, expected=expected["result"])
    wanted = "DeformConv" if case in AS_DEFORM_CONV else "GridSample"
    assert exported.operators & {"DeformConv", "GridSample"} == {wanted}


def test_a_square_window_is_padded_by_its_own_node():
    function, arrays, expected = prepared(Case(taps=(3, 3), padding=2, dilation=2))
    exported = check(function, *arrays, expected=expected["result"])
    assert exported.operators & {"DeformConv", "Pad"} == {"DeformConv"}


@pytest.mark.parametrize(
    "case", [Points(interpolation="cubic"), Warp(interpolation="cubic")], ids=str
)
def test_cubic_with_a_static_batch(case):
    function, arrays, expected = prepared(case)
    check(function, *arrays, expected=expected["result"], free=[(), ()])


@pytest.mark.parametrize(
    "case",
    [
        Case(feature_groups=2, **UNEQUAL),
        Case("sample", border=("wrap", "reflect")),
        Case("aggregate", mask=False, **VOLUME),
        Points(interpolation="nearest", border=("edge", "wrap"), queries=40),
        Attention(border="symmetric"),
        Warp(interpolation="cubic", border="edge"),
        Boxes(ratio=None),
    ],
    ids=str,
)
def test_the_transpose_in_x(case):
    function, (x, *fields), expected = prepared(case)

    def transposed(cotangent, x, *fields):
        return jax.vjp(lambda x: function(x, *fields), x)[1](cotangent)[0]

    cotangent = case.but(dtype="float32", batch=3).cotangent()
    check(transposed, cotangent, x, *fields, expected=expected["x"])


@pytest.mark.parametrize("border", ["zeros", *RULES])
def test_huge_and_infinite_points(border):
    points = np.tile(np.float32([1.25, 2.5]), (3, 1, 7, 1))
    points[:, 0, :6, 0] = [np.inf, -np.inf, 1e30, -1e30, 2**30, -(2**30)]
    function, arrays, expected = prepared(Points(border=border), offsets=points)
    check(function, *arrays, expected=expected["result"])


def test_nearest_rounds_half_to_even():
    x, flow = (
        np.arange(1.0, 8, dtype="float32").reshape(1, 7, 1),
        np.full((1, 7, 1), 0.5, "float32"),
    )
    exported = Exported(lambda x, f: jax_dcn.warp(x, f, interpolation="nearest"), [x, flow])
    assert exported(x, flow).ravel().tolist() == [1, 3, 3, 5, 5, 7, 7]


@pytest.mark.parametrize("border", ["zeros", "edge"])
@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_any_batch_axes_and_shared_fields(batch, border):
    def function(x, offsets, mask):
        return jax_dcn.deform_conv(x, normal(3, 2, 4, 6), offsets, mask, border=border)

    shared = (1, 3)[: len(batch)]
    arrays = normal(*batch, 5, 4, 4), normal(*shared, 5, 4, 1, 1, 2), normal(*batch, 5, 4, 2, 6)
    free = ("B",)[: len(batch)]
    check(function, *arrays, free=[free, (), free])


@pytest.mark.parametrize("mapped", range(3), ids=["x", "kernel", "offsets"])
def test_vmap(mapped):
    shapes = [(2, 5, 4, 4), (3, 2, 4, 6), (2, 5, 4, 2, 6, 2)]
    shapes[mapped] = (3, *shapes[mapped])
    axes = [0 if index == mapped else None for index in range(3)]
    arrays = [normal(*shape) for shape in shapes]
    for border in ("zeros", "edge"):
        function = jax.vmap(lambda *a, b=border: jax_dcn.deform_conv(*a, border=b), axes)
        check(function, *arrays, free=[()] * 3)


@pytest.mark.parametrize(
    ("border", "operator"), [("zeros", "DeformConv"), (("wrap", "reflect"), "GridSample")]
)
def test_a_free_image_size(border, operator):
    def function(x, offsets):
        return jax_dcn.deform_conv(x, normal(3, 2, 4, 6), offsets, border=border)

    free = [("B", "H", "W")] * 2
    exported = check(function, normal(2, 5, 4, 4), normal(2, 5, 4, 2, 6, 2), free=free)
    assert operator in exported.operators
    others = normal(1, 3, 7, 4), normal(1, 3, 7, 2, 6, 2)
    assert_close(exported(*others), jax.jit(function)(*others), TOLERANCE)


def test_a_free_number_of_queries():
    function, arrays, expected = prepared(Attention())
    exported = Exported(function, arrays, [("B",), ("B", "Q"), ("B", "Q")])
    found = exported(arrays[0], *(array[:, :3] for array in arrays[1:]))
    assert_close(found, expected["result"][:, :3], TOLERANCE)


def test_no_queries():
    arrays = normal(2, 5, 4, 3), normal(2, 0, 2)
    assert Exported(jax_dcn.sample_points, arrays)(*arrays).shape == (2, 0, 3)


@pytest.mark.parametrize("operator", ["conv", "aggregate"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_dtypes(dtype, operator):
    case = Case(operator, dtype=dtype)
    operands = case.operands()
    with jax.enable_x64(dtype == "float64"):
        exported = Exported(
            lambda *arrays: case.apply(dict(zip(operands, arrays, strict=True))),
            list(operands.values()),
            [()] * len(operands),
        )
    found = exported(*operands.values())
    assert found.dtype == dtype
    assert_close(found, case.expected(operands, case.cotangent())["result"])


def _slopes(x, points):
    return jax.grad(lambda p: jax_dcn.sample_points(x, p)[0, 0, 0])(points)


def _tangent(x, points):
    return jax.jvp(lambda p: jax_dcn.sample_points(x, p), (points,), (points,))[1]


@pytest.mark.parametrize(
    ("function", "options", "error", "text"),
    [
        (_slopes, {}, NotImplementedError, "the gradient of offsets"),
        (_tangent, {}, NotImplementedError, "a JVP"),
        (jax_dcn.sample_points, {"opset": 19}, ValueError, "Pass opset=20"),
    ],
)
def test_refusals(function, options, error, text):
    with pytest.raises(error, match=text):
        Exported(function, [jnp.ones((2, 5, 4, 3)), jnp.ones((2, 7, 2))], [(), ()], **options)


@pytest.mark.parametrize("case", [Case(), Case(**VOLUME)], ids=str)
def test_the_oldest_opset(case):
    function, arrays, expected = prepared(case)
    check(function, *arrays, expected=expected["result"], opset=20)
