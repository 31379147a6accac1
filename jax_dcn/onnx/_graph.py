"""Writes ONNX nodes as array expressions, whose sizes may be symbolic."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from jax_dcn._static.sizes import is_static

Shape = tuple[Any, ...]
BOOL, INDEX = ir.DataType.BOOL, ir.DataType.INT64


class Graph:
    """The graph that jax2onnx is building. All arithmetic runs in the dtype `wide`."""

    def __init__(self, ctx: Any, wide: np.dtype) -> None:
        self.ctx = ctx
        self.wide = ir.DataType.from_numpy(wide)
        self.epsilon = float(np.finfo(wide).eps)

    def read(self, var: Any) -> "Tensor":
        return Tensor(self, self.ctx.get_value_for_var(var), var.aval.shape)

    def write(self, var: Any, tensor: "Tensor") -> None:
        self.ctx.bind_value_for_var(var, tensor.astype(self.ctx.get_value_for_var(var).dtype).value)

    def node(
        self,
        name: str,
        inputs: Sequence["Tensor"],
        shape: Shape,
        dtype: Any = None,
        **attributes: Any,
    ) -> "Tensor":
        """The result has the dtype of the first input, unless another is given."""
        values: list[Any] = [tensor.value for tensor in inputs]
        value = getattr(self.ctx.builder, name)(
            *values, _outputs=[self.ctx.fresh_name(f"deform_{name}")], **attributes
        )
        value.type = ir.TensorType(dtype or values[0].dtype)
        value.shape = ir.Shape([size if is_static(size) else str(size) for size in shape])
        return Tensor(self, value, tuple(shape))

    def constant(self, values: Any, dtype: Any = None) -> "Tensor":
        array = np.asarray(values, (dtype or self.wide).numpy())
        name = self.ctx.fresh_name("deform_constant")
        return Tensor(self, self.ctx.builder.add_initializer_from_array(name, array), array.shape)

    def sizes(self, *sizes: Any) -> "Tensor":
        if is_static(*sizes):
            return self.constant(sizes, INDEX)
        return Tensor(self, self.ctx.dim_expr_lowerer(list(sizes)), (len(sizes),))

    def scalar(self, number: Any) -> "Tensor":
        """A number or a symbolic size, as a scalar tensor."""
        if isinstance(number, int | float):
            return self.constant(number)
        return self.sizes(number).reshape().astype(self.wide)

    def arange(self, count: Any) -> "Tensor":
        return self.node("Range", [self.scalar(n) for n in (0, count, 1)], (count,))

    def concatenate(self, parts: Sequence["Tensor"], axis: int) -> "Tensor":
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.node("Concat", parts, tuple(shape), axis=axis) if parts[1:] else parts[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    graph: Graph
    value: ir.Value
    shape: Shape
    reshaped_from: "Tensor | None" = None

    def astype(self, dtype: Any) -> "Tensor":
        if self.value.dtype == dtype:
            return self
        return self.graph.node("Cast", [self], self.shape, dtype, to=int(dtype))

    def reshape(self, *shape: Any) -> "Tensor":
        # A reshape of a reshape starts from the first one's input. jax2onnx would remove both if
        # the shapes before and after the pair differed only in symbolic sizes.
        source = self.reshaped_from or self
        if shape == source.shape:
            return source
        # With one free size, the target can be a constant.
        inferred = [size if is_static(size) else -1 for size in shape]
        target = inferred if inferred.count(-1) == 1 and 0 not in inferred else shape
        inputs = [source, self.graph.sizes(*target)]
        value = self.graph.node("Reshape", inputs, shape, allowzero=int(-1 not in target)).value
        return Tensor(self.graph, value, shape, source)

    def transpose(self, *order: int) -> "Tensor":
        shape = tuple(self.shape[axis] for axis in order)
        moved = [axis for axis in order if self.shape[axis] != 1]
        if all(a < b for a, b in itertools.pairwise(moved)):
            return self.reshape(*shape)
        return self.graph.node("Transpose", [self], shape, perm=list(order))

    def permute_last(self, *order: int) -> "Tensor":
        """Transposes the last axes, which `order` counts from 0."""
        first = len(self.shape) - len(order)
        return self.transpose(*range(first), *(first + axis for axis in order))

    def expand(self, *shape: Any) -> "Tensor":
        if shape == self.shape:
            return self
        return self.graph.node("Expand", [self, self.graph.sizes(*shape)], shape)

    def slice(self, axis: int, start: Any, count: Any) -> "Tensor":
        shape = list(self.shape)
        if shape[axis] == count:
            return self
        shape[axis] = count
        bounds = map(self.graph.sizes, (start, start + count, axis))
        return self.graph.node("Slice", [self, *bounds], tuple(shape))

    def sum(self, axis: int) -> "Tensor":
        """Sums over `axis`, which stays with size 1."""
        shape = list(self.shape)
        if shape[axis] == 1:
            return self
        shape[axis] = 1
        return self.graph.node("ReduceSum", [self, self.graph.sizes(axis)], tuple(shape))

    def apply(self, name: str, *others: Any, dtype: Any = None) -> "Tensor":
        """An elementwise operator. The others are tensors, numbers or symbolic sizes."""
        inputs = [self, *(o if isinstance(o, Tensor) else self.graph.scalar(o) for o in others)]
        shape = jnp.broadcast_shapes(*(tensor.shape for tensor in inputs))
        return self.graph.node(name, inputs, shape, dtype)

    def test(self, comparison: str, other: Any) -> "Tensor":
        return self.apply(comparison, other, dtype=BOOL)

    def __and__(self, other: "Tensor") -> "Tensor":
        return self.apply("And", other)

    def where(self, chosen: "Tensor", other: Any) -> "Tensor":
        return self.apply("Where", chosen, other, dtype=chosen.value.dtype)

    def __add__(self, other: Any) -> "Tensor":
        return self if other == 0 else self.apply("Add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self if other == 0 else self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self if other == 1 else self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self if other == 1 else self.apply("Div", other)

    def __abs__(self) -> "Tensor":
        return self.apply("Abs")

    def __matmul__(self, other: "Tensor") -> "Tensor":
        batch = jnp.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        return self.graph.node("MatMul", [self, other], (*batch, self.shape[-2], other.shape[-1]))


# The primitive's arrays by role, each with one axis for all its pixels, positions or taps.
Tensors = dict[str, Tensor]
