"""`python -m jax_dcn --check`: compares the compiled kernels with jnp on the default device."""

import dataclasses
import functools
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np

import jax_dcn

# The errors allowed, relative to an array's largest entry.
_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_TIMED_CALLS = 5


@dataclasses.dataclass(frozen=True)
class Call:
    """One call to check. `function` takes differentiable arrays, and an `implementation`."""

    function: Callable[..., jax.Array]
    arrays: Sequence[Any]
    is_reproducible: bool


def calls() -> dict[str, Call]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    def pixels(low: int, high: int, *shape: int) -> np.ndarray:
        """Random positions that avoid integers, where rounding would decide the gradient."""
        return ((random.integers(4 * low, 4 * high, shape) + 0.5) / 4).astype(np.float32)

    def call(function: Callable[..., jax.Array], *arrays: Any, **options: Any) -> Call:
        return Call(functools.partial(function, **options), arrays, "reproducible" in options)

    def convolution(dtype: str, **options: Any) -> Call:
        narrow = (array.astype(jnp.dtype(dtype)) for array in (x, kernel))
        return call(jax_dcn.deform_conv, *narrow, *fields, **options)

    def pyramid(maps: Any, boxes: jax.Array, **options: Any) -> jax.Array:
        options |= {"levels": np.arange(200).reshape(2, 100) % 2, "spatial_scale": (1, 0.5)}
        return jax_dcn.roi_align(maps, boxes, output_size=7, sampling_ratio=None, **options)

    def marking_nans(x: jax.Array, **options: Any) -> jax.Array:
        """A number stands for each NaN, so that one that is missing or misplaced is a mismatch."""
        warped = jax_dcn.warp(x, holes, **options)
        return jnp.where(jnp.isnan(warped), 9, warped)

    def attention(value: jax.Array, *fields: jax.Array, **options: Any) -> jax.Array:
        return jax_dcn.deform_attention(value, ((32, 32), (16, 16)), *fields, **options)

    x, kernel, flow = normal(2, 48, 48, 64), normal(3, 3, 64, 64) / 24, pixels(-3, 3, 2, 48, 48, 2)
    fields = pixels(-3, 3, 2, 48, 48, 2, 9, 2), normal(2, 48, 48, 2, 9)
    low = pixels(-4, 40, 2, 100, 2)
    boxes = np.concatenate([low, low + 7 * random.integers(1, 5, low.shape)], -1, dtype=np.float32)
    volume, points = normal(1, 24, 24, 24, 1), pixels(-2, 26, 1, 20_000, 3)
    queries = pixels(-1, 17, 2, 300, 8, 8, 2) / 17 + 1e-3, normal(2, 300, 8, 8)
    wider, holes = normal(3, 3, 64, 100) / 24, flow.copy()
    holes[:, ::5, ::7, 0], holes[:, 1::5, ::7, 1] = np.nan, np.inf
    return {
        "deform_conv": convolution("float32"),
        "deform_conv, bfloat16": convolution("bfloat16"),
        "deform_conv, bfloat16, 100 features": call(
            jax_dcn.deform_conv, *(a.astype(jnp.bfloat16) for a in (x, wider)), *fields
        ),
        "deform_conv, float16, in tiles": convolution("float16", workspace_bytes=1 << 20),
        "deform_conv, reproducible": convolution("float32", reproducible=True),
        "deform_conv_transpose": call(
            jax_dcn.deform_conv_transpose, x, kernel, *fields, output_shape=(96, 96), strides=2
        ),
        "deform_sample": call(jax_dcn.deform_sample, x, *fields, kernel_size=(3, 3)),
        "deform_aggregate": call(jax_dcn.deform_aggregate, x, *fields, kernel_size=(3, 3)),
        "deform_attention": call(attention, normal(2, 1280, 128), *queries),
        "sample_points, 3D": call(jax_dcn.sample_points, volume, points, border="reflect"),
        "warp": call(jax_dcn.warp, x[..., :3], flow, border="edge"),
        "warp, NaN and infinite flow": call(marking_nans, x[..., :3]),
        "warp, nearest": call(
            lambda x, **options: jax_dcn.warp(x, flow, **options), x, interpolation="nearest"
        ),
        "warp, cubic": call(jax_dcn.warp, x, flow, interpolation="cubic"),
        "warp, B-spline": call(jax_dcn.warp, x, flow, interpolation="bspline", fill_value=2),
        "correlate": call(jax_dcn.correlate, x, normal(2, 100, 64), low, window=5),
        "splat": call(jax_dcn.splat, x, flow),
        "splat_points, 3D": call(
            jax_dcn.splat_points, normal(1, 20_000, 4), points, output_shape=(24, 24, 24)
        ),
        "roi_align": call(jax_dcn.roi_align, x, boxes, output_size=7),
        "roi_align, adaptive pyramid": call(pyramid, [x, x[:, ::2, ::2]], boxes),
    }


