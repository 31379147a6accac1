"""What the benchmark needs of an implementation, and the ones that run on JAX."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import ndimage

import jax_dcn
from benchmarks.workloads import Attention, Inputs, Warp, Workload


@dataclasses.dataclass
class Runner:
    """One implementation on one workload. `wait` returns once a function's work is done."""

    forward: Callable[[], Any]
    train: Callable[[], Any] | None = None
    # Turns what `step` returned into our layouts, by name. None if it computes
    # something else, as a plain convolution does.
    results: Callable[[Any], Inputs] | None = None
    # The GPU memory that a training step needs, operands and results included.
    device_bytes: Callable[[], int] | None = None
    wait: Callable[[Any], Any] = lambda found: found

    def step(self) -> Any:
        return self.wait((self.train or self.forward)())


# Takes one kind of workload, and returns None for one that it does not support.
Contender = Callable[[Any, Inputs], Runner | None]


def jax_runner(function: Callable[..., jax.Array], inputs: Inputs, dtype: str) -> Runner:
    # Offsets and a block's parameters stay in float32, as they do in the layers.
    operands = {
        name: jnp.asarray(
            array, dtype if name in ("x", "kernel", "mask", "cotangent") else "float32"
        )
        for name, array in inputs.items()
    }
    cotangent = operands.pop("cotangent")

    def step(operands: dict[str, jax.Array], cotangent: jax.Array) -> dict[str, jax.Array]:
        result, pull = jax.vjp(lambda arrays: function(**arrays), operands)
        return {"result": result, **pull(cotangent)[0]}

    forward = jax.jit(function).lower(**operands).compile()
    train = jax.jit(step).lower(operands, cotangent).compile()

    def device_bytes() -> int:
        sizes: Any = train.memory_analysis()
        return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes

    return Runner(
        lambda: forward(**operands),
        lambda: train(operands, cotangent),
        lambda found: {name: np.asarray(array, np.float32) for name, array in found.items()},
        device_bytes,
        jax.block_until_ready,
    )


