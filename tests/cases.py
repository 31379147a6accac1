"""A random problem, our answer to it, and the oracle's."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jax_dcn
from jax_dcn import compat
from tests import oracle, region_oracle

OPERATORS = ("conv", "sample", "aggregate")
# Relative to the largest entry. The half types allow for a few roundings of their own.
TOLERANCE = {"float64": 1e-11, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
# TF32 keeps 10 bits of each factor's fraction, perhaps by truncation. This is twice the most that
# one product then loses.
TF32 = 4 * 2.0**-10
OUR_CALLS = jax_dcn.export_checks()
_EXPECTED = {}


def assert_close(actual, expected, tolerance=None, name=""):
    tolerance = TOLERANCE[actual.dtype.name] if tolerance is None else tolerance
    actual, expected = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    assert actual.shape == expected.shape, name
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=name)


def assert_trees_close(actual, expected, tolerance=None):
    jax.tree.map_with_path(
        lambda path, a, b: assert_close(a, b, tolerance, str(path)), actual, expected
    )


@dataclasses.dataclass(frozen=True)
class Case:
    operator: str = "conv"
    batch: int = 2
    space: tuple = (5, 4)
    taps: tuple = (3, 2)
    channels: int = 4
    features: int = 6
    offset_groups: int = 2
    feature_groups: int = 1
    strides: tuple | int = 1
    padding: tuple | int = 1
    dilation: tuple | int = 1
    mask: bool = True
    bias: bool = False
    border: tuple | str = "zeros"
    dtype: str = "float64"
    field_dtype: str | None = None
    workspace_bytes: int | None = None
    reproducible: bool = False
    seed: int | None = 0  # With None, the arrays only have their shapes and dtypes.

    def __str__(self):
        fields = dataclasses.fields(self)
        changed = [f.name for f in fields if getattr(self, f.name) != f.default]
        text = ",".join(f"{name}={getattr(self, name)}" for name in changed).replace(" ", "")
        return text if type(self) is Case else f"{type(self).__name__}({text})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def geometry(self):
        def per_axis(value, entry):
            return (entry,) * len(self.taps) if isinstance(value, int) else value

        return {
            "strides": per_axis(self.strides, self.strides),
            "padding": per_axis(self.padding, (self.padding, self.padding)),
            "dilation": per_axis(self.dilation, self.dilation),
            "border": self.border,
        }

    @property
    def out(self):
        strides, padding, dilation, _ = self.geometry.values()
        return tuple(
            len(range(0, size + sum(pad) - (taps - 1) * step, stride))
            for size, taps, stride, pad, step in zip(
                self.space, self.taps, strides, padding, dilation, strict=True
            )
        )

    def _normal(self, salt, shape, dtype, scale=1.0):
        if self.seed is None:
            return np.broadcast_to(np.zeros((), jnp.dtype(dtype)), shape)
        values = np.random.default_rng([self.seed, salt]).normal(0, scale, shape)
        return values.astype(jnp.dtype(dtype))

    def operands(self):
        samples = (self.batch, *self.out, self.offset_groups, math.prod(self.taps))
        field = self.field_dtype or self.dtype
        arrays = {
            "x": self._normal(0, (self.batch, *self.space, self.channels), self.dtype),
            "offsets": self._normal(1, (*samples, len(self.taps)), field, 1.5),
        }
        if self.mask:
            arrays["mask"] = self._normal(2, samples, field)
        if self.operator == "conv":
            shape = (*self.taps, self.channels // self.feature_groups, self.features)
            arrays["kernel"] = self._normal(3, shape, self.dtype)
            if self.bias:
                arrays["bias"] = self._normal(4, (self.features,), self.dtype)
        return arrays

    def cotangent(self):
        tail = {
            "conv": (self.features,),
            "sample": (math.prod(self.taps), self.channels),
            "aggregate": (self.channels,),
        }[self.operator]
        return self._normal(5, (self.batch, *self.out, *tail), self.dtype)

    def apply(self, operands, **options):
        options |= {
            "strides": self.strides,
            "padding": self.padding,
            "kernel_dilation": self.dilation,
            "border": self.border,
            "workspace_bytes": self.workspace_bytes,
            "reproducible": self.reproducible,
        }
        if self.operator == "conv":
            options["feature_group_count"] = self.feature_groups
        else:
            options["kernel_size"] = self.taps
        return getattr(jax_dcn, f"deform_{self.operator}")(**operands, **options)

    @property
    def name(self):
        """Of the public function."""
        return f"deform_{self.operator}" if self.operator in OPERATORS else self.operator

    def function(self, **options):
        """A new object each time, since jit's cache does not know the default implementation."""
        return functools.partial(self.apply, **options)

    def trainer(self, **options):
        """A jitted function of the operands and a cotangent: the result and every gradient."""

        def train(operands, cotangent):
            result, pull = jax.vjp(self.function(**options), operands)
            return {"result": result, **pull(cotangent)[0]}

        return jax.jit(train)

    def expected(self, operands, cotangent):
        """The oracle's result and gradients, which are the same for every implementation."""
        operands = {name: np.asarray(array) for name, array in operands.items()}
        cotangent = np.asarray(cotangent).astype(np.float64)
        arrays = {**operands, "cotangent": cotangent}.items()
        key = (self, *((n, a.shape, a.dtype.name, hash(a.tobytes())) for n, a in arrays))
        if key not in _EXPECTED:
            _EXPECTED[key] = self._expected(operands, cotangent)
        return {name: array.copy() for name, array in _EXPECTED[key].items()}

    def _expected(self, operands, cotangent):
        x, offsets, mask = operands["x"], operands["offsets"], operands.get("mask")
        if self.operator == "conv":
            arguments = (x, operands["kernel"], offsets, mask)
            options = {"groups": self.feature_groups, **self.geometry}
            result = oracle.conv(*arguments, operands.get("bias"), **options)
            gradients = oracle.conv_gradients(*arguments, cotangent, **options)
        else:
            options = {"taps": self.taps, **self.geometry}
            result = oracle.sample(x, offsets, mask, **options)
            if self.operator == "aggregate":
                cotangent = np.broadcast_to(cotangent[..., None, :], result.shape)
                result = result.sum(-2)
            gradients = oracle.sample_gradients(x, offsets, mask, cotangent, **options)
        return {"result": result, **{name: gradients[name] for name in operands}}

    def check(self, **replaced):
        """Compares the result and every gradient with the oracle's, and returns them."""
        operands, cotangent = self.operands() | replaced, self.cotangent()
        found = self.trainer()(operands, cotangent)
        for name, expected in self.expected(operands, cotangent).items():
            assert found[name].dtype == operands.get(name, cotangent).dtype, name
            tolerance = max(TOLERANCE[self.dtype], TOLERANCE[found[name].dtype.name])
            assert_close(found[name], expected, tolerance, name)
        return found


