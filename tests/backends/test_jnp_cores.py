"""How jnp divides a pass among a CPU's cores."""

import jax
import numpy as np
import pytest

from jax_dcn._backends.portable import tuning
from tests.cases import TOLERANCE, Attention, Case, Warp, assert_trees_close, thorough

pytestmark = [
    pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="needs a CPU as default"),
    pytest.mark.only("jnp"),
]


def _lowered(monkeypatch, case, cores):
    monkeypatch.setattr(tuning, "cpu_cores", lambda: cores)
    return case.trainer().lower(case.operands(), case.cotangent())


@pytest.mark.parametrize(
    ("case", "shares"),
    [
        (Case(channels=256, offset_groups=2, features=3), 4),
        thorough(Case("aggregate", channels=12, offset_groups=12, border="wrap", taps=(2, 1)), 6),
        thorough(Case("sample", channels=48, offset_groups=3, workspace_bytes=50_000), 3),
        thorough(Warp(channels=192, interpolation="nearest"), 3),
        thorough(Attention(channels=32, queries=60), 2),
    ],
    ids=str,
)
def test_shares_of_the_channels_add_up_to_the_gradient(implementation, monkeypatch, case, shares):
    monkeypatch.setattr(tuning.CpuTuning, "scattered_bytes", 200)
    lowered = _lowered(monkeypatch, case, 16)
    on_two = _lowered(monkeypatch, case, 2).as_text().count("stablehlo.while")
    assert lowered.as_text().count("stablehlo.while") == on_two + shares - 1

    operands, cotangent, train = case.operands(), case.cotangent(), lowered.compile()
    found = train(operands, cotangent)
    assert_trees_close(found, case.expected(operands, cotangent), TOLERANCE[case.dtype])
    jax.tree.map(np.testing.assert_array_equal, train(operands, cotangent), found)


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["conv", "aggregate"])
def test_tiles_grow_with_the_cores_but_fit_the_workspace(implementation, monkeypatch, operator):
    case = Case(operator, 1, (256, 256), (3, 3), 128, 16, 4, dtype="float32", seed=None)
    sizes = sum(array.nbytes for array in case.operands().values())
    few, many = (_lowered(monkeypatch, case, cores).compile() for cores in (2, 256))
    temporaries = [program.memory_analysis().temp_size_in_bytes for program in (few, many)]
    assert temporaries[0] < temporaries[1] <= (64 << 20) + 2 * sizes


@pytest.mark.slow
def test_xla_does_not_keep_the_loop_over_tiles_on_one_thread(implementation, monkeypatch):
    case = Case("aggregate", 1, (256, 256), (3, 3), 128, dtype="float32", seed=None)
    text = _lowered(monkeypatch, case, 16).compile().as_text()
    assert text[text.index("ENTRY") :].count(" while(") == 2


def test_the_backward_pass_reads_each_corner_once(implementation):
    case = Case("aggregate", channels=32)
    pull = jax.jit(lambda *arrays: case.trainer()(*arrays) | {"result": None})
    assert pull.lower(case.operands(), case.cotangent()).as_text().count('"stablehlo.gather"') == 4
