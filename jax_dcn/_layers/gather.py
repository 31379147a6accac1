"""Gathers what a sublayer needs whole, on an explicit mesh. An automatic mesh does so by itself."""

import jax

from jax_dcn._core.mesh import explicit_mesh


def whole_from(axis: int, array: jax.Array) -> jax.Array:
    """`array`, with its axes from `axis` on no longer sharded."""
    if explicit_mesh(array) is None:
        return array
    sharding = jax.typeof(array).sharding
    entries = sharding.spec.partitions
    if not any(entries[axis:]):
        return array
    spec = sharding.spec.update(partitions=entries[:axis])
    return jax.sharding.reshard(array, sharding.update(spec=spec))


def whole(array: jax.Array) -> jax.Array:
    return whole_from(0, array)
