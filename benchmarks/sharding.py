"""The section on sharded positions, which runs on four CPU devices in a process of its own."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType

import jax_dcn
from benchmarks import report, workloads
from benchmarks.measure import ROUNDS
from benchmarks.workloads import Inputs

_KINDS = {"explicit": AxisType.Explicit, "automatic": AxisType.Auto}
Axes = dict[str, int]  # The sharded axis of some arrays.


def _workloads() -> dict[str, tuple[Callable[..., jax.Array], Inputs, Axes]]:
    random, encoder = np.random.default_rng(0), workloads.ATTENTION[1]
    shapes = {"x": (256, 256, 32), "points": (2**20, 2), "cotangent": (2**20, 32)}
    rays = {name: 255 * random.random(shape, np.float32) for name, shape in shapes.items()}
    (layer,) = (layer for layer in workloads.LAYERS if layer.name == "centernet")

    def attend(x: jax.Array, offsets: jax.Array, mask: jax.Array, **options: Any) -> jax.Array:
        return jax_dcn.deform_attention(x, encoder.levels, offsets, mask, **options)

    fields = ("offsets", "mask", "cotangent")
    return {
        "2^20 points of 256x256x32": (jax_dcn.sample_points, rays, {"points": 0, "cotangent": 0}),
        "the encoder's queries": (attend, encoder.inputs(), dict.fromkeys(fields, 1)),
        "the encoder's heads": (attend, encoder.inputs(), dict.fromkeys((*fields, "x"), 2)),
        "the rows of centernet": (jax_dcn.deform_conv, layer.inputs(), dict.fromkeys(fields, 1)),
    }


def _processor_seconds(
    function: Callable[..., jax.Array], inputs: Inputs, axes: Axes, mesh: Any, implementation: str
) -> float:
    def train(cotangent: jax.Array, **operands: jax.Array) -> Any:
        result, pull = jax.vjp(lambda o: function(**o, implementation=implementation), operands)
        return result, pull(cotangent)

    specs = {n: jax.P(*[None] * axes[n], "all") if n in axes else jax.P() for n in inputs}
    times = []
    with jax.set_mesh(mesh):
        placed = jax.device_put({n: a.astype(np.float32) for n, a in inputs.items()}, specs)
        program = jax.jit(train).lower(**placed).compile()
        for _ in range(ROUNDS):
            start = time.process_time()
            jax.block_until_ready(program(**placed))
            times.append(time.process_time() - start)
    return min(times)


def _rows() -> list[list[str]]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    one = jax.make_mesh((1,), ("all",), (AxisType.Auto,))
    meshes = [jax.make_mesh((4,), ("all",), (kind,)) for kind in _KINDS.values()]
    rows = []
    for name, workload in _workloads().items():
        for implementation in ("ffi", "jnp"):
            alone, *on_four = (
                _processor_seconds(*workload, mesh, implementation) for mesh in (one, *meshes)
            )
            rows.append([name, implementation, *(report.number(t / alone) for t in on_four)])
    return rows


def sharded() -> str:
    """The processor time of training on four CPU devices together, over that on one.

    The target is below 2. An automatic mesh cannot know that heads are sharded, and divides the
    queries instead.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return report.markdown(["Sharded", "On", *_KINDS], process.submit(_rows).result())
