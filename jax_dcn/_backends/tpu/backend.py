"""The TPU back end, in plain jnp: chooses how to pack x, and takes a slab of images at a time."""

import jax
import jax.numpy as jnp

from jax_dcn._backends.base import Problem
from jax_dcn._backends.portable.backend import Portable
from jax_dcn._backends.tpu.sampler import SlabSampler
from jax_dcn._backends.tpu.slabs import in_slabs
from jax_dcn._backends.tpu.table import LANES, Packing
from jax_dcn._static.roles import Arrays, offset_groups
from jax_dcn._static.sizes import is_static, wide_dtype

# With more pixels than this for each sample, copying them all is not worth the rows it saves.
_MOST_PIXELS_A_SAMPLE = 16


def plan(problem: Problem) -> tuple[Packing, int | None]:
    """The packing with the most corners that the memory bound allows, and the images in a slab.

    None stands for all, as where JAX cannot prove that a slab of symbolic images fits the batch.
    """
    spec, x = problem.spec, problem.operands["x"]
    groups, wide = offset_groups(problem.operands), wide_dtype(x.dtype).itemsize
    width = x.shape[-1] // groups

    def packings(axes: int) -> list[Packing]:
        """Selecting an entry within a row takes work, so rows hold several only to save memory."""
        most = max(1, LANES // (2**axes * width))
        return [Packing(spec, groups, width, axes, slots) for slots in (1, most)]

    def image_bytes(packing: Packing) -> int:
        return packing.image_size * (x.dtype.itemsize + wide * ("x" in problem.wanted))

    smallest = packings(0)[-1]
    can_slice = is_static(x.shape[0]) or is_static(problem.image_positions)
    if not (is_static(x.shape[1]) and can_slice):
        return smallest, None
    sizes = [array.size for array in jax.tree.leaves((problem.operands, problem.cotangent))]
    # A symbolic batch has at least one image.
    sizes = [size if is_static(size) else size // x.shape[0] for size in sizes]
    allowed = spec.budget.for_tpu_table().bytes + wide * sum(filter(is_static, sizes)) * 5 // 4
    samples = problem.image_positions * spec.grid.tap_count
    few = is_static(samples) and samples * _MOST_PIXELS_A_SAMPLE < x.shape[1]
    if few and "x" not in problem.wanted:
        return packings(0)[0], None  # x is read where it lies.
    most_axes = 0 if few or spec.nearest else spec.grid.rank
    candidates = (packing for axes in range(most_axes, -1, -1) for packing in packings(axes))
    packing = next((p for p in candidates if image_bytes(p) <= allowed), smallest)
    return packing, max(1, min(allowed, spec.budget.bytes) // image_bytes(packing))


class TpuPortable(Portable):
    def takes(self, problem: Problem) -> bool:
        return problem.has_floats and not problem.has_narrow_x

    def run_pass(self, problem: Problem) -> Arrays:
        packing, images = plan(problem)
        if images is None:
            return SlabSampler(problem, packing).run()
        return in_slabs(
            problem,
            images,
            lambda slab: SlabSampler(slab, packing).run(),
            lambda shape, dtype: jnp.zeros_like(problem.operands["x"], dtype, shape),
        )
