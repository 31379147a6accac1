"""What is particular to jnp on a CPU, such as how it divides a pass among the cores."""

import jax
import numpy as np
import pytest

import jax_dcn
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
    "case",
    [
        Case(channels=256, offset_groups=2, features=3),
        thorough(Case("aggregate", channels=12, offset_groups=12, border="wrap", taps=(2, 1))),
        thorough(Case("sample", channels=48, offset_groups=3, workspace_bytes=50_000)),
        thorough(Warp(channels=192, interpolation="nearest")),
        thorough(Attention(channels=32, queries=60)),
    ],
    ids=str,
)
def test_a_scatter_in_small_pieces_adds_up_to_the_gradient(implementation, monkeypatch, case):
    monkeypatch.setattr(tuning.CpuTuning, "scattered_bytes", 200)
    lowered = _lowered(monkeypatch, case, 16)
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


@pytest.mark.parametrize("border", ["zeros", thorough("open"), thorough("edge"), thorough("wrap")])
def test_a_warp_of_many_channels_keeps_the_rules_for_what_is_not_finite(implementation, border):
    wide = Warp(channels=64, border=border)
    operands = wide.operands()
    operands["offsets"].reshape(-1, 2)[:4] = [[np.nan, 99], [np.inf, 0], [0, -3e38], [0, np.nan]]
    operands["x"][-1, 0, 0] = np.inf
    narrow = operands | {"x": operands["x"][..., :2]}
    warp = jax.jit(wide.function())
    assert_trees_close(warp(operands)[..., :2], warp(narrow))
    assert np.isnan(warp(operands)).all(-1).ravel()[:4].tolist() == [True, False, False, True]


def test_too_many_samples_for_one_output_are_refused(implementation):
    x, box, offsets = np.ones((8, 8, 2)), np.array([[0.0, 0, 5, 5]]), np.zeros((1, 1, 1, 1, 2))
    with pytest.raises(ValueError, match=r"sampling_ratio is 4096.* pass None"):
        jax_dcn.roi_align(x, box, output_size=7, sampling_ratio=4096)
    with pytest.raises(ValueError, match=r"100000000 samples.* several calls"):
        jax_dcn.deform_aggregate(x, offsets, kernel_size=(10000, 10000), padding=4996)
