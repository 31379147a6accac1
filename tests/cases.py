"""A random problem, our answer to it, and the oracle's."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jax_dcn
from tests import oracle

OPERATORS = ("conv", "sample", "aggregate")
# Relative to the largest entry. The half types allow for a few roundings of their own.
TOLERANCE = {"float64": 1e-11, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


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
    border: str = "zeros"
    dtype: str = "float64"
    field_dtype: str | None = None
    workspace_bytes: int | None = None
    reproducible: bool = False
    seed: int = 0

    def __str__(self):
        fields = dataclasses.fields(self)
        changed = [f.name for f in fields if getattr(self, f.name) != f.default]
        return ",".join(f"{name}={getattr(self, name)}" for name in changed).replace(" ", "")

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
        x, offsets, mask = operands["x"], operands["offsets"], operands.get("mask")
        cotangent = np.asarray(cotangent).astype(np.float64)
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


def inner(a, b):
    return sum(jax.tree.leaves(jax.tree.map(lambda u, v: jnp.sum(u * v), a, b)))
