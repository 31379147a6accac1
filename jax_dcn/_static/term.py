"""What one application of the primitive computes: an operator, or a derivative of any order.

Let f be the operator and p its *operands*. Every value that differentiation and transposition can
ask for is the gradient, with respect to one missing *factor*, of the scalar

    < c, D^n f(p)[t_1, ..., t_n] >,

which is linear in each factor c, t_1, ..., t_n and symmetric in the t's. A *direction* t has an
array for some of the operands, and the cotangent c has one for "result". So:

    missing    factors given    value
    c          none             f(p)
    c          t                the JVP
    t          c                the gradients
    t          c, t'            a Hessian-vector product, and so on.

The scalar is summed over a batch. On each batch axis, an array of size 1 is shared by all
examples, and so an output of size 1 is their sum.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from jax_dcn._static.budget import Budget
from jax_dcn._static.roles import position_shape
from jax_dcn._static.sizes import with_size
from jax_dcn._static.spec import Spec

T = TypeVar("T")


class Output(NamedTuple):
    role: str
    batch: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Term:
    spec: Spec
    batch: tuple[int, ...]
    # The roles of the flat arguments: those of the operands, then those of each factor.
    inputs: tuple[tuple[str, ...], ...]
    # The arrays of the missing factor.
    outputs: tuple[Output, ...]

    @property
    def input_roles(self) -> list[str]:
        return [role for roles in self.inputs for role in roles]

    @property
    def output_roles(self) -> list[str]:
        return [output.role for output in self.outputs]

    @property
    def pass_name(self) -> str:
        """For profiles: "forward" or "backward", and "_jvp" for each direction."""
        is_backward = self.output_roles != ["result"]
        directions = len(self.inputs) - 1 - is_backward
        return ("backward" if is_backward else "forward") + "_jvp" * directions

    def with_budget(self, budget: Budget) -> "Term":
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, budget=budget))

    def resized(self, axis: int, size: int, unsummed: Collection[str] = ()) -> "Term":
        """With `size` examples on a batch axis. Only the `unsummed` roles stop summing over it."""
        outputs = tuple(
            Output(
                role, with_size(batch, axis, size if batch[axis] != 1 or role in unsummed else 1)
            )
            for role, batch in self.outputs
        )
        return dataclasses.replace(self, batch=with_size(self.batch, axis, size), outputs=outputs)

    def position_count(self, args: Sequence[Any]) -> Any:
        """The output positions of all examples."""
        return math.prod((*self.batch, *position_shape(self.operands(args))[len(self.batch) :]))

    def is_sparse(self, args: Sequence[Any]) -> bool:
        return self.spec.is_sparse(self.position_count(args), self.operands(args)["x"])

    def output_types(self, args: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
        """A gradient is like its operand."""
        rank, operands = len(self.batch), self.operands(args)
        tails = {role: array.shape[rank:] for role, array in operands.items()}
        tails["result"] = (*position_shape(operands)[rank:], *self.spec.result_tail(operands))
        dtypes = {role: array.dtype for role, array in operands.items()}
        dtypes["result"] = self.spec.result_dtype(operands)
        return {
            role: jax.ShapeDtypeStruct((*batch, *tails[role]), dtypes[role])
            for role, batch in self.outputs
        }

    def example_sizes(self, operands: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The sizes of the axes that count one example's images, and its positions or bins."""
        rank, grid = len(self.batch), self.spec.grid
        positions = position_shape(operands)[rank:]
        if self.spec.operator != "pool":
            return (), positions
        return operands["x"].shape[rank : -grid.rank - 1], (*positions, *grid.taps)

    def operands(self, args: Sequence[T]) -> dict[str, T]:
        return self.unflatten(args)[0]

    def unflatten(self, args: Sequence[T]) -> list[dict[str, T]]:
        """The operands, then the factors."""
        remaining = iter(args)
        return [{role: next(remaining) for role in roles} for roles in self.inputs]
