"""What is particular to the compiled CPU kernels: instruction sets, threads and allocation."""

import functools
import importlib
import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_dcn
from tests import native
from tests.backends.test_cpu_plans import plans_of
from tests.cases import TOLERANCE, Attention, Boxes, Case, Warp, assert_trees_close, thorough

pytestmark = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="needs a CPU as default")

WIDE = Case(space=(7, 5), dtype="float32", offset_groups=1)
NARROW = WIDE.but(dtype="bfloat16", field_dtype="float32")
# Lines long enough to be taken in vertical strips, of which the last is narrower.
REORDERED = WIDE.but(space=(3, 52), channels=256, offset_groups=2)


@pytest.mark.only("ffi")
@pytest.mark.parametrize(
    "case",
    [
        *(
            WIDE.but(channels=2 * n, offset_groups=2, features=n + 1)
            for n in (1, 3, 4, 8, 16, 32, 47)
        ),
        Boxes(channels=83, dtype="float32", ratio=None),
        Warp(channels=19, dtype="float32", interpolation="cubic"),
        WIDE.but(channels=131, features=147),
        WIDE.but(channels=48, features=36, feature_groups=4, offset_groups=3),
        WIDE.but(channels=37, features=37, feature_groups=37),
        *(WIDE.but(channels=48, features=48, feature_groups=48 // n) for n in (2, 4, 8)),
        WIDE.but(channels=16, features=16, feature_groups=4, offset_groups=8, dtype="float64"),
        WIDE.but(channels=23, features=41, dtype="float64"),
        WIDE.but(operator="aggregate", channels=64, offset_groups=2),
        WIDE.but(operator="sample", space=(21,), taps=(5,), channels=19),
        WIDE.but(space=(3, 2, 3), taps=(3, 3, 2), channels=16),
        WIDE.but(channels=6, border=("reflect", "wrap")),
        WIDE.but(channels=6, border=("edge", "symmetric"), dtype="float64"),
        REORDERED,
        REORDERED.but(space=(5, 99), strides=2, feature_groups=2, workspace_bytes=200_000),
        REORDERED.but(dtype="bfloat16", field_dtype="float32"),
        Attention(channels=2, dtype="float32"),
        Attention(channels=160, dtype="float32"),
        Warp(channels=3, dtype="float32", interpolation="nearest"),
        # With dot products of pairs, and widened for want of them or of even sizes.
        NARROW.but(channels=94, features=70),
        NARROW.but(channels=24, features=12, feature_groups=2, offset_groups=3, batch=3),
        NARROW.but(channels=3, features=4, workspace_bytes=2000),
        NARROW.but(channels=5, features=3, taps=(3, 3)),
        NARROW.but(channels=37, features=37, feature_groups=37),
        NARROW.but(channels=32, features=32, feature_groups=4),
        NARROW.but(operator="aggregate", channels=64, offset_groups=4),
        NARROW.but(operator="sample", channels=3),
    ],
    ids=str,
)
def test_every_instruction_set(implementation, case):
    kernels = importlib.import_module("jax_dcn._cpu_kernels")
    operands, cotangent, train = case.operands(), case.cotangent(), case.trainer()
    if "boxes" not in operands:
        operands["offsets"].flat[:6] = [np.inf, -3e38, 2.0**31, -1, 0, -1e-20]
    expected = case.expected(operands, cotangent)
    try:
        for index in range(len(kernels.variants())):
            kernels.use_variant(index)
            assert_trees_close(train(operands, cotangent), expected, TOLERANCE[case.dtype])
    finally:
        kernels.use_variant(0)
    plans = plans_of(lambda: train(operands, cotangent), 0)
    assert all(plan["reorders_rows"] == (case.channels == REORDERED.channels) for plan in plans)


@pytest.mark.only("ffi")
def test_bfloat16_products_round_their_samples(implementation):
    """This shows that the cases above reach those kernels, or says that they cannot."""
    if not importlib.import_module("jax_dcn._cpu_kernels").reads_bfloat16:
        pytest.skip("NOT RUN: the CPU's bfloat16 kernels, since this processor lacks AVX-512 BF16")
    case = NARROW.but(channels=64)
    rounded, exact = (
        case.trainer(precision=precision)(case.operands(), case.cotangent())["offsets"]
        for precision in ("default", "highest")
    )
    assert 0 < np.abs(rounded - exact).max() < TOLERANCE["bfloat16"] * np.abs(exact).max()


@pytest.mark.only("ffi")
@pytest.mark.parametrize(
    "case",
    [
        WIDE.but(batch=1, space=(70, 90), channels=80, features=70),
        NARROW.but(batch=3, space=(41, 51), channels=96, features=130, offset_groups=3),
        thorough(
            WIDE.but(batch=7, space=(60, 50), channels=160, offset_groups=5, feature_groups=2)
        ),
        thorough(WIDE.but(batch=3, space=(40, 50), channels=300, features=300, feature_groups=300)),
        thorough(
            WIDE.but(operator="aggregate", batch=9, space=(50, 50), channels=128, offset_groups=4)
        ),
        Warp(batch=3, space=(150, 170), channels=3, dtype="float32"),
        WIDE.but(operator="sample", batch=1, space=(60, 60), channels=72),
        thorough(WIDE.but(batch=1, space=(90, 110), channels=7, features=20, offset_groups=7)),
        thorough(Warp(batch=1, space=(300, 310), channels=1, dtype="float32")),
        thorough(Warp(batch=3, space=(70, 50), channels=3, dtype="float32", interpolation="cubic")),
        thorough(Boxes(batch=3, space=(20, 30), channels=80, count=99, ratio=None, moved=False)),
    ],
    ids=str,
)
def test_work_cut_for_many_threads_is_right_and_has_the_same_bits(implementation, case):
    arguments, train = (case.operands(), case.cotangent()), case.trainer()
    found = train(*arguments)
    expected = case.trainer(implementation="jnp")(*arguments)
    assert_trees_close(found, expected, TOLERANCE[case.dtype])
    for _ in range(4):
        jax.tree.map(np.testing.assert_array_equal, train(*arguments), found)


@pytest.mark.only("ffi")
def test_reordered_rows_with_tangents_and_a_shared_image(implementation):
    operands = REORDERED.operands()
    offsets = np.stack([REORDERED.but(seed=seed).operands()["offsets"] for seed in (1, 2)], 1)

    def moved(name):
        def each(x, offsets):
            arrays = {"x": x, "kernel": operands["kernel"], "offsets": offsets}
            return jax.jvp(REORDERED.function(implementation=name), (arrays,), (arrays,))

        return jax.jit(jax.vmap(each, (None, 1)))(operands["x"], offsets)

    assert_trees_close(moved("ffi"), moved("jnp"))
    assert any(plan["reorders_rows"] for plan in plans_of(lambda: moved("ffi"), 0))


@pytest.mark.only("ffi")
def test_the_highest_precision_does_not_round_bfloat16_samples(implementation):
    case = NARROW.but(channels=64)
    found = case.trainer(precision="highest")(case.operands(), case.cotangent())
    expected = case.expected(case.operands(), case.cotangent())
    assert_trees_close(found["offsets"], expected["offsets"], TOLERANCE["float32"])


@pytest.mark.only("ffi")
@pytest.mark.parametrize("groups", [{"feature_groups": 4}, {"offset_groups": 4}], ids=str)
def test_narrow_groups_with_tangents_and_a_nan_pixel(implementation, groups):
    case = WIDE.but(channels=32, features=32, **groups)
    operands = case.operands()
    operands["x"][0, 3, 2, 9] = np.nan

    def moved(name):
        train = functools.partial(case.trainer(implementation=name), cotangent=case.cotangent())
        return jax.jit(lambda arrays: jax.jvp(train, (arrays,), (arrays,)))(operands)

    assert_trees_close(moved("ffi"), moved("jnp"))


@pytest.mark.only("ffi")
@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_the_request_for_huge_pages_ends_with_the_call(implementation, interpolation):
    modes = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not modes.exists() or "[madvise]" not in modes.read_text():
        pytest.skip("NOT RUN: the request for huge pages, which this system does not wait for")
    x, points = np.ones((2, 2, 1024), "float32"), np.zeros((4096, 2), "float32")
    result = jax_dcn.sample_points(x, points, interpolation=interpolation).block_until_ready()
    middle = result.unsafe_buffer_pointer() + result.nbytes // 2
    pattern, maps = r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text()
    (flags,) = (
        flags.split()
        for start, end, flags in re.findall(pattern, maps, re.DOTALL | re.MULTILINE)
        if int(start, 16) <= middle < int(end, 16)
    )
    assert "nh" in flags  # This is left by a request that has been withdrawn.
    assert "hg" not in flags


@pytest.mark.only("ffi")
@pytest.mark.parametrize("options", [{"interpolation": "nearest"}, {"border": "wrap"}], ids=str)
def test_a_few_points_do_not_copy_a_bfloat16_volume_of_one_channel(implementation, options):
    x, points = jax.ShapeDtypeStruct((400, 400, 400, 1), "bfloat16"), np.zeros((24, 3), "float32")
    program = jax.jit(functools.partial(jax_dcn.sample_points, **options)).lower(x, points)
    assert program.compile().memory_analysis().temp_size_in_bytes < 1 << 20


STRESS = """
import concurrent.futures, jax
from tests.cases import Case, assert_trees_close
case = Case(space=(40, 40), channels=32, features=32, dtype="float32")
arguments, train = (case.operands(), case.cotangent()), case.trainer(implementation="ffi")
expected = case.trainer(implementation="jnp")(*arguments)
# Independent calls in one program run at once, on the very pool that their tasks go to.
several = jax.jit(lambda o, c: [train(o, c + 0 * o["x"].ravel()[i]) for i in range(4)])
def work(index):
    device = jax.devices()[index % jax.device_count()]
    for found in several(*jax.device_put(arguments, device)):
        assert_trees_close(found, expected)
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    print(len(list(pool.map(work, range(40)))))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "devices"), [(1, 1), (1, 4), (None, 4)])
def test_stress_finishes(cores, devices):
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    pin = f"import os; os.sched_setaffinity(0, {allowed})"
    done = native.python(pin + STRESS, JAX_NUM_CPU_DEVICES=str(devices))
    assert done.stdout.strip() == "40", done.stderr


def test_a_failed_allocation_is_an_error():
    done = native.python("""
import resource, jax, jax.numpy as jnp, jax_dcn
x, offsets = jnp.ones((1, 8192, 16384)), jnp.zeros((1, 1, 1, 1))  # The kernel gets packed.
sample = jax.jit(lambda k: jax_dcn.deform_conv(k[0, :1, :8192], k, offsets, implementation="ffi"))
sample(x).block_until_ready()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, -1))
try:
    sample(x).block_until_ready()
except Exception as error:
    print(error)
""")
    assert done.returncode == 0, done.stderr
    assert "jax_dcn: out of memory" in done.stdout
