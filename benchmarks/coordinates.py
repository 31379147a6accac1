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
from benchmarks.contender import Contender, Runner, by_default, jax_runner
from benchmarks.measure import Method, mean_ratio, ratios
from benchmarks.workloads import Inputs, off_the_kinks
from jax_dcn import compat


@dataclasses.dataclass(frozen=True)
class Resampling:
    """An array, read at a point near each of its own pixels."""

    shape: tuple[int, ...]
    order: int

    @property
    def name(self) -> str:
        return f"{'x'.join(map(str, self.shape))}, order {self.order}"

    def inputs(self) -> Inputs:
        random = np.random.default_rng(0)
        x, cotangent = random.standard_normal((2, *self.shape), np.float32)
        moves = off_the_kinks(random.normal(0, 2, (len(self.shape), *self.shape)))
        at = (np.indices(self.shape) + moves).astype(np.float32)
        return {"x": x, "coordinates": at, "cotangent": cotangent}


RESAMPLINGS = [Resampling(shape, order) for order in (1, 3) for shape in ((1024,) * 2, (128,) * 3)]


def on_jax(interpolate: Callable[..., jax.Array], implementation: str = "jnp") -> Contender:
    def prepare(workload: Resampling, inputs: Inputs) -> Runner:
        def function(x: jax.Array, coordinates: Any) -> jax.Array:
            return interpolate(x, coordinates, workload.order)

        with by_default(implementation):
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
