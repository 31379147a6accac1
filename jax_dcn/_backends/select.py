"""Chooses a back end, from what each says it can take."""

import functools
import warnings

from jax_dcn._backends.base import Backend, Problem
from jax_dcn._backends.kernels import modules
from jax_dcn._backends.kernels.cpu import CpuKernels
from jax_dcn._backends.kernels.cuda import CudaKernels
from jax_dcn._backends.kernels.separable import CpuSeparableKernels, CudaSeparableKernels
from jax_dcn._backends.portable.backend import Portable, PortableSeparable
from jax_dcn._backends.portable.fused import Fused, FusedLookup
from jax_dcn._backends.portable.tuning import CpuTuning, TpuTuning, Tuning
from jax_dcn._backends.tpu.backend import TpuPortable

# In order of preference. Each takes only what the earlier ones leave.
_ALL = (
    CudaSeparableKernels(),
    CpuSeparableKernels(),
    *map(PortableSeparable, (CpuTuning(), TpuTuning(), Tuning())),
    CudaKernels(),
    CpuKernels(),
    Fused(),
    FusedLookup(),
    TpuPortable(TpuTuning()),
    *map(Portable, (CpuTuning(), Tuning())),
)
# For each value of `implementation`.
CANDIDATES: dict[str | None, tuple[Backend, ...]] = {
    None: tuple(b for b in _ALL if b.implementation == "jnp" or b.platforms == ("cuda",)),
    "auto": _ALL,
    "jnp": tuple(b for b in _ALL if b.implementation == "jnp"),
    "ffi": _ALL,
}


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _candidates(platform: str | None, requested: str | None) -> list[Backend]:
    return [b for b in CANDIDATES[requested] if not b.platforms or platform in b.platforms]


def loaded(platform: str | None, requested: str | None) -> list[Backend]:
    """The back ends that can run on this machine, best first."""
    return [b for b in _candidates(platform, requested) if b.is_loaded(platform)]


def missing_kernels(platform: str | None, requested: str | None) -> str | None:
    """Why the compiled kernels that `requested` asks for cannot run here, if they cannot."""
    if requested in ("auto", "ffi") or not _candidates(platform, requested)[0].is_loaded(platform):
        return modules.why_unusable(platform)
    return None


def choose(platform: str | None, problem: Problem) -> Backend:
    """The back end for a problem, after any error or warning that the choice calls for."""
    requested = problem.spec.implementation
    if reason := missing_kernels(platform, requested):
        if requested == "ffi":
            raise RuntimeError(
                f"implementation='ffi' is not available: {reason} "
                "With implementation='auto', jnp runs wherever the kernels cannot."
            )
        if requested is None:
            warn_once(f"jax_dcn is using its slower jnp path: {reason}")
    backend = next(b for b in loaded(platform, requested) if b.takes(problem))
    backend.check(platform, problem)
    return backend
