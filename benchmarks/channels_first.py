"""The section on what a stand-in pays for its layout."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contender, regions, report, workloads
from benchmarks.contender import Runner, jax_runner
from benchmarks.measure import Method, Table, mean_ratio
from benchmarks.workloads import Inputs, Warp
from jax_dcn import compat, default_implementation


def _grid_sample(workload: Warp, inputs: Inputs) -> Runner:
    pixels = np.stack([*np.indices(workload.space)], -1) + inputs["offsets"]
    arrays = {"grid": (2 * (pixels + 0.5) / workload.space - 1)[..., ::-1]}
    arrays |= {name: np.moveaxis(inputs[name], -1, 1) for name in ("x", "cotangent")}
    with default_implementation("ffi"):
        runner = jax_runner(lambda x, grid: compat.torch_grid_sample(x, grid), arrays, "float32")
    return dataclasses.replace(
        runner, results=lambda found: {"result": np.moveaxis(found["result"], 1, -1)}
    )


def _copies(workload: Any, inputs: Inputs) -> Runner:
    arrays = [jnp.asarray(inputs[name]) for name in ("x", "x0", "cotangent") if name in inputs]
    negate = jax.jit(lambda arrays: [-array for array in arrays])
    return Runner(lambda: negate(arrays), wait=jax.block_until_ready)


def stand_ins() -> str:
    """The `grid_sample` and RoIAlign stand-ins on `ffi`, beside `warp` and `roi_align`.

    "Copies" reads and writes `x` and the result once each, as moving their channels has to.
    """
    sets: dict[str, Any] = {
        "grid_sample": (workloads.WARPS, contender.warp("ffi"), _grid_sample),
        "RoIAlign": (
            (*regions.ADAPTIVE, regions.FIXED),
            regions.ours("ffi"),
            regions.stand_in("ffi"),
        ),
    }
    goals = []
    rows: Table = {}
    for name, (shapes, native, stand_in) in sets.items():
        table = Method().measure(
            shapes, {"native": native, "stand-in": stand_in, "copies": _copies}
        )
        ratio = mean_ratio(table, "stand-in", "native", "forward")
        goals.append((f"Forward, {name}'s stand-in / native", ratio, "<=", 2.5))
        rows |= table
    return f"{report.targets(goals)}\n\n{report.times(rows)}"
