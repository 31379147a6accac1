"""The section on `correlate`, beside the two forms that users write in plain JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import ndimage

import jax_dcn
from benchmarks import report
from benchmarks.contender import Contender, jax_runner
from benchmarks.measure import Method, Section, Table, measure_on_cpu
from benchmarks.workloads import Inputs, off_the_kinks


@dataclasses.dataclass(frozen=True)
class Lookup:
    name: str
    maps: int
    space: tuple[int, int]
    channels: int
    queries: int | None  # Each looks at a random place. With None, each pixel looks near itself.
    window: int

    def shrunk(self) -> "Lookup":
        return dataclasses.replace(self, space=(4, 6), window=3)

    def inputs(self) -> Inputs:
        random = np.random.default_rng(0)
        centres = np.indices(self.space).reshape(2, -1).T[None]
        if self.queries:
            centres = random.integers(self.space, size=(self.maps, self.queries, 2))
        points = off_the_kinks(centres + random.normal(0, 2, (self.maps, *centres.shape[1:])))
        shapes = {
            "x": (self.maps, *self.space, self.channels),
            "queries": (*points.shape[:2], self.channels),
            "cotangent": (*points.shape[:2], self.window, self.window),
        }
        arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        return arrays | {"points": points.astype(np.float32)}


LOOKUPS = (Lookup("RAFT", 1, (55, 128), 256, None, 9), Lookup("TAPIR", 12, (64, 64), 128, 128, 7))
FULL_HD = Lookup("RAFT, one 1080p pair", 1, (135, 240), 256, None, 9)


def _window(point: jax.Array, size: int) -> list[jax.Array]:
    steps = jnp.indices((size, size), point.dtype) - (size - 1) / 2
    return [point[..., axis, None, None] + steps[axis] for axis in (0, 1)]


@functools.partial(jax.vmap, in_axes=(0, 0, 0, None))
def _from_samples(x: jax.Array, queries: jax.Array, points: jax.Array, window: int) -> jax.Array:
    at = _window(points, window)
    samples = jax.vmap(lambda plane: ndimage.map_coordinates(plane, at, 1), -1, -1)(x)
    return jnp.einsum("qijc,qc->qij", samples, queries)


@functools.partial(jax.vmap, in_axes=(0, 0, 0, None))
def _from_all_pairs(x: jax.Array, queries: jax.Array, points: jax.Array, window: int) -> jax.Array:
    volume = jnp.einsum("qc,hwc->qhw", queries, x)
    return jax.vmap(lambda plane, at: ndimage.map_coordinates(plane, _window(at, window), 1))(
        volume, points
    )


def _contender(function: Callable[..., jax.Array]) -> Contender:
    return lambda lookup, inputs: jax_runner(
        lambda x, queries, points: function(x, queries, points, lookup.window), inputs, "float32"
    )


def ours(implementation: Any) -> Contender:
    return _contender(
        lambda x, queries, points, window: jax_dcn.correlate(
            x, queries, points, window=window, implementation=implementation
        )
    )


ALL_PAIRS = _contender(_from_all_pairs)


def _section(is_full_hd: bool = False) -> Section:
    contenders = {name: ours(name) for name in ("ffi", "jnp")}
    contenders["all pairs"] = ALL_PAIRS
    if is_full_hd:  # Its samples would take 11 GB for each corner.
        return [FULL_HD], contenders
    return LOOKUPS, contenders | {"samples": _contender(_from_samples)}


def _gain(table: Table, side: str) -> float:
    gains = [min(r["all pairs"].train, r["samples"].train) / r[side].train for r in table.values()]
    return float(np.exp(np.log(gains).mean()))


def correlate() -> str:
    """`correlate`, beside `map_coordinates` before or after the product with the queries.

    RAFT has a map of 55x128x256, a query for each pixel and a 9x9 window. TAPIR has 12 maps of
    64x64x128, 128 queries for each and a 7x7 window. The last row is RAFT's first level at 135x240.
    A step of the plain forms takes seconds, so there are two rounds, and one for the last row.
    """
    table = measure_on_cpu(_section, Method(rounds=2))
    large = measure_on_cpu(functools.partial(_section, True), Method(rounds=1))
    goals = [
        (f"Training, the faster plain form / {side}", _gain(table, side), ">=", goal)
        for side, goal in (("ffi", 15), ("jnp", 2))
    ]
    return "\n\n".join([report.targets(goals), *map(report.times_and_memory, (table, large))])