@dataclasses.dataclass(frozen=True)
class Points(Case):
    """`sample_points`. Its operands have the names of `Case`'s, so that tests serve both."""

    operator: str = "sample_points"
    queries: int = 7
    interpolation: str = "linear"
    fill: float = 0

    @property
    def out(self):
        return (1,) * (len(self.space) - 1) + (self.queries,)

    def operands(self):
        shape = (self.batch, *self.out, len(self.space))
        centre = np.array(self.space) / 2 if self.operator == "sample_points" else 0
        offsets = self._normal(1, shape, "float64", 3) + centre
        return {
            "x": self._normal(0, (self.batch, *self.space, self.channels), self.dtype),
            "offsets": offsets.astype(jnp.dtype(self.field_dtype or self.dtype)),
        }

    def cotangent(self):
        return self._normal(5, (self.batch, *self.out, self.channels), self.dtype)

    def _options(self):
        names = ("border", "workspace_bytes", "reproducible")
        return {name: getattr(self, name) for name in names}

    def apply(self, operands, **options):
        options |= {"interpolation": self.interpolation, "fill_value": self.fill, **self._options()}
        return getattr(jax_dcn, self.operator)(operands["x"], operands["offsets"], **options)

    def _expected(self, operands, cotangent):
        options = {"border": self.border, "interpolation": self.interpolation}
        positions, stride = operands["offsets"][..., None, None, :], int(self.operator == "warp")
        # The weights add up to 1, so a fill is zeros around an image that is lower by that much.
        x = operands["x"].astype(float) - self.fill
        found = oracle.points(x, positions, None, cotangent, stride, **options)
        return {
            "result": found["result"] + self.fill,
            "x": found["x"],
            "offsets": found["offsets"][..., 0, 0, :],
        }


@dataclasses.dataclass(frozen=True)
class Warp(Points):
    operator: str = "warp"

    @property
    def out(self):
        return self.space


