"""The jax2onnx plugin of the primitive: chooses how a `Term` is written, or refuses it."""

from typing import Any

from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive

from jax_dcn._core.lowering import flat_shape
from jax_dcn._core.primitive import deform_p
from jax_dcn._static.roles import kind
from jax_dcn._static.sizes import wide_dtype
from jax_dcn._static.term import Term
from jax_dcn.onnx import _cubic, _deform_conv, _roi_align, _sampling, _tracing
from jax_dcn.onnx._graph import Graph, Tensor

# The first opset that has both DeformConv and a 3D GridSample.
_OLDEST_OPSET = 20


@register_primitive(jaxpr_primitive=deform_p.name)
class DeformPlugin(PrimitiveLeafPlugin):
    @classmethod
    def binding_specs(cls) -> list[Any]:
        return _tracing.patches()

    def lower(self, ctx: Any, eqn: Any) -> None:
        term = eqn.params["term"]
        graph = Graph(ctx, wide_dtype(*(var.aval.dtype for var in eqn.invars)))
        _check(term, ctx.builder.opset)
        if any(0 in var.aval.shape for var in (*eqn.invars, *eqn.outvars)):
            found = [graph.constant(0.0).expand(*out.aval.shape) for out in eqn.outvars]
        else:
            found = _evaluate(term, [graph.read(var) for var in eqn.invars])
        for out, tensor in zip(eqn.outvars, found, strict=True):
            graph.write(out, tensor.reshape(*out.aval.shape))


def _check(term: Term, opset: int) -> None:
    if opset < _OLDEST_OPSET:
        raise ValueError(
            f"opset is {opset}, but jax_dcn's operators need DeformConv and GridSample as of "
            f"opset {_OLDEST_OPSET}. Pass opset={_OLDEST_OPSET} or later to to_onnx."
        )
    factors = term.inputs[1:]
    others = [role for role in term.output_roles if kind(role) != "x"]
    if not factors or (factors == (("result",),) and not others) or _is_correlation(term):
        return
    if factors == (("result",),):
        what = "the gradient of " + " and ".join(others)
    else:
        what = "a JVP" if len(factors) == 1 else "a higher derivative"
    raise NotImplementedError(
        f"Cannot export {what} of a jax_dcn operator: ONNX has no derivative of DeformConv or "
        "GridSample. Export the forward pass, or use jax.export."
    )


def _is_correlation(term: Term) -> bool:
    is_gradient = term.inputs[1:] == (("result",),) and term.output_roles == ["mask"]
    return is_gradient and term.spec.operator == "aggregate"


def _evaluate(term: Term, args: list[Tensor]) -> list[Tensor]:
    has_floats = args[term.input_roles.index("x")].value.dtype.is_floating_point()

    def flat(role: str, array: Tensor) -> Tensor:
        array = array.astype(array.graph.wide) if has_floats or role != "x" else array
        return array.reshape(*flat_shape(term, role, array.shape))

    operands, *factors = term.unflatten(list(map(flat, term.input_roles, args)))
    if term.spec.operator == "pool":
        if factors:
            return _roi_align.x_gradients(term, operands, factors[0]["result"])
        return [_roi_align.forward(term, operands)]
    if term.spec.is_separable:
        term, operands = _cubic.as_nearest(term, operands)
    if _is_correlation(term):
        return [_sampling.mask_gradient(term, operands, factors[0]["result"])]
    if factors:
        return [_sampling.x_gradient(term, operands, factors[0]["result"])]
    if pads := _deform_conv.pads(term.spec, operands):
        return [_deform_conv.convolve(term, operands, pads)]
    return [(_sampling.forward if has_floats else _sampling.labels)(term, operands)]
