"""Which implementation is in use, why, and how to choose another."""

import contextlib
import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

import jax

from jax_dcn._backends import select
from jax_dcn._backends.kernels import modules
from jax_dcn._checks import arguments
from jax_dcn._static.spec import Implementation


@dataclasses.dataclass(frozen=True)
class BackendInfo:
    """The result of `backend_info`. Print it for a summary.

    Args:
        platform: The platform of JAX's default device: `"cpu"`, `"cuda"`, `"tpu"` and so on.
        implementation: What runs there: `"jnp"`, or `"ffi"` for the compiled kernels.
        reason: Why that implementation runs.
        kernels: For `"cpu"` and `"cuda"`, which kernels were built, or why they cannot be used.

    Examples:
        >>> import jax_dcn
        >>> sorted(jax_dcn.backend_info().kernels)
        ['cpu', 'cuda']
    """

    platform: str
    implementation: str
    reason: str
    kernels: Mapping[str, str]

    def __str__(self) -> str:
        lines = [f"On {self.platform}, jax_dcn uses {self.implementation}: {self.reason}"]
        return "\n".join(lines + [f"{name} kernels: {text}" for name, text in self.kernels.items()])


def default_implementation(
    implementation: Implementation | None,
) -> contextlib.AbstractContextManager[None]:
    """Sets what `implementation=None` means inside a `with` block, in this thread.

    It also reaches the stand-ins, which have no such option, and overrides the environment variable
    `JAX_DCN_IMPLEMENTATION`. `jax.jit` compiles a function again for each value.

    Args:
        implementation: `"jnp"`, `"ffi"` or `"auto"`, as in `deform_conv`. `None` undoes an outer
            block.

    Returns:
        A context manager.

    Examples:
        >>> import jax_dcn
        >>> with jax_dcn.default_implementation("jnp"):
        ...     jax_dcn.backend_info().reason
        'default_implementation is jnp.'
    """
    arguments.one_of("implementation", implementation, select.CANDIDATES)
    return _Blocks(implementation)


class _Blocks(threading.local):
    """One of JAX's contexts remembers a single earlier value, so each entry gets its own."""

    def __init__(self, implementation: Implementation | None) -> None:
        self._implementation = implementation
        self._entered: list[Any] = []

    def __enter__(self) -> None:
        self._entered.append(arguments.block_implementation(self._implementation))
        self._entered[-1].__enter__()

    def __exit__(self, *error: object) -> None:
        self._entered.pop().__exit__(*error)


def _default_platform() -> str:
    client = jax.devices()[0].client
    if client.platform != "gpu":
        return client.platform
    return "cuda" if "cuda" in client.platform_version.lower() else "rocm"


def backend_info(implementation: Implementation | None = None) -> BackendInfo:
    """Says which implementation the operators use on this machine, and why.

    Args:
        implementation: The option of that name, as it would be passed to an operator.

    Returns:
        A `BackendInfo`. Print it for a summary.

    Examples:
        >>> import jax_dcn
        >>> jax_dcn.backend_info("jnp").implementation
        'jnp'
    """
    arguments.one_of("implementation", implementation, select.CANDIDATES)
    platform = _default_platform()
    requested = implementation or arguments.implementation_by_default()
    used = "ffi" if requested == "ffi" else select.loaded(platform, requested)[0].implementation
    if missing := select.missing_kernels(platform, requested):
        reason = missing
    elif requested:
        in_block = arguments.block_implementation.value
        source = "default_implementation" if in_block else arguments.IMPLEMENTATION_VARIABLE
        reason = f"{'implementation' if implementation else source} is {requested}."
    else:
        unused = used != "ffi" and not modules.why_unusable(platform)
        reason = "it is the default there." + " implementation='auto' is faster." * unused
    described = {name: modules.describe(name) for name in ("cpu", "cuda")}
    return BackendInfo(platform, used, reason, described)
