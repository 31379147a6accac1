"""The primitive and its rules, for every operator and every derivative.

`_static.term` derives the rules, and `_static.roles` has the arrays' shapes. Nothing is broadcast.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jax_dcn._core import lowering
from jax_dcn._core.mesh import vary_together
from jax_dcn._static.roles import Arrays, kind, offset_groups, position_shape, traits
from jax_dcn._static.sizes import wide_dtype
from jax_dcn._static.spec import ZERO_BORDERS, Spec
from jax_dcn._static.term import Output, Term

deform_p = Primitive("deform")
deform_p.multiple_results = True
deform_p.def_impl(functools.partial(xla.apply_primitive, deform_p))


def batch_shape(rank: int, arrays: Arrays) -> tuple[int, ...]:
    shapes = [array.shape[:rank] for array in arrays.values()]
    batch = tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))
    if any(n not in (1, size) for shape in shapes for n, size in zip(shape, batch, strict=True)):
        raise ValueError(
            f"The arrays have the batch shapes {shapes}. Each batch axis must match, or have size "
            "1 to be shared."
        )
    return batch


def deform(spec: Spec, batch_rank: int, operands: Arrays) -> jax.Array:
    return _apply(spec, batch_shape(batch_rank, operands), "result", vary_together(operands))


def sample_products(spec: Spec, batch_rank: int, arrays: Arrays) -> jax.Array:
    """Each sample's dot product with its position's row of "result": `(*batch, *positions, K)`.

    That is the gradient of an aggregation's mask. It comes in the dtype that sums run in.
    """
    batch, operands = batch_shape(batch_rank, arrays), vary_together(arrays)
    x, rows = operands["x"], operands.pop("result")
    shape = (*batch, *position_shape(operands)[batch_rank:], 1, spec.grid.tap_count)
    operands["mask"] = jnp.zeros_like(x, wide_dtype(rows.dtype), shape)
    return _apply(spec, batch, "mask", operands, {"result": rows})[..., 0, :]


def deform_adjoint(spec: Spec, batch_rank: int, arrays: Arrays, channels: int) -> jax.Array:
    """The adjoint of `deform` as a function of an x with `channels`, applied to "result"."""
    spec.grid.check_size("output_shape", (), (), offset_groups(arrays))
    batch, operands = batch_shape(batch_rank, arrays), vary_together(arrays)
    values = operands.pop("result")
    image = jnp.zeros_like(values, shape=(*batch, *spec.grid.levels[0].space, channels))
    return _apply(spec, batch, "x", {"x": image, **operands}, {"result": values})


def _apply(spec: Spec, batch: tuple[int, ...], role: str, *inputs: Arrays) -> jax.Array:
    for axis, border in enumerate(spec.borders):
        empty = any(level.space[axis] == 0 for level in spec.grid.levels)
        if empty and border not in ZERO_BORDERS and 0 not in inputs[0]["offsets"].shape:
            raise ValueError(
                f"Spatial axis {axis} is empty, so border {border!r} cannot extend it."
            )
    return _bind(Term(spec, batch, (), (Output(role, batch),)), inputs)[role]


def _bind(like: Term, inputs: Sequence[Arrays]) -> Arrays:
    term = dataclasses.replace(like, inputs=tuple(map(tuple, inputs)))
    args = [array for arrays in inputs for array in arrays.values()]
    return dict(zip(term.output_roles, deform_p.bind(*args, term=term), strict=True))


@deform_p.def_abstract_eval
def _abstract_eval(*avals: Any, term: Term) -> list[Any]:
    operands = term.operands(avals)
    term.spec.grid.check_size("x", *term.example_sizes(operands), offset_groups(operands))
    x = operands["x"]
    like = x.update(weak_type=False, sharding=x.sharding.update(spec=jax.P()))
    return [like.update(shape=o.shape, dtype=o.dtype) for o in term.output_types(avals).values()]


def _nonzero(arrays: dict[str, Any]) -> Arrays:
    return {role: array for role, array in arrays.items() if not isinstance(array, ad.Zero)}


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, term: Term) -> tuple[Any, Any]:
    """Applies the product rule, in the terms of `_static.term`.

    Tangents of the operands become one more direction. A term is linear in each of its factors, so
    a factor's tangent takes that factor's place.
    """
    inputs = term.unflatten(primals)
    parts = []
    for index, tangent in enumerate(map(_nonzero, term.unflatten(tangents))):
        if tangent:
            kept = [*inputs[:index], *inputs[index + 1 :]] if index else inputs
            parts.append(_bind(term, [*kept, tangent]))
    results = deform_p.bind(*primals, term=term)
    if not parts:
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, [functools.reduce(jnp.add, [p[r] for p in parts]) for r in term.output_roles]


def _is_linear_in(roles: Collection[str], operands: Collection[str]) -> bool:
    """Whether `roles` are all the operands of one kind, in which the operator is linear."""
    kinds = set(map(kind, roles))
    alike = {role for role in operands if kind(role) in kinds}
    return len(kinds) == 1 and traits(*kinds).is_linear and set(roles) == alike


def _transpose(cotangents: Sequence[Any], *args: Any, term: Term) -> list[Any]:
    """Transposes a term by changing which of its factors is missing (see `_static.term`).

    The cotangents become the factor that was missing, and the factor being transposed becomes the
    output.
    """
    inputs = term.unflatten(args)
    unknown = [[role for role in some if ad.is_undefined_primal(some[role])] for some in inputs]
    index, *others = [i for i, roles in enumerate(unknown) if roles]
    wanted = {role: inputs[index][role].aval for role in unknown[index]}
    if others or (index == 0 and not _is_linear_in(wanted, inputs[0])):
        names = " and ".join(role for roles in unknown for role in roles)
        raise TypeError(
            f"Cannot transpose with respect to {names}: the operator is "
            "linear only in one of x, kernel and mask at a time. Use jax.vjp instead."
        )
    if index == 0:
        # A linear function equals its derivative at zero.
        inputs[0] |= {role: ad.zeros_like_aval(aval) for role, aval in wanted.items()}
    else:
        del inputs[index]
    outputs = tuple(Output(role, aval.shape[: len(term.batch)]) for role, aval in wanted.items())
    given = _nonzero(dict(zip(term.output_roles, cotangents, strict=True)))
    used = {kind(role) for some in (wanted, *inputs[1:]) for role in some}
    if _is_linear_in(given, inputs[0]) and used.isdisjoint(map(kind, given)):
        inputs[0] |= given  # Such a direction can take its operand's place, which saves a pass.
    else:
        inputs.append(given)
    found = _bind(dataclasses.replace(term, outputs=outputs), inputs) if given else {}
    return [
        found.get(role) if i == index else None
        for i, roles in enumerate(term.inputs)
        for role in roles
    ]


def _batch(mapped: Any, args: Sequence[Any], axes: Sequence[int | None], *, term: Term) -> Any:
    """Adds a leading batch axis. Never reshapes, which would break the sharding."""
    if all(axis is None for axis in axes):
        return deform_p.bind(*args, term=term), [None] * len(term.outputs)
    size = mapped.size
    args = [
        jax.lax.broadcast(arg, (1,)) if axis is None else jnp.moveaxis(arg, axis, 0)
        for arg, axis in zip(args, axes, strict=True)
    ]
    outputs = tuple(Output(role, (size, *batch)) for role, batch in term.outputs)
    term = dataclasses.replace(term, batch=(size, *term.batch), outputs=outputs)
    return deform_p.bind(*args, term=term), [0] * len(outputs)


def _drop_unused(used: list[bool], *context: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Dead-code elimination, for gradients that were traced and then not used."""
    eqn = context[-1]  # Newer JAX releases pass further arguments before the equation.
    if not any(used):
        return [False] * len(eqn.invars), None
    term = eqn.params["term"]
    outputs = tuple(output for output, keep in zip(term.outputs, used, strict=True) if keep)
    return [True] * len(eqn.invars), eqn.replace(
        outvars=[var for var, keep in zip(eqn.outvars, used, strict=True) if keep],
        params={"term": dataclasses.replace(term, outputs=outputs)},
    )


ad.primitive_jvps[deform_p] = _jvp
ad.primitive_transposes[deform_p] = _transpose
batching.fancy_primitive_batchers[deform_p] = _batch
partial_eval.dce_rules[deform_p] = _drop_unused
for _platform in (None, "cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(deform_p, functools.partial(lowering.lower, _platform), _platform)
