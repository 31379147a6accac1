"""The section on `map_coordinates`, beside JAX's and SciPy's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.ndimage
from jax.scipy import ndimage

from benchmarks import report
from benchmarks.contender import Contender, Runner, jax_runner
from benchmarks.measure import Method, mean_ratio, ratios
from benchmarks.workloads import Inputs, off_the_kinks
from jax_dcn import compat, default_implementation


@dataclasses.dataclass(frozen=True)
class Resampling:
    """An array, read at a point near each of its own pixels."""

    shape: tuple[int, ...]
    order: int
    mode: str = "constant"
    channels: int | None = None  # A further last axis, which `vmap` goes over.

    @property
    def name(self) -> str:
        mapped = f", vmap over {self.channels} channels" if self.channels else ""
        return f"{'x'.join(map(str, self.shape))}, order {self.order}, {self.mode}{mapped}"

    def shrunk(self) -> "Resampling":
        return dataclasses.replace(self, shape=(4, 6, 5)[: len(self.shape)])

    def call(self, interpolate: Callable[..., Any], x: jax.Array, coordinates: Any) -> jax.Array:
        def one(array: jax.Array) -> jax.Array:
            return interpolate(array, coordinates, self.order, self.mode)

        return (jax.vmap(one, -1, -1) if self.channels else one)(x)

    def inputs(self) -> Inputs:
        random = np.random.default_rng(0)
        tail = (self.channels,) if self.channels else ()
        x, cotangent = random.standard_normal((2, *self.shape, *tail), np.float32)
        moves = off_the_kinks(random.normal(0, 2, (len(self.shape), *self.shape)))
        at = (np.indices(self.shape) + moves).astype(np.float32)
        return {"x": x, "coordinates": at, "cotangent": cotangent}


@dataclasses.dataclass(frozen=True)
class Mapped:
    """50,000 points of 64x64, under `vmap` over the channels or else over the points."""

    channels: int | None

    @property
    def name(self) -> str:
        return f"vmap over {self.channels} channels" if self.channels else "vmap over points"

    def call(self, interpolate: Callable[..., Any], x: jax.Array, coordinates: Any) -> jax.Array:
        axes = (-1, None) if self.channels else (None, -1)
        return jax.vmap(functools.partial(interpolate, order=1), axes, -1)(x, coordinates)

    def inputs(self) -> Inputs:
        random, tail = np.random.default_rng(0), (self.channels,) if self.channels else ()
        shapes = {"x": (64, 64, *tail), "cotangent": (50_000, *tail)}
        arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        at = off_the_kinks(random.uniform(-1, 64, (2, 50_000)))
        return arrays | {"coordinates": at.astype(np.float32)}


MODES = ("constant", "nearest", "wrap", "mirror", "reflect")
RESAMPLINGS = [Resampling(shape, order) for order in (1, 3) for shape in ((1024,) * 2, (128,) * 3)]


def on_jax(interpolate: Callable[..., jax.Array], implementation: Any = "jnp") -> Contender:
    def prepare(workload: Resampling | Mapped, inputs: Inputs) -> Runner:
        function = functools.partial(workload.call, interpolate)
        with default_implementation(implementation):
            return jax_runner(function, inputs, "float32")

    return prepare


def _scipy(workload: Resampling, inputs: Inputs) -> Runner:
    arrays, options = (inputs["x"], inputs["coordinates"]), {"mode": "grid-constant"}
    forward = functools.partial(scipy.ndimage.map_coordinates, *arrays, order=3, **options)
    return Runner(forward, results=lambda found: {"result": found})


def map_coordinates() -> str:
    """`compat.map_coordinates` at a point near each pixel.

    Beside it are JAX's own at order 1, and SciPy's at order 3.
    """
    ours = {name: on_jax(compat.map_coordinates, name) for name in ("ffi", "jnp")}
    linear, cubic = (
        Method().measure([shape for shape in RESAMPLINGS if shape.order == order], ours | peer)
        for order, peer in ((1, {"JAX": on_jax(ndimage.map_coordinates)}), (3, {"SciPy": _scipy}))
    )
    goals = [
        (f"Order 1, training, JAX / {name}", mean_ratio(linear, "JAX", name, "train"), ">=", goal)
        for name, goal in (("ffi", 8), ("jnp", 3))
    ]
    goals += [
        (
            f"Order 1, forward, JAX / {n}, worst shape",
            min(ratios(linear, "JAX", n, "forward")),
            ">=",
            1,
        )
        for n in ours
    ]
    goals += [
        ("Order 3, forward, SciPy / ffi", mean_ratio(cubic, "SciPy", "ffi", "forward"), ">=", 3)
    ]
    return f"{report.targets(goals)}\n\n{report.times(linear | cubic)}"


def forward() -> str:
    """`compat.map_coordinates` beside JAX's own, in every mode and under `vmap`."""
    sides = {name: on_jax(compat.map_coordinates, name) for name in ("ffi", "jnp")}
    sides["JAX"] = on_jax(ndimage.map_coordinates)
    plain = [Resampling((1024, 1024), order, mode) for order in (0, 1) for mode in MODES]
    tables = [Method().measure(shapes, sides) for shapes in (plain, map(Mapped, (3, 128, None)))]
    goals = [
        (f"Forward, JAX / jnp, worst {what}", min(ratios(table, "JAX", "jnp", "forward")), ">=", 1)
        for what, table in zip(("order and mode", "vmap"), tables, strict=True)
    ]
    return f"{report.targets(goals)}\n\n{report.times(tables[0] | tables[1])}"
