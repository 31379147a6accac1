"""Trains with the batch sharded over every device, in one process or in several.

For several, start each with the same --coordinator and --processes, and its own --process_id.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from absl import app, flags, logging
from flax import nnx

from flax_examples._processes import mesh_of_all_devices, place
from flax_examples._shifts import shifted_crops
from jax_dcn.nnx import DeformConv

STEPS = flags.DEFINE_integer("steps", 50, "Training steps.", lower_bound=1)
BATCH = flags.DEFINE_integer("batch", 16, "Examples a step, over all devices.", lower_bound=1)


@nnx.jit
def step(model: DeformConv, optimizer: nnx.Optimizer, x: jax.Array, target: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - target) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    mesh = mesh_of_all_devices(BATCH.value)
    model = DeformConv(3, 3, (3, 3), implementation="auto", rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(2e-2), wrt=nnx.Param)
    replicated = jax.tree.map(lambda leaf: place(leaf, mesh), nnx.state((model, optimizer)))
    nnx.update((model, optimizer), replicated)

    for index in range(STEPS.value):
        x, target = (place(array, mesh, "batch") for array in shifted_crops(BATCH.value, index))
        # Printing waits for the step. With many steps queued, JAX's CPU devices can deadlock.
        print(f"step {index}: loss {step(model, optimizer, x, target).item():.8f}")


if __name__ == "__main__":
    app.run(main)