@dataclasses.dataclass(frozen=True)
class Splat(Points):
    """`splat_points` or, if `operator` is "warp", `splat`: the adjoint of that operator."""

    @property
    def out(self):
        return self.space if self.operator == "warp" else super().out

    @property
    def name(self):
        return "splat" if self.operator == "warp" else "splat_points"

    def operands(self):
        return super().operands() | {"x": super().cotangent()}

    def cotangent(self):
        return super().operands()["x"]

    def apply(self, operands, **options):
        options |= {"interpolation": self.interpolation, **self._options()}
        if self.operator == "warp":
            return jax_dcn.splat(operands["x"], operands["offsets"], **options)
        batches = (array.shape[: -len(self.space) - 1] for array in operands.values())
        shape = (*jnp.broadcast_shapes(*batches), *self.space)
        return jax_dcn.splat_points(
            operands["x"], operands["offsets"], output_shape=shape, **options
        )

    def _expected(self, operands, cotangent):
        found = super()._expected(operands | {"x": cotangent}, operands["x"].astype(float))
        return found | {"x": found["result"], "result": found["x"]}


@dataclasses.dataclass(frozen=True)
class Correlation(Points):
    """`correlate`, with a window of `taps`. The oracle multiplies samples at each tap."""

    operator: str = "correlate"

    def operands(self):
        points = Points(**vars(self) | {"operator": "sample_points"})
        return points.operands() | {"queries": points.cotangent()}

    def cotangent(self):
        return self._normal(6, (self.batch, *self.out, *self.taps), self.dtype)

    def apply(self, operands, **options):
        options |= {"window": self.taps, "dilation": self.dilation, **self._options()}
        return jax_dcn.correlate(operands["x"], operands["queries"], operands["offsets"], **options)

    def _expected(self, operands, cotangent):
        x, points, queries = (operands[name].astype(float) for name in ("x", "offsets", "queries"))
        steps = np.array(list(np.ndindex(*self.taps))) - (np.array(self.taps) - 1) / 2
        positions = points[..., None, None, :] + steps * self.dilation
        weights = cotangent.reshape(positions.shape[:-1])
        found = oracle.points(x, positions, weights, queries, border=self.border)
        is_nan = np.isnan(points).any(-1)[..., None, None]
        return {
            "result": np.where(is_nan, np.nan, found["mask"]).reshape(cotangent.shape),
            "x": found["x"],
            "offsets": found["offsets"].sum((-3, -2)),
            "queries": found["result"],
        }


@dataclasses.dataclass(frozen=True)
class Attention(Points):
    operator: str = "deform_attention"
    shapes: tuple = ((5, 4), (2, 3))
    counts: tuple = (2, 1)

    @property
    def out(self):
        return (self.queries,)

    def operands(self):
        samples = (self.batch, self.queries, self.offset_groups, sum(self.counts))
        pixels, field = sum(map(math.prod, self.shapes)), self.field_dtype or self.dtype
        units = 0.5 + self._normal(1, (*samples, len(self.shapes[0])), "float64", 0.5)
        return {
            "x": self._normal(0, (self.batch, pixels, self.channels), self.dtype),
            "offsets": units.astype(jnp.dtype(field)),
            "mask": self._normal(2, samples, field),
        }

    def apply(self, operands, **options):
        options |= {"points_per_level": self.counts, **self._options()}
        x, points, weights = operands["x"], operands["offsets"], operands["mask"]
        return jax_dcn.deform_attention(x, self.shapes, points, weights, **options)

    def _expected(self, operands, cotangent):
        x, points, weights = operands["x"], operands["offsets"], operands["mask"]
        levels = self.shapes, self.counts
        return oracle.attention(x, *levels, points, weights, cotangent, border=self.border)


@dataclasses.dataclass(frozen=True)
class Transposed(Case):
    """`deform_conv_transpose`: the adjoint of the convolution that `Case` has."""

    name = "deform_conv_transpose"

    def operands(self):
        return super().operands() | {"x": super().cotangent()}

    def cotangent(self):
        return super().operands()["x"]

    def apply(self, operands, **options):
        options |= {"strides": self.strides, "padding": self.padding, "border": self.border}
        options |= {"feature_group_count": self.feature_groups, "output_shape": self.space}
        options |= {"workspace_bytes": self.workspace_bytes, "reproducible": self.reproducible}
        return jax_dcn.deform_conv_transpose(**operands, **options)

    def _expected(self, operands, cotangent):
        found = super()._expected(operands | {"x": cotangent}, operands["x"].astype(float))
        return found | {"x": found["result"], "result": found["x"]}


