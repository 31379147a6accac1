"""What JAX's own transformations need to be told about the operators."""

from typing import Any

import jax

from jax_dcn._backends.kernels.custom_call import TARGETS
from jax_dcn._core.primitive import deform_p


def results_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint`: saves what `dots_saveable` does, and our operators' results.

    Args:
        primitive: An operation of the function that is rematerialised. JAX passes all arguments.
        *avals: The types of its operands.
        **params: Its static parameters.

    Returns:
        Whether the backward pass may keep the operation's result, and so not compute it again.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_dcn
        >>> warp = jax.checkpoint(jax_dcn.warp, policy=jax_dcn.results_saveable)
        >>> warp(jnp.ones((4, 1)), jnp.zeros((4, 1))).shape
        (4, 1)
    """
    saves_dots = jax.checkpoint_policies.dots_saveable
    return primitive is deform_p or saves_dots(primitive, *avals, **params)


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts the compiled kernels.

    Returns:
        A check for each of our custom calls, on every platform.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_dcn
        >>> checks = jax_dcn.export_checks()
        >>> export = jax.export.export(jax.jit(jax_dcn.warp), disabled_checks=checks)
        >>> export(jnp.ones((4, 1)), jnp.zeros((4, 1))).out_avals[0].shape
        (4, 1)
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
