"""The floating-point operations of a `Term`."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from jax_dcn._static.roles import kind, traits
from jax_dcn._static.spec import INTERPOLATIONS
from jax_dcn._static.term import Term


def term_flops(term: Term, avals: Sequence[Any]) -> int:
    """Counts two operations for each multiply-add on a channel, and none for locating samples."""
    spec, (operands, *factors) = term.spec, term.unflatten(avals)
    samples = term.position_count(avals) * spec.position_samples * operands["x"].shape[-1]
    # On each axis a sample reads n pixels, whose weights are polynomials of degree n - 1.
    pixels = INTERPOLATIONS[spec.interpolation]
    blend = 2 * samples * pixels**spec.grid.rank
    product = 0
    if "kernel" in operands:
        product = 2 * samples * operands["kernel"].shape[-1] // spec.feature_groups

    def one_pass(wanted: set[str]) -> int:
        # The corners' products with the cotangent serve both the offsets and the mask.
        blends = ({"result"}, {"kernel"}, {"x"}, {"offsets", "mask"})
        products = ({"result"}, {"kernel"}, {"x", "offsets", "mask"})
        return sum(
            cost * sum(bool(wanted & roles) for roles in uses)
            for cost, uses in ((blend, blends), (product, products))
        )

    def kinds(roles: Iterable[str]) -> set[str]:
        return {"offsets" if traits(role).moves_samples else kind(role) for role in roles}

    # A derivative is a sum of passes: one for each way to pick an operand from every direction.
    # `left` counts how often each operand can still be differentiated before the result is zero.
    # That is once for a linear operand, and up to the degree of the weights for the offsets.
    total = 0
    for moved in itertools.product(*(kinds(some) for some in factors if "result" not in some)):
        left = {role: 1 - moved.count(role) for role in kinds((*operands, "result"))}
        left["offsets"] += spec.grid.rank * max(1, pixels - 1) - 1
        if min(left.values()) >= 0:
            total += one_pass({role for role in kinds(term.output_roles) if left[role]})
    return total
