"""A cubic sample as a weighted sum of whole pixels.

GridSample has a cubic mode, but for two axes alone, and TensorRT's parser takes it for nearest.
"""

import dataclasses
import math

from jax_dcn._geometry import cubic_weights
from jax_dcn._static.grid import Level
from jax_dcn._static.sizes import MAX_EXTENT
from jax_dcn._static.term import Term
from jax_dcn.onnx._graph import Tensors


def as_nearest(term: Term, operands: Tensors) -> tuple[Term, Tensors]:
    grid, offsets = term.spec.grid, operands["offsets"]
    rank, front, cells = grid.rank, offsets.shape[:-2], offsets.apply("Floor")
    fractions = abs(offsets).test("Less", MAX_EXTENT).where(offsets - cells, 0)
    weights = offsets.graph.concatenate(cubic_weights(term.spec.interpolation, fractions), -2)
    first, *others = (
        weights.slice(-1, axis, 1).reshape(*front, *(4 if a == axis else 1 for a in range(rank)))
        for axis in range(rank)
    )
    window = dataclasses.replace(
        grid,
        levels=(Level(grid.levels[0].space, 4**rank),),
        taps=(4,) * rank,
        pad_low=tuple(pad + 1 for pad in grid.pad_low),
        dilation=(1,) * rank,
    )
    spec = dataclasses.replace(term.spec, grid=window, interpolation="nearest")
    fields = {"offsets": cells, "mask": math.prod(others, start=first).reshape(*front, 4**rank)}
    return dataclasses.replace(term, spec=spec), operands | fields
