"""Finds the compiled modules, and registers their handlers if they suit this jaxlib."""

import functools
import importlib
import os
import re
from types import ModuleType

import jax
import jaxlib.version

_REINSTALL = "`pip install --force-reinstall --no-deps --no-cache-dir .` in a jax_dcn checkout"
# For each lowering platform: the module, XLA's name for the platform, and what builds the module.
_MODULES = {
    "cpu": ("jax_dcn._cpu_kernels", "cpu", "a C++17 compiler (GCC or Clang) on PATH"),
    "cuda": (
        "jax_dcn._cuda_kernels",
        "CUDA",
        "JAX_DCN_FETCH_NVCC=1 set, or CUDACXX set to a toolkit's nvcc",
    ),
}


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def xla_flag_is_set(pattern: str) -> bool:
    return bool(re.search(rf"--({pattern})(=(true|1))?(\s|$)", os.environ.get("XLA_FLAGS", "")))


def register(module: ModuleType, xla_platform: str) -> None:
    # Before jaxlib 0.11, XLA gives a fused call's initialize stage the wrong buffers, and aborts.
    fuses = xla_flag_is_set("xla_gpu_enable_dynamic_slice_fusion")
    skips_loading = fuses and _release(jaxlib.version.__version__) < (0, 11)
    for name, stages in module.handlers.items():
        handlers = {"execute": stages["execute"]} if skips_loading else stages
        jax.ffi.register_ffi_target(name, handlers, platform=xla_platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(name)


def _not_built(platform: str, compiler: str) -> str:
    cure = f"With {compiler}, run {_REINSTALL}."
    try:  # The build leaves this in the place of kernels that it gave up on.
        reason = importlib.import_module(f"jax_dcn._{platform}_skipped").REASON
    except ModuleNotFoundError:
        return (
            f"the {platform} kernels were not built, or Python was started inside a checkout, "
            f"which sees them only after `pip install -e .`. {cure}"
        )
    return f"the {platform} kernels were not built: {reason}. {cure}"


@functools.cache
def _load(platform: str) -> str | None:
    """Why the platform's kernels cannot be used, if they cannot."""
    name, xla_platform, compiler = _MODULES[platform]
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        return _not_built(platform, compiler)
    except ImportError as error:
        return f"the {platform} kernels do not load ({error}). Run {_REINSTALL}."
    # Registering a handler built with newer headers would make every JAX call fail.
    if _release(module.jaxlib_version) > _release(jaxlib.version.__version__):
        return (
            f"the {platform} kernels were built for jaxlib {module.jaxlib_version} or later, but "
            f"{jaxlib.version.__version__} is installed. Upgrade jaxlib, or run {_REINSTALL}."
        )
    register(module, xla_platform)
    return None


def load_all() -> None:
    """Registers the handlers, which exported programs call with no tracing. Touches no device."""
    for platform in _MODULES:
        _load(platform)


def _cards() -> list[jax.Device]:
    """One of each kind that JAX uses. Asking about any other would take memory on it."""
    try:
        return list({card.device_kind: card for card in jax.local_devices(backend="cuda")}.values())
    except RuntimeError:  # JAX has no CUDA back end.
        return []


def has_tensor_cores() -> bool:
    """Whether the cards are sm_80 or later. With none, a program is taken to be for such cards."""
    return all(float(card.compute_capability) >= 8 for card in _cards())


def _why_not_on_this_machine() -> str | None:
    module = importlib.import_module(_MODULES["cuda"][0])
    needed, found = module.cuda_versions()
    if not found:  # With no driver at all, programs can still be exported.
        return None
    if found < needed:
        return (
            f"the cuda kernels were built with CUDA {needed}, but the driver supports CUDA "
            f"{found}. Upgrade the driver or, with CUDACXX set to an older nvcc, run {_REINSTALL}."
        )
    for card in _cards():
        if error := module.card_error(card.local_hardware_id):
            return (
                f"the cuda kernels, built for {module.architectures}, do not load on the "
                f"{card.device_kind} ({error}). They need sm_75 or later. For such a card, run "
                f"{_REINSTALL} with CUDAARCHS=native set."
            )
    return None


def why_unusable(platform: str | None) -> str | None:
    """Why `platform` has no usable compiled kernels, or None if it has."""
    if platform not in _MODULES:
        return "there are compiled kernels only for CPUs and NVIDIA GPUs. Use 'jnp' here."
    return _load(platform) or (_why_not_on_this_machine() if platform == "cuda" else None)


def cpu_reads_bfloat16() -> bool:
    """Whether the loaded CPU kernels read bfloat16 where it lies, as they do with AVX-512 BF16."""
    return getattr(importlib.import_module(_MODULES["cpu"][0]), "reads_bfloat16", False)


def describe(platform: str) -> str:
    module = _MODULES[platform][0]
    return why_unusable(platform) or f"loaded ({importlib.import_module(module).architectures})."
