"""Custom calls that the compiler may partition along their leading axes.

`jax.ffi.ffi_call` cannot attach a sharding rule, hence a primitive of our own. It is only bound
inside a lowering, so it needs no derivative. Target names, buffer names and attributes are stored
in exported programs: a change of meaning needs a new target name.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import is_static
from jax_dcn._static.spec import BORDERS, Spec

Buffer = tuple[tuple[int, ...], Any]  # A shape and a dtype.

_CALLS = {
    "cpu": ("forward", "backward", "pool", "cubic"),
    "cuda": ("sample", "convolve", "backward", "cells", "gather", "pool", "cubic"),
}
TARGETS = tuple(f"jax_dcn_{on}_{name}_v1" for on, names in _CALLS.items() for name in names)

_custom_call_p = Primitive("deform_custom_call")
_custom_call_p.multiple_results = True


def grid_attributes(spec: Spec) -> dict[str, Any]:
    """What `common/buffers.h` reads its grid from."""
    grid = spec.grid
    return {
        **{name: getattr(grid, name) for name in ("out", "taps", "strides", "pad_low", "dilation")},
        "levels": tuple(size for space, taps in grid.levels for size in (*space, taps)),
        "borders": tuple(map(BORDERS.index, spec.borders)),
        "normalized": grid.normalized,
        "nearest": spec.nearest,
    }


def custom_call(
    target: str,
    operands: Mapping[str, jax.Array | None],
    results: Mapping[str, Buffer],
    *,
    in_place: Mapping[str, str] | None = None,
    **attributes: Any,
) -> Arrays:
    """Leaves out operands that are None. `in_place` maps operands to the results they become."""
    given = {name: array for name, array in operands.items() if array is not None}
    attributes |= {"operands": " ".join(given), "results": " ".join(results)}
    aliases = tuple(
        (list(given).index(operand), list(results).index(result))
        for operand, result in (in_place or {}).items()
        if operand in given and result in results
    )
    found = _custom_call_p.bind(
        *given.values(),
        target=target,
        results=tuple(results.values()),
        aliases=aliases,
        attributes=tuple(attributes.items()),
        mapped=0,
    )
    return dict(zip(results, found, strict=True))


@_custom_call_p.def_abstract_eval
def _abstract_eval(first: Any, *_: Any, results: Sequence[Buffer], mapped: int, **__: Any) -> Any:
    like = first.update(weak_type=False, sharding=first.sharding.update(spec=jax.P()))
    return [
        like.update(shape=(*first.shape[:mapped], *shape), dtype=np.dtype(dtype))
        for shape, dtype in results
    ]


def _batch(
    axis: Any, args: Sequence[Any], axes: Sequence[Any], *, mapped: int, **params: Any
) -> Any:
    if all(at is None for at in axes):
        return _custom_call_p.bind(*args, mapped=mapped, **params), [None] * len(params["results"])
    args = [batching.bdim_at_front(arg, at, axis.size) for arg, at in zip(args, axes, strict=True)]
    results = _custom_call_p.bind(*args, mapped=mapped + 1, **params)
    return results, [0] * len(results)


def _factor_names() -> Iterator[str]:
    """Shardy's names for the factors of a rule, in order: i to z, and then z_1, z_2 and so on."""
    yield from "ijklmnopqrstuvwxyz"
    yield from (f"z_{number}" for number in itertools.count(1))


def _sharding_rule(mapped: int, avals_in: Sequence[Any], avals_out: Sequence[Any]) -> Any:
    """All arrays share the mapped axes, and every other axis must be whole."""
    names = _factor_names()
    shared = {next(names): size for size in avals_in[0].shape[:mapped]}
    whole: dict[str, int] = {}

    def factors(aval: Any) -> str:
        own = {next(names): size for size in aval.shape[mapped:]}
        whole.update(own)
        return f"[{', '.join([*shared, *own])}]"

    inputs, outputs = (", ".join(map(factors, avals)) for avals in (avals_in, avals_out))
    sizes = ", ".join(f"{name}={size}" for name, size in (shared | whole).items())
    return mlir.ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{sizes}}} "
        f"need_replication={{{', '.join(whole)}}}, custom>"
    )


def _lower(
    ctx: Any,
    *args: Any,
    target: str,
    aliases: Sequence[tuple[int, int]],
    attributes: Sequence[tuple[str, Any]],
    mapped: int,
    **_: Any,
) -> Any:
    extra = {}
    if mapped and all(is_static(size) for aval in ctx.avals_in for size in aval.shape):
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": str(mapped)})
        if jax.config.values.get("jax_use_shardy_partitioner", True):
            extra["sdy.sharding_rule"] = _sharding_rule(mapped, ctx.avals_in, ctx.avals_out)
    typed = {
        name: np.asarray(value, np.int64) if isinstance(value, tuple) else value
        for name, value in attributes
    }
    rule = jax.ffi.ffi_lowering(
        target, operand_output_aliases=dict(aliases), extra_attributes=extra
    )
    return rule(ctx, *args, **typed)


batching.fancy_primitive_batchers[_custom_call_p] = _batch
mlir.register_lowering(_custom_call_p, _lower)
