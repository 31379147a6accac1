"""The section on `splat`, beside the forms that people write by hand."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_dcn
from benchmarks import report, workloads
from benchmarks.contender import Contender, Runner, jax_runner
from benchmarks.measure import Method, mean_ratio
from benchmarks.workloads import Inputs, Warp


def ours(implementation: Any) -> Contender:
    def function(x: jax.Array, offsets: jax.Array) -> jax.Array:
        return jax_dcn.splat(x, offsets, implementation=implementation)

    return lambda _, inputs: jax_runner(function, inputs, "float32")


def _corners(xp: Any, workload: Warp, flow: Any) -> Iterator[tuple[Any, Any]]:
    """In PyTorch or JAX: each corner's row among all pixels, and its weight, which is 0 outside."""
    shape = (workload.batch, *workload.space)
    image, *bases = (xp.asarray(a) for a in np.indices(shape, np.int32, sparse=True))
    whole = xp.floor(flow)
    fraction, cells = flow - whole, whole.int() if xp is not jnp else whole.astype(np.int32)
    for sides in itertools.product((0, 1), repeat=len(bases)):
        row, weight = image, 1
        for axis, (base, side, size) in enumerate(zip(bases, sides, workload.space, strict=True)):
            pixel, share = base + cells[..., axis] + side, fraction[..., axis]
            weight = weight * (share if side else 1 - share) * ((pixel >= 0) & (pixel < size))
            row = row * size + xp.clip(pixel, 0, size - 1)
        yield row.reshape(-1), weight.reshape(-1, 1)  # type: ignore[attr-defined]


def at_add(workload: Warp, inputs: Inputs) -> Runner:
    def function(x: jax.Array, offsets: jax.Array) -> jax.Array:
        rows = x.reshape(-1, workload.channels)
        total = jnp.zeros_like(rows)
        for row, weight in _corners(jnp, workload, offsets):
            total = total.at[row].add(rows * weight)
        return total.reshape(x.shape)

    return jax_runner(function, inputs, "float32")


def _index_add(workload: Warp, inputs: Inputs) -> Runner:
    import torch

    x, flow, cotangent = (torch.tensor(inputs[name]) for name in ("x", "offsets", "cotangent"))

    def function(x: Any, flow: Any) -> Any:
        rows = x.reshape(math.prod(x.shape[:-1]), -1)
        total = torch.zeros_like(rows)
        for row, weight in _corners(torch, workload, flow):
            total.index_add_(0, row.long(), rows * weight)
        return total.reshape(x.shape)

    def train() -> dict[str, Any]:
        result = function(*(leaves := [array.detach().requires_grad_() for array in (x, flow)]))
        gradients = torch.autograd.grad(result, leaves, cotangent)
        return dict(zip(("x", "offsets"), gradients, strict=True), result=result.detach())

    def results(found: dict[str, Any]) -> Inputs:
        return {name: array.numpy() for name, array in found.items()}

    return Runner(functools.partial(function, x, flow), train, results)


def splat() -> str:
    """`splat`, beside the sum written with PyTorch's `index_add_` and with JAX's `.at[].add`."""
    sides = {name: ours(name) for name in ("ffi", "jnp")}
    table = Method().measure(
        workloads.WARPS, sides | {"index_add_": _index_add, ".at[].add": at_add}
    )
    goals = [
        (f"Training, {peer} / {name}", mean_ratio(table, peer, name, "train"), ">=", goal)
        for peer, name, goal in (("index_add_", "ffi", 5), (".at[].add", "jnp", 1))
    ]
    return f"{report.targets(goals)}\n\n{report.times(table)}"
