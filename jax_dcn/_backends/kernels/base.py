"""What the compiled back ends share: their limits, and derivatives as sums of their passes."""

import abc
import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_dcn._backends.base import Backend, Problem
from jax_dcn._backends.kernels import modules
from jax_dcn._static.roles import Arrays, kind, traits
from jax_dcn._static.sizes import is_static, wide_dtype

_MAX_LEVELS = 8  # kMaxLevels in xla_ffi/common/grid.h


class Compiled(Backend):
    implementation = "ffi"
    most_moves = 1  # The tangents of the positions that one pass takes.

    def is_loaded(self, platform: str | None) -> bool:
        return modules.why_unusable(platform) is None

    def takes(self, problem: Problem) -> bool:
        grid = problem.spec.grid
        moves = sum(any(traits(r).moves_samples for r in some) for some in problem.directions)
        if moves > self.most_moves or problem.has_narrow_x:
            return False
        return problem.has_floats and is_static(*grid.sizes) and len(grid.levels) <= _MAX_LEVELS

    @abc.abstractmethod
    def run_pass(self, problem: Problem) -> Arrays:
        """Solves a problem with no direction, or with one of the offsets alone."""

    def solve(self, problem: Problem) -> Arrays:
        totals: Arrays = {}
        for single in _passes(problem):
            for role, array in self.run_pass(single).items():
                if role in totals:
                    array = array + totals[role].astype(wide_dtype(array.dtype))
                totals[role] = array
        return {
            role: totals[role] if role in totals else _zeros(problem, role)
            for role in problem.wanted
        }


def _passes(problem: Problem) -> Iterator[Problem]:
    """Splits a derivative into passes, whose results add up to it.

    The operator is linear in every operand but the offsets. So a tangent replaces its operand, and
    a second derivative in that operand is zero.
    """
    choices = (dict.fromkeys(map(kind, direction)) for direction in problem.directions)
    for kinds in itertools.product(*choices):
        if len(set(kinds)) < len(kinds):
            continue
        # A direction may move only some of the maps.
        moved = {
            role: direction[role] if role in direction else jnp.zeros_like(operand)
            for chosen, direction in zip(kinds, problem.directions, strict=True)
            for role, operand in problem.operands.items()
            if kind(role) == chosen
        }
        directions = ({"offsets": moved.pop("offsets")},) if "offsets" in moved else ()
        if wanted := tuple(role for role in problem.wanted if role not in moved):
            operands = problem.operands | moved
            yield dataclasses.replace(
                problem, operands=operands, directions=directions, wanted=wanted
            )


def _zeros(problem: Problem, role: str) -> jax.Array:
    if role == "result":
        return jnp.zeros_like(problem.operands["x"], shape=problem.result_shape)
    return jnp.zeros_like(problem.operands[role])
