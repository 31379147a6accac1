"""The sections of `make bench` that set one cost of ours against another."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_dcn
from benchmarks import contender, report, workloads
from benchmarks.contender import Contender, Runner, jax_runner
from benchmarks.measure import ROUNDS, Method, mean_ratio, ratios
from benchmarks.workloads import Inputs, Workload

# Side and channels of ResNet-18's four stages, each with three layers.
_STAGES, _DEPTH, _BATCH = ((56, 64), (28, 128), (14, 256), (7, 512)), 3, 8


def _forward(with_tangent: bool, workload: Workload, inputs: Inputs) -> Runner:
    operands = {name: jnp.asarray(a) for name, a in inputs.items() if name != "cotangent"}
    tangents = jax.tree.map(jnp.copy, operands)

    def convolve(arrays: dict[str, Any]) -> jax.Array:
        return jax_dcn.deform_conv(**arrays, implementation="ffi")

    run = jax.jit(lambda p, t: jax.jvp(convolve, (p,), (t,)) if with_tangent else convolve(p))
    return Runner(lambda: run(operands, tangents), wait=jax.block_until_ready)


def jvp() -> str:
    """Forward mode on `ffi`, with tangents for `x`, kernel, offsets and mask."""
    sides = {name: functools.partial(_forward, name == "jvp") for name in ("forward", "jvp")}
    table = Method().measure(workloads.LAYERS, sides)
    goal = ("jax.jvp in all operands / forward", mean_ratio(table, "jvp", "forward", "forward"))
    return f"{report.targets([(*goal, '<=', 3.5)])}\n\n{report.times(table)}"


def blocks() -> str:
    """A whole `DCNv4` block on `ffi`, at batch 8 and 16 channels a group.

    Its `parts` are the aggregation and the dense layers with nothing between them.
    """
    sides = {"block": contender.block("ffi"), "parts": contender.block_parts("ffi")}
    table = Method().measure(workloads.aggregations(8, 16), sides)
    goals = [
        ("Training, block / parts", mean_ratio(table, "block", "parts", "train"), "<=", 1.25),
        ("The same, worst shape", max(ratios(table, "block", "parts", "train")), "<=", 1.25),
    ]
    return f"{report.targets(goals)}\n\n{report.times(table)}"


def _compile_seconds(layer: Callable[..., Any]) -> float:
    """To trace, lower and compile the gradient of a stack of `layer(channels)`."""
    import flax.linen as nn

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            for _, channels in _STAGES:
                x = jnp.tile(x[:, ::2, ::2], channels // x.shape[-1])
                for _ in range(_DEPTH):
                    x = nn.relu(layer(channels, (3, 3))(x))
            return x.mean()

    side, channels = _STAGES[0]
    model, x = Stack(), jax.ShapeDtypeStruct((_BATCH, 2 * side, 2 * side, channels), jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(jax.grad(model.apply)).lower(variables, x).compile()
    return time.perf_counter() - start


def compiling() -> str:
    """To trace, lower and compile the gradient of a Linen stack with ResNet-18's four stages."""
    import flax.linen as nn

    from jax_dcn.linen import DeformConv

    layers: dict[str, Any] = {"plain": nn.Conv}
    layers |= {name: functools.partial(DeformConv, implementation=name) for name in ("jnp", "ffi")}
    rounds = [{name: _compile_seconds(layers[name]) for name in layers} for _ in range(ROUNDS)]
    best = {name: min(seconds[name] for seconds in rounds) for name in layers}
    goal = ("Compiling the gradient, jnp / plain", best["jnp"] / best["plain"], "<=", 3)
    row = ["12 layers of four shapes", *map(report.number, best.values())]
    return f"{report.targets([goal])}\n\nSeconds:\n\n{report.markdown(['Model', *best], [row])}"


def _transposed(implementation: Any) -> Contender:
    """The adjoint of the workload's convolution."""

    def prepare(workload: Workload, inputs: Inputs) -> Runner:
        function = functools.partial(
            jax_dcn.deform_conv_transpose,
            output_shape=workload.space,
            strides=workload.stride,
            padding=workload.size // 2,
            feature_group_count=workload.feature_groups,
            implementation=implementation,
        )
        swapped = inputs | {"x": inputs["cotangent"], "cotangent": inputs["x"]}
        runner = jax_runner(function, swapped, "float32")

        def results(found: Any) -> Inputs:
            """Each one's result is the other's x gradient, and their other gradients are equal."""
            return jax.device_get(found | {"x": found["result"], "result": found["x"]})

        return dataclasses.replace(runner, results=results)

    return prepare


def transposed(shapes: Sequence[Workload] = workloads.LAYERS) -> str:
    """`deform_conv_transpose`, beside the `deform_conv` whose adjoint it is.

    Its training takes four matrix products, where the convolution's takes three.
    """
    contenders: dict[str, Contender] = {}
    for name in ("ffi", "jnp"):
        contenders |= {name: contender.ours(name), f"transposed {name}": _transposed(name)}
    table = Method().measure(shapes, contenders)
    ratio = mean_ratio(table, "transposed ffi", "ffi", "train")
    goal = ("Training, transposed / deform_conv, ffi", ratio, "<=", 1.3)
    return f"{report.targets([goal])}\n\n{report.times(table)}"
