"""The table of operators. Every promise in `backends/test_promises.py` is crossed with it.

A row is a `Case`, which draws its inputs and has its oracle. There is a row for each public
operator, and for each option that takes another path through the code.
"""

import math

import jax
import numpy as np
import pytest

from jax_dcn._backends import select
from jax_dcn._backends.kernels.base import Compiled
from tests.cases import (
    Attention,
    Boxes,
    Case,
    Correlation,
    Points,
    Pyramid,
    Splat,
    Transposed,
    Warp,
)

_WINDOW = {"space": (4, 4), "taps": (2, 2), "padding": ((1, 0), (0, 1))}
_POINTS = {"space": (4, 6), "queries": 8}
# With 2 and 4 bins, whole boxes give positions that the oracle and the code round alike.
_BOXES = {"space": (6, 8), "taps": (2, 4), "count": 4}

ROWS = {
    "conv": Case(**_WINDOW, features=4, bias=True),
    "grouped conv": Case(**_WINDOW, features=4, feature_groups=2, border=("wrap", "open")),
    "sample": Case("sample", **_WINDOW, border=("reflect", "edge")),
    "aggregate": Case("aggregate", **_WINDOW | {"space": (8, 4), "strides": (2, 1)}),
    "transposed": Transposed(**_WINDOW, features=4),
    "attention": Attention(queries=8, shapes=((4, 4), (2, 8))),
    "points": Points(**_POINTS),
    "nearest points": Points(**_POINTS, interpolation="nearest", border="symmetric"),
    "B-spline points": Points(**_POINTS, interpolation="bspline", fill=3),
    "warp": Warp(space=(4, 6), channels=2, fill=-2),
    "cubic warp": Warp(space=(4, 6), interpolation="cubic", border=("edge", "wrap")),
    "splat": Splat("warp", space=(4, 6), border="edge"),
    "splat points": Splat(**_POINTS, interpolation="cubic"),
    "correlate": Correlation(**_POINTS, channels=12),
    "dilated correlate": Correlation(**_POINTS, dilation=3, border=("open", "reflect")),
    "boxes": Boxes(**_BOXES),
    "adaptive boxes": Boxes(**_BOXES, ratio=None),
    "pyramid": Pyramid(**_BOXES, ratio=None),
}
# These have no batch axis.
SHARED = ("kernel", "bias")


def each_row(*names, marks=()):
    """Parametrises `case` over the named rows, or over all."""
    rows = [pytest.param(ROWS[name], id=name, marks=marks) for name in names or ROWS]
    return pytest.mark.parametrize("case", rows)


def _is_left_to_jnp(problem, implementation):
    """Whether docs/semantics.md lists the call among those that the kernels need not take."""
    moves = sum(not {"offsets", "boxes"}.isdisjoint(tangents) for tangents in problem.directions)
    if moves > (0 if problem.spec.is_separable else 1):
        return True
    is_half = problem.operands["x"].dtype.itemsize == 2
    might_convert = implementation == "ffi" or problem.has_narrow_x
    return might_convert and is_half and problem.must_not_copy_x


def check_back_ends(implementation, monkeypatch):
    """A fixture that fails a test which lowered nothing, or ran on a back end not meant for it."""
    choose, chosen = select.choose, []

    def checked(platform, problem):
        chosen.append(backend := choose(platform, problem))
        if implementation in ("jnp", "tpu_host"):
            assert not isinstance(backend, Compiled)
        else:
            assert isinstance(backend, Compiled) or _is_left_to_jnp(problem, implementation)
        return backend

    monkeypatch.setattr(select, "choose", checked)
    yield
    assert chosen


def position_names(operands):
    return [name for name in operands if name in ("offsets", "boxes")]


def draws(case, count=1):
    """Operands with random positions; whole, half and eighth ones; and some far outside."""
    for seed in range(case.seed, case.seed + count):
        operands = case.but(seed=seed).operands()
        yield operands
        # Attention's points and a bin's offsets are shares of a size, and not pixels.
        is_relative = {"offsets": isinstance(case, Attention | Boxes), "boxes": False}
        for step in (1, 1 / 2):
            steps = {name: step / 8**relative for name, relative in is_relative.items()}
            yield operands | {
                name: np.round(operands[name] / steps[name]) * steps[name]
                for name in position_names(operands)
            }
        # The oracle visits every sample of an adaptive bin, so the boxes keep their size.
        offsets, random = operands["offsets"].copy(), np.random.default_rng(seed)
        far = random.random(offsets.shape) < 0.2
        offsets[far] = random.choice([-1000.25, -40, 37, 512.5], far.sum())
        yield operands | {"offsets": offsets}


def sized(case, *, side, channels, rows=None, positions=None, **changes):
    """The row on images of `rows` x `side`, with a position for each pixel or only so many."""
    rows = rows or side
    changes |= {"space": (rows, side), "channels": channels, "seed": None}
    changes |= {"offset_groups": min(channels, 2), "features": channels}
    changes["feature_groups"] = min(case.feature_groups, channels)
    count = positions or rows * side
    if isinstance(case, Attention):
        changes["shapes"] = ((rows, side), (-(-rows // 2), side // 2))
    if isinstance(case, Boxes):
        return case.but(count=-(-count // math.prod(case.taps)), **changes)
    if isinstance(case, Points):
        return case.but(queries=count, **changes)
    return case.but(strides=math.isqrt(rows * side // count), **changes)


def shapes_of(case, mixed=False):
    """The operands and the cotangent, without their values.

    If `mixed`, all but x are float32, and so is the result of a row that has a kernel or queries.
    """
    arrays = case.operands(), case.cotangent()
    if mixed:
        wide = case.but(dtype="float32")
        is_promoted = not {"kernel", "queries"}.isdisjoint(arrays[0])
        arrays = (
            wide.operands() | {"x": arrays[0]["x"]},
            (wide if is_promoted else case).cotangent(),
        )
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
