"""Turns the static arguments that users write into a `Window` and a `Spec`."""

import functools
import math
import numbers
import operator
import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_dcn._backends.select import CANDIDATES
from jax_dcn._static.budget import DEFAULT_BYTES, Budget
from jax_dcn._static.grid import Grid, Window
from jax_dcn._static.sizes import MAX_INDEX, is_static
from jax_dcn._static.spec import BORDERS, BorderRule, Operator, Spec

Sizes = tuple[int, ...]
PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Border = BorderRule | Sequence[BorderRule]

IMPLEMENTATION_VARIABLE = "JAX_DCN_IMPLEMENTATION"
# The value of the innermost `default_implementation` block. It is part of the key of jit's cache.
block_implementation = jax.make_user_context(None)

# What other libraries call our choices.
_OUR_NAMES = {
    (option, theirs): ours
    for option, ours, names in (
        ("border", "zeros", "constant zero grid-constant"),
        ("border", "edge", "border nearest replicate clamp"),
        ("border", "reflect", "mirror"),
        ("border", "wrap", "circular periodic grid-wrap"),
        ("interpolation", "linear", "bilinear trilinear"),
        ("interpolation", "cubic", "bicubic tricubic"),
        ("interpolation", "bspline", "spline"),
    )
    for theirs in names.split()
}


class Options(NamedTuple):
    """The options that all operators share, not yet checked."""

    border: Border
    implementation: str | None
    workspace_bytes: int | None
    reproducible: bool


def integer(name: str, value: Any, minimum: int | None = 1) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is a traced value, but it must be known at trace time. "
            "Pass Python ints, and list the argument in jit's static_argnames."
        )
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} has the value {value!r}; expected an int.")
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} has the value {number}; expected at least {minimum}.")
    return number


def is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str)


def _entries(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not is_sequence(value):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} is {value!r}, with {len(value)} entries; expected one int, or an entry for "
            f"each of the {rank} spatial axes."
        )
    return tuple(value)


def per_axis(name: str, value: Any, rank: int, minimum: int | None = 1) -> tuple[int, ...]:
    return tuple(integer(name, entry, minimum) for entry in _entries(name, value, rank))


def kernel_taps(kernel_size: Any) -> tuple[int, ...]:
    if not is_sequence(kernel_size):
        size = integer("kernel_size", kernel_size)
        raise TypeError(
            f"kernel_size is the int {size}, which Flax reads as 1D and PyTorch as a square. "
            f"Pass a tuple: ({size},) for 1D, or ({size}, {size}) for 2D."
        )
    if not 1 <= len(kernel_size) <= 3:
        raise ValueError(f"kernel_size is {kernel_size!r}; expected a tuple of 1, 2 or 3 ints.")
    return per_axis("kernel_size", kernel_size, len(kernel_size))


def output_sizes(shape: Any, rank: int) -> tuple[Any, ...]:
    """Checks an `output_shape`, whose sizes may be symbolic."""
    if not is_sequence(shape) or len(shape) != rank:
        raise ValueError(
            f"output_shape is {shape!r}; expected a tuple with the size of each of the {rank} "
            "spatial axes, without channels."
        )
    return tuple(
        n if jax.export.is_symbolic_dim(n) else integer("output_shape", n, 0) for n in shape
    )


def check_result_size(name: str, shape: Sequence[Any]) -> None:
    """XLA reports an array that is too large for the memory, but aborts if its bytes overflow."""
    if math.prod(filter(is_static, shape)) >= 2**56:
        raise ValueError(
            f"{name} would give a result of shape {tuple(shape)}, which no memory can hold."
        )


