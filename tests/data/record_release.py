"""Records what a release promises: its signatures, parameter trees and exported programs.

Run once for each release, from its checkout: `python -m tests.data.record_release FOLDER`. The
signatures replace those of the release before, and the stored data goes into FOLDER, to stay.
"""

import importlib
import inspect
import json
import os
import re
import sys
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util
from jax import export

from tests import native
from tests.cases import (
    Attention,
    Boxes,
    Case,
    Correlation,
    Points,
    Pyramid,
    Splat,
    Spline,
    Transposed,
    Warp,
)

SIGNATURES = Path(__file__).with_name("signatures.json")
MODULES = ("jax_dcn", "jax_dcn.compat", "jax_dcn.plot", "jax_dcn.nnx", "jax_dcn.linen")
LAYERS = {
    "DeformConv": {"kernel_size": (3, 2), "offset_groups": 2, "strides": (1, 2)},
    "DCNv3": {"offset_groups": 2, "offset_scale": 1.5, "center_feature_scale": True},
    "DCNv4": {"offset_groups": 2, "remove_center": True, "dw_kernel_size": (3, 3)},
    "DeformAttention": {"num_heads": 2, "points_per_level": (2, 1)},
    "DeformConvTranspose": {"kernel_size": (3, 2), "offset_groups": 2, "strides": (1, 2)},
    "DeformRoIPool": {"output_size": (2, 3), "hidden_features": 5, "modulated": True},
    # After the first space comes a label, for a further tree of the same layer.
    "DeformConv hidden": {"kernel_size": (3, 3), "hidden_features": (5,), "border": "reflect"},
    "DCNv3 strided": {"offset_groups": 2, "strides": 2, "border": "wrap"},
    "DeformAttention bare": {"num_heads": 2, "points_per_level": (1, 2), "use_projections": False},
    "DeformRoIPool adaptive": {"output_size": (2, 2), "hidden_features": 3, "sampling_ratio": None},
    "DeformAttention narrow": {
        "num_heads": 2,
        "points_per_level": (2, 1),
        "value_features": 2,
        "reference_order": "xy",
    },
}
_CONV = Case(dtype="float32", feature_groups=2, workspace_bytes=3000, border="open")
CASES = {
    "conv": _CONV,
    "reproducible": _CONV.but(reproducible=True, feature_groups=1),
    "aggregate": _CONV.but(operator="aggregate"),
    "depthwise": _CONV.but(feature_groups=4, features=4),
    "sample": Case("sample", dtype="float32", border=("zeros", "edge")),
    "bfloat16": Case(dtype="bfloat16", border=("reflect", "symmetric")),
    "transposed": Transposed(dtype="float32", strides=2, border=("wrap", "zeros")),
    "attention": Attention(dtype="float32"),
    "nearest": Points(dtype="float32", interpolation="nearest", border="wrap"),
    "cubic": Warp(dtype="float32", interpolation="cubic", border="edge"),
    "volume": Warp(space=(2, 3, 4), border=("symmetric", "open", "reflect")),
    "boxes": Boxes(),
    "adaptive": Boxes(ratio=None),
    "indexed": Boxes(indexed=True),
    "pyramid": Pyramid(dtype="float32"),
    "spline": Spline(dtype="float32"),
    "splat": Splat("warp", dtype="float32"),
    "bspline": Points(dtype="float32", interpolation="bspline", fill=3),
    "correlate": Correlation(dtype="float32", channels=12),
    # Two devices share the rows of these, so their calls have an "origin".
    "rows": Case(dtype="float32", batch=1, space=(6, 4)),
    "cubic_rows": Warp(dtype="float32", batch=1, space=(6, 4), interpolation="cubic"),
}


def call_arguments(name, x):
    """What a layer of `LAYERS` is called with, given its stored input `(2, 5, 6, 4)`."""
    if name.startswith("DeformAttention"):
        value = x.reshape(2, 30, 4)
        return value[:, :3], value, ((4, 6), (2, 3)), abs(value[:, 3:6, None, :2]) % 1
    if name.startswith("DeformRoIPool"):
        return x, np.float32([[[0.3, 0.4, 4.1, 5.2], [1.2, -1.1, 3.3, 2.6]]])
    return (x,)


def program_arguments(name):
    """The operands and the cotangent of a program of `CASES`, on the devices that it needs."""
    operands, cotangent = CASES[name].operands(), CASES[name].cotangent()
    if not name.endswith("rows"):
        return operands, cotangent
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    whole, rows = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P(None, "rows")))
    shardings = {role: whole if role in ("x", "kernel") else rows for role in operands}
    return jax.device_put((operands, cotangent), (shardings, rows))


def along_itself(train):
    """The JVP of a training step, in the direction of its own operands."""
    return jax.jit(lambda arrays, g: jax.jvp(lambda a: train(a, g), (arrays,), (arrays,))[1])


def _parameters(function):
    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        plain = value is None or isinstance(value, bool | int | float | str | tuple)
        return repr(value) if plain else "object"

    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in found]


def signatures():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                found[path] = _parameters(value)
                continue
            ours = [base for base in value.__mro__ if base.__module__.startswith("jax_dcn")]
            for method in {method for base in ours for method in vars(base)}:
                public = method in ("__init__", "__call__") or not method.startswith("_")
                if public and inspect.isroutine(getattr(value, method)):
                    found[f"{path}.{method}"] = _parameters(getattr(value, method))
    return dict(sorted(found.items()))


def _layers():
    from jax_dcn import linen

    random, arrays = np.random.default_rng(0), {}
    for name, arguments in LAYERS.items():
        layer, x = getattr(linen, name.split()[0])(4, **arguments), random.normal(size=(2, 5, 6, 4))
        shapes = layer.init(jax.random.key(0), *call_arguments(name, x))["params"]
        params = jax.tree.map(lambda a: random.normal(0, 0.3, a.shape).astype(a.dtype), shapes)
        y = layer.apply({"params": params}, *call_arguments(name, x))
        arrays[name] = {"params": params, "x": x, "y": y}
    return traverse_util.flatten_dict(arrays, sep="/")


def _exported(function, name):
    arguments = program_arguments(name)
    targets = set(re.findall(r"@(jax_dcn_\w+)", function.lower(*arguments).as_text()))
    checks = [export.DisabledSafetyCheck.custom_call(target) for target in sorted(targets)]
    return export.export(function, disabled_checks=checks)(*arguments).serialize()


def _programs():
    for implementation in ("ffi", "cuda_host"):
        os.environ["JAX_DCN_IMPLEMENTATION"] = implementation
        for name, case in CASES.items():
            yield f"{name}.{implementation}", _exported(case.trainer(), name)
        tangents = along_itself(CASES["reproducible"].trainer())
        yield f"tangents.{implementation}", _exported(tangents, "reproducible")


def main(folder):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    native.build()
    native.install()
    folder.mkdir(exist_ok=True)
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in signatures().items()]
    SIGNATURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(folder / "layers.npz", **_layers())
    for name, program in _programs():
        (folder / f"{name}.export").write_bytes(program)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
