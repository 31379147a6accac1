"""Fits a grid of features to a photograph, with the rays sharded and the grid replicated.

For several processes, start each with the same --coordinator and --processes, and its own
--process_id.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx
from skimage import data

import jax_dcn
from flax_examples._processes import mesh_of_all_devices, place

STEPS = flags.DEFINE_integer("steps", 200, "Training steps.", lower_bound=1)
BATCH = flags.DEFINE_integer("batch", 16384, "Rays a step, over all devices.", lower_bound=1)
_SIDE, _FEATURES = 64, 8


class Field(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.grid = nnx.Param(jnp.zeros((_SIDE, _SIDE, _FEATURES)))
        self.colour = nnx.Linear(_FEATURES, 3, rngs=rngs)

    def __call__(self, rays: jax.Array) -> jax.Array:
        """Each ray is where it meets the photograph, (y, x) from 0 to 1."""
        return self.colour(jax_dcn.sample_points(self.grid[...], rays * (_SIDE - 1)))


@nnx.jit
def step(field: Field, optimizer: nnx.Optimizer, rays: jax.Array, colours: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda f: jnp.mean((f(rays) - colours) ** 2))(field)
    optimizer.update(field, gradients)
    return loss


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    mesh, photograph = mesh_of_all_devices(BATCH.value), data.astronaut() / np.float32(255)
    field = Field(nnx.Rngs(0))
    optimizer = nnx.Optimizer(field, optax.adam(2e-2), wrt=nnx.Param)
    replicated = jax.tree.map(lambda leaf: place(leaf, mesh), nnx.state((field, optimizer)))
    nnx.update((field, optimizer), replicated)

    for index in range(STEPS.value):
        pixels = np.random.default_rng(index).integers(len(photograph), size=(BATCH.value, 2))
        rays = (pixels / (len(photograph) - 1)).astype(np.float32)
        batch = (place(array, mesh, "batch") for array in (rays, photograph[*pixels.T]))
        # Printing waits for the step. With many steps queued, JAX's CPU devices can deadlock.
        print(f"step {index}: loss {step(field, optimizer, *batch).item():.8f}")


if __name__ == "__main__":
    app.run(main)