def ours(implementation: Any, dtype: str = "float32", **extra: Any) -> Contender:
    def prepare(workload: Workload, inputs: Inputs) -> Runner:
        options = {"strides": workload.stride, "padding": workload.size // 2, **extra}
        options["implementation"] = implementation

        def function(**arrays: Any) -> jax.Array:
            if workload.features:
                groups = workload.feature_groups
                return jax_dcn.deform_conv(**arrays, feature_group_count=groups, **options)
            taps = (workload.size,) * workload.rank
            options.pop("precision", None)
            return jax_dcn.deform_aggregate(**arrays, kernel_size=taps, **options)

        return jax_runner(function, inputs, dtype)

    return prepare


def attention(implementation: Any, dtype: str = "float32", **extra: Any) -> Contender:
    def prepare(workload: Attention, inputs: Inputs) -> Runner:
        def function(x: jax.Array, offsets: jax.Array, mask: jax.Array) -> jax.Array:
            return jax_dcn.deform_attention(
                x, workload.levels, offsets, mask, implementation=implementation, **extra
            )

        return jax_runner(function, inputs, dtype)

    return prepare


def warp(implementation: Any, dtype: str = "float32", **extra: Any) -> Contender:
    def prepare(workload: Warp, inputs: Inputs) -> Runner:
        options: Any = {"interpolation": workload.interpolation, "implementation": implementation}
        return jax_runner(
            lambda x, offsets: jax_dcn.warp(x, offsets, **options, **extra), inputs, dtype
        )

    return prepare


def map_coordinates(dtype: str = "float32") -> Contender:
    """A warp as JAX users write it."""

    def prepare(workload: Warp, inputs: Inputs) -> Runner:
        def one_image(x: jax.Array, flow: jax.Array) -> jax.Array:
            pixels = jnp.indices(workload.space, flow.dtype, sparse=True)
            at = [base + flow[..., axis] for axis, base in enumerate(pixels)]
            return jax.vmap(lambda plane: ndimage.map_coordinates(plane, at, 1), -1, -1)(x)

        return jax_runner(lambda x, offsets: jax.vmap(one_image)(x, offsets), inputs, dtype)

    return prepare


def _block_inputs(workload: Workload, inputs: Inputs, widths: dict[str, int]) -> Inputs:
    """With dense layers that keep a deviation of 1, which is then that of the offsets."""
    random, channels = np.random.default_rng(1), workload.channels
    # With so few bits the predicted offsets are exact even in TF32, so that all sides take the
    # same side of a kink in the offset gradient.
    arrays = {"x": np.round(8 * inputs["x"]) / 8, "cotangent": inputs["cotangent"]}
    for layer, width in widths.items():
        kernel = random.normal(0, channels**-0.5, (channels, width))
        arrays[f"{layer}_kernel"] = np.round(256 * kernel) / 256
        arrays[f"{layer}_bias"] = np.zeros(width)
    return arrays


def block(implementation: Any, dtype: str = "float32", **extra: Any) -> Contender:
    """A whole `DCNv4` block around the workload's aggregation."""

    def prepare(workload: Workload, inputs: Inputs) -> Runner:
        from jax_dcn.linen import DCNv4  # Flax is needed for this contender alone.

        taps, groups = (workload.size,) * workload.rank, workload.offset_groups
        layer = DCNv4(
            workload.channels,
            kernel_size=taps,
            offset_groups=groups,
            dtype=dtype,
            implementation=implementation,
            **extra,
        )
        widths = dict.fromkeys(("value_proj", "output_proj"), workload.channels)
        widths["offset_mask"] = groups * math.prod(taps) * (workload.rank + 1)

        def function(x: jax.Array, **arrays: jax.Array) -> Any:
            params = {n: {k: arrays[f"{n}_{k}"] for k in ("kernel", "bias")} for n in widths}
            return layer.apply({"params": params}, x)

        return jax_runner(function, _block_inputs(workload, inputs, widths), dtype)

    return prepare


def block_parts(
    implementation: Any, dtype: str = "float32", precision: str | None = None
) -> Contender:
    """The aggregation and dense layers of `block`, with nothing between them."""

    def prepare(workload: Workload, inputs: Inputs) -> Runner:
        widths = dict.fromkeys(("value", "output"), workload.channels)
        widths |= {
            name: inputs[name][(0,) * (1 + workload.rank)].size for name in ("offsets", "mask")
        }

        def function(x: jax.Array, **arrays: jax.Array) -> jax.Array:
            def dense(layer: str, source: jax.Array) -> jax.Array:
                kernel, bias = (
                    arrays[f"{layer}_{k}"].astype(source.dtype) for k in ("kernel", "bias")
                )
                return jnp.dot(source, kernel, precision=precision) + bias

            wide = x.astype(jnp.float32)
            offsets, mask = (dense(n, wide).reshape(inputs[n].shape) for n in ("offsets", "mask"))
            taps = (workload.size,) * workload.rank
            summed = jax_dcn.deform_aggregate(
                dense("value", x), offsets, mask, kernel_size=taps, implementation=implementation
            )
            return dense("output", summed)

        runner = jax_runner(function, _block_inputs(workload, inputs, widths), dtype)
        return dataclasses.replace(runner, results=None)

    return prepare


def plain(dtype: str = "float32", precision: str | None = None) -> Contender:
    """A plain convolution of the same shape; for an aggregation, a 7x7 depthwise one."""

    def prepare(workload: Workload, inputs: Inputs) -> Runner:
        rank, channels = workload.rank, workload.channels
        kernel = inputs.get("kernel", np.ones((*[7] * rank, 1, channels), np.float32))
        axes = "DHW"[-rank:]

        def function(x: jax.Array, kernel: jax.Array) -> jax.Array:
            return jax.lax.conv_general_dilated(
                x,
                kernel,
                (workload.stride,) * rank,
                [(len(kernel) // 2,) * 2] * rank,
                dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
                feature_group_count=channels // kernel.shape[-2],
                precision=precision,
            )

        arrays = {"x": inputs["x"], "kernel": kernel, "cotangent": inputs["cotangent"]}
        return dataclasses.replace(jax_runner(function, arrays, dtype), results=None)

    return prepare