@dataclasses.dataclass(frozen=True)
class Boxes(Case):
    """`roi_align`, with `taps` bins. If `indexed`, the boxes go through MMCV's stand-in."""

    operator: str = "roi_align"
    count: int = 3
    ratio: int | None = 2
    moved: bool = True
    aligned: bool = True
    indexed: bool = False

    def operands(self):
        random, rank = np.random.default_rng(self.seed), len(self.space)
        low = random.uniform(-0.3, 0.5, (self.batch, self.count, rank)) * self.space
        boxes = np.concatenate([low, low + random.uniform(0.1, 1.2, low.shape) * self.space], -1)
        field = jnp.dtype(self.field_dtype or self.dtype)
        arrays = {
            "x": self._normal(0, (self.batch, *self.space, self.channels), self.dtype),
            "boxes": boxes.astype(field),
        }
        if self.moved:
            arrays["offsets"] = self._normal(1, (*low.shape[:2], *self.taps, rank), field, 0.1)
        return arrays

    def cotangent(self):
        return self._normal(5, (self.batch, self.count, *self.taps, self.channels), self.dtype)

    def _pooling(self):
        return {"output_size": self.taps, "sampling_ratio": self.ratio, "aligned": self.aligned}

    def apply(self, operands, **options):
        if self.indexed:
            return self._by_index(**operands)
        options |= {"workspace_bytes": self.workspace_bytes, "reproducible": self.reproducible}
        return jax_dcn.roi_align(**operands, **self._pooling(), **options)

    def _by_index(self, x, boxes, offsets=None):
        images = jnp.repeat(jnp.arange(self.batch, dtype=boxes.dtype), self.count)[:, None]
        rows = jnp.hstack([images, boxes.reshape(-1, 4)[:, [1, 0, 3, 2]]])
        if offsets is not None:
            offsets = jnp.moveaxis(offsets.reshape(-1, *self.taps, 2)[..., ::-1], -1, 1)
        arguments = (jnp.moveaxis(x, -1, 1), rows, offsets, self.taps, 1.0, self.ratio or 0, 1.0)
        pooled = jnp.moveaxis(compat.mmcv_deform_roi_pool(*arguments), 1, -1)
        return pooled.reshape(self.batch, self.count, *pooled.shape[1:])

    def _expected(self, operands, cotangent):
        gradients = region_oracle.roi_gradients(cotangent, **operands, **self._pooling())
        return {"result": region_oracle.roi_align(**operands, **self._pooling()), **gradients}


@dataclasses.dataclass(frozen=True)
class Pyramid(Boxes):
    """`roi_align` on `x` and on every second pixel of it. The boxes take the two maps in turns."""

    def _levels(self):
        return np.arange(self.batch * self.count).reshape(self.batch, self.count) % 2

    def apply(self, operands, **options):
        maps = [operands["x"], operands["x"][:, ::2, ::2]]
        options |= {"levels": self._levels(), "spatial_scale": (1, 0.5)}
        return super().apply(operands | {"x": maps}, **options)

    def _expected(self, operands, cotangent):
        is_coarse = self._levels()[..., None, None, None]
        halved = {"x": operands["x"][:, ::2, ::2], "boxes": operands["boxes"] / 2}
        found = super()._expected(operands, cotangent * (1 - is_coarse))
        coarse = super()._expected(operands | halved, cotangent * is_coarse)
        found["result"] = np.where(is_coarse, coarse["result"], found["result"])
        found["x"][:, ::2, ::2] += coarse["x"]
        found["boxes"] += coarse["boxes"] / 2
        found["offsets"] += coarse["offsets"]
        return found


@dataclasses.dataclass(frozen=True)
class Spline(Points):
    """`map_coordinates` at order 3, of one image with one channel. SciPy is its oracle."""

    batch: int = 1
    channels: int = 1

    def apply(self, operands):
        at = jnp.moveaxis(operands["offsets"], -1, 0)
        return compat.map_coordinates(operands["x"][0, ..., 0], at, 3, "mirror")[..., None]

    def _expected(self, operands, cotangent):
        x, points = (operands[name].astype(float) for name in ("x", "offsets"))

        def sample(x, points):
            at = np.moveaxis(points, -1, 0)
            return ndimage.map_coordinates(x.reshape(self.space), at, mode="mirror")[..., None]

        pixels = [np.vdot(sample(unit, points), cotangent) for unit in np.eye(x.size)]
        steps = 1e-5 * np.eye(len(self.space))
        slopes = [(sample(x, points + step) - sample(x, points - step)) / 2e-5 for step in steps]
        return {
            "result": sample(x, points),
            "x": np.reshape(pixels, x.shape),
            "offsets": np.concatenate(slopes, -1) * cotangent,
        }


def thorough(*values):
    """Parameters that `make test` leaves out. `conftest.py` says which of them CI runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def inner(a, b):
    return sum(jax.tree.leaves(jax.tree.map(lambda u, v: jnp.sum(u * v), a, b)))