def one_of(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        ours = _OUR_NAMES.get((name, value)) if isinstance(value, str) else None
        hint = f" Our name for {value!r} is {ours!r}." if ours in set(choices) - {None} else ""
        raise ValueError(
            f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.{hint}"
        )


def _padding_pair(entry: Any) -> tuple[int, int]:
    pair = entry if is_sequence(entry) else (entry, entry)
    if len(pair) != 2:
        raise ValueError(f"padding has the entry {entry!r}; expected an int or a (low, high) pair.")
    return integer("padding", pair[0], None), integer("padding", pair[1], None)


def make_window(
    space: Sequence[int],
    taps: tuple[int, ...],
    strides: PerAxis,
    padding: Padding,
    kernel_dilation: PerAxis,
) -> Window:
    rank = len(taps)
    strides = per_axis("strides", strides, rank)
    dilation = per_axis("kernel_dilation", kernel_dilation, rank)
    if not isinstance(padding, str):
        pairs = tuple(map(_padding_pair, _entries("padding", padding, rank)))
        return _window(tuple(space), taps, strides, pairs, dilation)
    if padding.upper() not in ("SAME", "VALID"):
        raise ValueError(
            f"padding is {padding!r}; expected 'SAME', 'VALID', an int, an int per axis, or a "
            "(low, high) pair per axis. For other modes, keep 'SAME' and pass border='wrap', "
            "'reflect' or 'edge', which extend x as jnp.pad does."
        )
    return _window(tuple(space), taps, strides, padding.upper(), dilation)


@functools.lru_cache  # Outside jit, this would take as long as a small call's own work.
def _window(space: Sizes, taps: Sizes, strides: Sizes, padding: Any, dilation: Sizes) -> Window:
    if isinstance(padding, str):
        spans = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
        padding = lax.padtype_to_pads(space, spans, strides, padding)
    if is_static(*space):
        padding = [(int(low), int(high)) for low, high in padding]
    return Window(space, taps, strides, tuple(map(tuple, padding)), dilation)


def implementation_by_default() -> str | None:
    """What `implementation=None` stands for. If this is None too, the platform decides."""
    value = block_implementation.value or os.environ.get(IMPLEMENTATION_VARIABLE) or None
    if value is not None:
        one_of(IMPLEMENTATION_VARIABLE, value, [name for name in CANDIDATES if name])
    return value


def _resolve_precision(precision: Any) -> Any:
    # The lowering is traced later, outside any `default_matmul_precision` block.
    if precision is None:
        return jax.config.values["jax_default_matmul_precision"] or lax.Precision.DEFAULT
    precision = tuple(precision) if isinstance(precision, list) else precision
    probe = jax.ShapeDtypeStruct((1, 1), np.float32)
    jax.eval_shape(lambda a: lax.dot(a, a, precision=precision), probe)  # Raises if it is unknown.
    return precision


def border_rules(border: Any, rank: int) -> tuple[str, ...]:
    rules = tuple(border) if is_sequence(border) else (border,) * rank
    if len(rules) != rank:
        raise ValueError(
            f"border is {border!r}; expected one rule, or one for each of the {rank} spatial axes."
        )
    for rule in rules:
        one_of("border", rule, BORDERS)
    return rules


def check_cubic_borders(borders: Collection[str]) -> None:
    if "open" in borders:
        raise ValueError(
            "border='open' gives no gradient from a pixel or more outside the image, where a cubic "
            "sample still has a value. Use border='zeros', which has the same values."
        )


def check_options(options: Options, rank: int) -> None:
    border_rules(options.border, rank)
    one_of("implementation", options.implementation, CANDIDATES)
    if not isinstance(options.reproducible, bool | np.bool_):
        raise TypeError(f"reproducible is {options.reproducible!r}; expected True or False.")
    if options.workspace_bytes is not None:
        integer("workspace_bytes", options.workspace_bytes)


def make_spec(
    operator: Operator,
    grid: Grid,
    options: Options,
    feature_groups: int = 1,
    precision: Any = None,
    **fields: Any,
) -> Spec:
    check_options(options, grid.rank)
    if grid.tap_count > MAX_INDEX:
        raise ValueError(
            f"The window, kernel or bins have the size {grid.taps}, which is {grid.tap_count} "
            "entries; the limit is 2**31 - 1."
        )
    return Spec(
        operator=operator,
        grid=grid,
        borders=border_rules(options.border, grid.rank),
        implementation=options.implementation or implementation_by_default(),
        budget=Budget(min(int(options.workspace_bytes or DEFAULT_BYTES), 2**62)),
        reproducible=bool(options.reproducible),
        feature_groups=feature_groups,
        precision=_resolve_precision(precision),
        **fields,
    )
