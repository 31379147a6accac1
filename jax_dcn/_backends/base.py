"""What a back end is given, and what it must do."""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from jax_dcn._static.roles import Arrays, position_shape
from jax_dcn._static.spec import Spec


@dataclasses.dataclass(frozen=True)
class Problem:
    """An operator or one of its derivatives (see `_static.term`), with no empty axis.

    Arrays have these shapes, where P counts the output positions of all N images:

        x (N, pixels, C)    offsets (P, G or 1, K or 1, D)    kernel (K, C / groups, F)
                            mask (P, G or 1, K or 1)          result (P, ...)
        boxes (P, 2 D)      sources (P, 2)
    """

    spec: Spec
    operands: Arrays
    directions: tuple[Arrays, ...]
    cotangent: jax.Array | None
    # `("result",)` or, with a cotangent, some of the operands.
    wanted: tuple[str, ...]
    # `(D,)`: the pixels by which all taps move, on a device that has only some rows of the output.
    origin: jax.Array | None = None
    # Whether the compiler may still shard it over several devices.
    is_partitioned: bool = False

    @property
    def positions(self) -> int:
        return position_shape(self.operands)[0]

    @property
    def has_floats(self) -> bool:
        """Otherwise x has integers or booleans, which only nearest sampling takes."""
        return jnp.issubdtype(self.operands["x"].dtype, jnp.floating)

    @property
    def has_narrow_x(self) -> bool:
        """Whether the result is wider than x, of which a few samples must not make a wide copy."""
        return self.spec.result_dtype(self.operands) != self.operands["x"].dtype

    @property
    def image_positions(self) -> int:
        return self.positions // self.operands["x"].shape[0]

    @property
    def is_sparse(self) -> bool:
        return self.spec.is_sparse(self.positions, self.operands["x"])

    @property
    def must_not_copy_x(self) -> bool:
        """A few samples need nothing of the size of x, unless they give its gradient."""
        return self.is_sparse and "x" not in self.wanted

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.positions, *self.spec.result_tail(self.operands))


class Backend(abc.ABC):
    implementation: str  # Its name for users.
    platforms: tuple[str, ...] | None = None  # None for all.

    def is_loaded(self, platform: str | None) -> bool:
        """Whether it can run on this machine at all."""
        return True

    def takes(self, problem: Problem) -> bool:
        """Whether it can solve `problem`. If not, the next back end does, with no warning."""
        return True

    def check(self, platform: str | None, problem: Problem) -> None:  # noqa: B027
        """Raises if it would break a promise that the call asks for."""

    @abc.abstractmethod
    def solve(self, problem: Problem) -> Arrays:
        """The wanted arrays, in their own dtypes or wider ones."""
