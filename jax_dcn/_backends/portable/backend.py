"""The back ends in plain jnp. They take higher derivatives by forward mode over a pass."""

import abc
import dataclasses

import jax

from jax_dcn._backends import tiled
from jax_dcn._backends.base import Backend, Problem
from jax_dcn._backends.kernels.modules import xla_flag_is_set
from jax_dcn._backends.portable import separable
from jax_dcn._backends.portable.sampler import LabelSampler, RowSampler
from jax_dcn._backends.portable.tuning import Tuning
from jax_dcn._static.roles import Arrays

# A step holds all samples of at least one position or bin, and a loop takes them in turn. Beyond
# these counts, even a call with one position would take minutes.
_MOST_TAPS, _MOST_BIN_SAMPLES = 1 << 20, 1 << 16


class _ForwardMode(Backend):
    implementation = "jnp"

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self.platforms = tuning, tuning.platforms

    @abc.abstractmethod
    def run_pass(self, problem: Problem) -> Arrays:
        """Solves a problem with no direction."""

    def solve(self, problem: Problem) -> Arrays:
        """Forward mode over the forward or the backward pass, which keeps their tiling."""
        if not problem.directions:
            return self.run_pass(self.tuning.prepared(problem))
        direction, *others = problem.directions
        # Each direction multiplies what a tile holds by two or more.
        spec = dataclasses.replace(problem.spec, budget=problem.spec.budget.shared_by(2))
        rest = dataclasses.replace(problem, spec=spec, directions=tuple(others))

        def moved(arrays: Arrays) -> Arrays:
            return self.solve(dataclasses.replace(rest, operands=problem.operands | arrays))

        return jax.jvp(
            moved, ({role: problem.operands[role] for role in direction},), (direction,)
        )[1]


class PortableSeparable(_ForwardMode):
    """Takes all of RoIAlign and cubic sampling, so that no later back end sees them."""

    def takes(self, problem: Problem) -> bool:
        return problem.spec.is_separable

    def check(self, platform: str | None, problem: Problem) -> None:
        ratio = problem.spec.sampling_ratio
        if ratio and ratio**problem.spec.grid.rank > _MOST_BIN_SAMPLES:
            raise ValueError(
                f"sampling_ratio is {ratio}, but on the jnp path a bin may have at most 2**16 "
                "samples. Lower it, or pass None to follow each bin's size."
            )

    def run_pass(self, problem: Problem) -> Arrays:
        return separable.run_pass(problem, self.tuning)


class Portable(_ForwardMode):
    """Takes all of linear and nearest sampling."""

    def check(self, platform: str | None, problem: Problem) -> None:
        if (taps := problem.spec.grid.tap_count) > _MOST_TAPS:
            raise ValueError(
                f"Each output position has {taps} samples, but on the jnp path it may have at most "
                "2**20. Divide the kernel or the window among several calls."
            )
        flags = "xla_gpu_deterministic_ops|xla_gpu_exclude_nondeterministic_ops"
        ordered = platform not in ("cuda", "rocm") or xla_flag_is_set(flags)
        if problem.spec.reproducible and "x" in problem.wanted and not ordered:
            raise ValueError(
                "reproducible=True cannot be kept here: this gradient runs on the jnp path, and "
                "XLA's scatter on a GPU adds in no fixed order. "
                "Set XLA_FLAGS=--xla_gpu_deterministic_ops=true before JAX starts."
            )

    def run_pass(self, problem: Problem) -> Arrays:
        sampler = RowSampler if problem.has_floats else LabelSampler
        return tiled.run_pass(sampler(problem, self.tuning))