def _train(call: Call, **options: Any) -> tuple[list[list[jax.Array]], float, str]:
    """Each run's result and gradients, the best time in milliseconds, and the program's text."""

    def step(*arrays: Any) -> list[jax.Array]:
        result, pull = jax.vjp(functools.partial(call.function, **options), *arrays)
        return jax.tree.leaves((result, pull(result)))

    arrays, runs, times = jax.device_put(call.arrays), [], []
    lowered = jax.jit(step).lower(*arrays)
    program = lowered.compile()
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        runs.append(jax.block_until_ready(program(*arrays)))
        times.append(1e3 * (time.perf_counter() - start))
    return runs, min(times), lowered.as_text()


def _bits(arrays: Sequence[jax.Array]) -> list[bytes]:
    return [np.asarray(array).tobytes() for array in arrays]


def _compare(call: Call) -> tuple[str, str | None]:
    """The figures of a row of the report, and what is wrong, if anything is."""
    (found, *repeats), kernels_time, program = _train(call, implementation="ffi")
    # On a GPU jnp refuses to be reproducible, and need not be.
    (expected, *_), jnp_time, _ = _train(call, implementation="jnp", reproducible=False)
    pairs = [
        [np.asarray(a, np.float64) for a in pair] for pair in zip(found, expected, strict=True)
    ]
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
    fault = None
    if not error <= _TOLERANCES[found[0].dtype.name]:  # A NaN fails too.
        fault = "MISMATCH"
    elif call.is_reproducible and any(_bits(run) != _bits(found) for run in repeats):
        fault = "ITS RUNS DIFFER"
    elif "@jax_dcn_" not in program or re.search(r"stablehlo\.(gather|scatter)", program):
        fault = "DID NOT RUN ON THE KERNELS"
    return f"{error:.0e} | {kernels_time:.2f} | {jnp_time:.2f}", fault


def check(chosen: Mapping[str, Call]) -> bool:
    """Prints a report in Markdown, and returns whether all is well."""
    device, info = jax.devices()[0], jax_dcn.backend_info("auto")
    packages = {"jax_dcn": jax_dcn, "jax": jax, "jaxlib": jaxlib.version}
    versions = [f"{name} {package.__version__}" for name, package in packages.items()]
    print(f"Device: {device.device_kind} ({' '.join(device.client.platform_version.split())})")
    print(f"{', '.join(versions)}, Python {platform.python_version()}, {platform.platform()}")
    print(info, end="\n\n")
    if info.implementation != "ffi":
        print("FAILED: this device has no compiled kernels to check.")
        return False
    print("| Result and gradients | Error | ffi, ms | jnp, ms | |\n|---|---|---|---|---|")
    failures = 0
    for name, call in chosen.items():
        try:
            with jax.default_matmul_precision("highest" if _is_float32(call) else "default"):
                figures, fault = _compare(call)
        except Exception as error:  # The other rows still belong in a bug report.
            figures, fault = "| |", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        print(f"| {name} | {figures} | {fault or 'ok'} |", flush=True)
        failures += fault is not None
    print(f"\nFAILED: {failures} of {len(chosen)} calls." if failures else "\nAll calls agree.")
    return not failures


def _is_float32(call: Call) -> bool:
    """Whether the call is in float32, which a GPU would round to TF32 and so hide a fault."""
    return jax.tree.leaves(call.arrays)[0].dtype == np.float32
