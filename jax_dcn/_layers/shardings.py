"""Changes of sharding that an explicit mesh must be told of, and an automatic mesh makes itself."""

import jax

from jax_dcn._core.mesh import explicit_mesh

OutSharding = jax.NamedSharding | jax.P | None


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


def sharded_as(out_sharding: OutSharding, y: jax.Array) -> jax.Array:
    if out_sharding is None:
        return y
    if not isinstance(out_sharding, jax.NamedSharding | jax.P):
        raise TypeError(f"out_sharding is {out_sharding!r}; expected a jax.P or a NamedSharding.")
    spec = out_sharding if isinstance(out_sharding, jax.P) else out_sharding.spec
    # As with Flax's convolution, a model that asks for its input's sharding runs with no mesh too.
    asks_nothing = explicit_mesh(y) is None and not any(spec.partitions)
    return y if asks_nothing else jax.sharding.reshard(y, out_sharding)
