"""Temporaries stay within the workspace plus about twice the operands and results."""

import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dcn
from jax_dcn.compat import map_coordinates
from tests import native
from tests.cases import (
    OUR_CALLS,
    Boxes,
    Case,
    Correlation,
    Points,
    Pyramid,
    Splat,
    Transposed,
    Warp,
    thorough,
)
from tests.table import ROWS, SHARED, check_back_ends, each_row, position_names, shapes_of, sized

on_its_back_end = pytest.fixture(check_back_ends)

MIB = 1 << 20
LARGE = Case(batch=1, space=(256, 256), taps=(7, 7), padding=3, channels=64, features=256)
LARGE = LARGE.but(offset_groups=1, dtype="float32")
SMALLER = LARGE.but(space=(96, 96), workspace_bytes=4 * MIB)


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def wide_bytes(tree):
    """Narrower arrays count as float32, in which gradients are summed."""
    return sum(4 * math.prod(array.shape) for array in jax.tree.leaves(tree))


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def bound(function, arguments, workspace=None):
    """An output counts where it is larger than the operands, as per-example gradients are."""
    workspace = workspace or (256 if jax.default_backend() == "gpu" else 64) * MIB  # The defaults.
    largest = max(wide_bytes(arguments), wide_bytes(jax.eval_shape(function, *arguments)))
    return workspace + 2 * largest


def trained(function, *operands):
    """The function of a training step, and its arguments."""

    def step(cotangent, *operands):
        result, pull = jax.vjp(function, *operands)
        return result, pull(cotangent)

    return step, (jax.eval_shape(function, *operands), *operands)


def conv(**options):
    return lambda *arrays: jax_dcn.deform_conv(*arrays, **options)


def aggregate(*taps, **options):
    return lambda *arrays: jax_dcn.deform_aggregate(*arrays, kernel_size=taps, **options)


def attention(value, points, weights):
    return jax_dcn.deform_attention(value, ((80, 80), (40, 40), (20, 20)), points, weights)


# Each makes a function and its arguments, once the implementation is chosen.
HARD = {
    "a shared image": lambda: trained(
        jax.vmap(aggregate(3, 3, strides=64), (None, 0)),
        like(1024, 1024, 32),
        like(32, 16, 16, 1, 9, 2),
    ),
    "many kernels": lambda: trained(
        jax.vmap(conv(), (None, 0, None)),
        like(8, 128, 128, 64),
        like(32, 3, 3, 64, 2),
        like(8, 128, 128, 1, 9, 2),
    ),
    "a flow": lambda: trained(aggregate(15, 15), like(4, 256, 256, 32), like(4, 256, 256, 1, 1, 2)),
    "shared offsets": lambda: trained(
        conv(), like(64, 256, 256, 1), like(3, 3, 1, 1), like(1, 256, 256, 1, 9, 2)
    ),
    "one group of offsets": lambda: trained(
        aggregate(3, 3), like(2, 256, 256, 16), like(2, 256, 256, 1, 9, 2), like(2, 256, 256, 16, 9)
    ),
    "a thin image": lambda: trained(
        aggregate(1, 1, 3), like(1, 1, 1, 100_000, 256), like(1, 1, 1, 100_000, 8, 3, 3)
    ),
    "tiny images": lambda: trained(
        aggregate(1, 1), like(250_000, 2, 2, 64), like(250_000, 2, 2, 2, 1, 2)
    ),
    "attention": lambda: trained(
        attention, like(2, 8400, 256), like(2, 8400, 8, 12, 2), like(2, 8400, 8, 12)
    ),
    "one image for many fields": lambda: trained(
        lambda *arrays: jax_dcn.deform_conv_transpose(*arrays, output_shape=(64, 64)),
        like(1, 64, 64, 512),
        like(1, 1, 1, 512),
        like(128, 64, 64, 1, 1, 2),
    ),
    "shared values": lambda: trained(
        lambda *arrays: jax_dcn.splat_points(*arrays, output_shape=(32, 32)),
        like(1, 100_000, 32),
        like(64, 100_000, 2),
    ),
    "shared queries": lambda: trained(
        lambda *arrays: jax_dcn.correlate(*arrays, window=7),
        like(200, 16, 16, 128),
        like(1, 1024, 128),
        like(200, 1024, 2),
    ),
    "a volume with a cval": lambda: trained(
        lambda x, at: map_coordinates(x, at, 1, cval=1), like(200, 200, 200), like(3, 200, 200, 200)
    ),
    "cubic": lambda: trained(
        lambda x, flow: jax_dcn.warp(x, flow, interpolation="cubic"),
        like(96, 96, 96, 1),
        like(96, 96, 96, 3),
    ),
}
# Too large to run, so only their compiled programs are asked.
HUGE = {
    "many bins": lambda: trained(
        lambda *arrays: jax_dcn.roi_align(*arrays, output_size=28),
        like(16, 256, 256, 1),
        like(16, 2048, 4),
    ),
    "adaptive boxes under vmap": lambda: trained(
        jax.vmap(lambda *arrays: jax_dcn.roi_align(*arrays, output_size=7, sampling_ratio=None)),
        like(16, 200, 304, 256),
        like(16, 512, 4),
    ),
    "a cubic volume under vmap": lambda: trained(
        jax.vmap(lambda x, flow: jax_dcn.warp(x, flow, interpolation="cubic")),
        like(2, 256, 256, 256, 1),
        like(2, 256, 256, 256, 3),
    ),
}


def with_loss(case):
    return lambda operands: jnp.sum(case.apply(operands).astype("float32") ** 2)


# Each takes a row, and gives a function of its operands and its cotangent.
MODES = {
    "forward": lambda case: lambda operands, _: case.apply(operands),
    "training": lambda case: case.trainer(),
    "loss": lambda case: lambda operands, _: jax.value_and_grad(with_loss(case))(operands),
    "jvp": lambda case: lambda operands, _: jax.jvp(case.apply, (operands,), (operands,)),
    "hvp": lambda case: (
        lambda operands, cotangent: jax.jvp(
            lambda some: case.trainer()(some, cotangent), (operands,), (operands,)
        )[1]
    ),
}
IN_CI = {
    ("training", "1 channel", "bfloat16"),
    ("loss", "many samples", "float32"),
    ("jvp", "32 channels", "float32"),
    ("forward", "a short axis", "mixed"),
}
SIZES = {
    "1 channel": {"side": 512, "channels": 1},
    "32 channels": {"side": 128, "channels": 32},
    "many samples": {"side": 32, "channels": 16, "positions": 2**16},
    "a short axis": {"rows": 1, "side": 2**16, "channels": 8},
}


@each_row()
@pytest.mark.parametrize(
    ("mode", "size", "dtype"),
    [
        (pytest.param if chosen in IN_CI else thorough)(*chosen)
        for chosen in itertools.product(MODES, SIZES, ("float32", "bfloat16", "mixed"))
    ],
)
@pytest.mark.only("jnp", "ffi", "cuda_host")
def test_every_row_keeps_the_bound(on_its_back_end, case, mode, size, dtype):
    sizes = dict(SIZES[size])
    if "positions" in sizes and (case.operator == "warp" or not isinstance(case, Points | Boxes)):
        sizes = {"side": 256, "channels": 4}  # It has a position for each pixel at most.
    sizes["dtype"] = dtype.replace("mixed", "bfloat16")
    case = sized(case, **sizes, field_dtype="float32", workspace_bytes=4 * MIB)
    arguments = shapes_of(case, mixed=dtype == "mixed")
    # Tangents count as operands. A loss holds the result and its cotangent, which are its own.
    most = 4 * MIB + (4 if mode in ("jvp", "hvp") else 2) * wide_bytes(arguments)
    most += 2 * wide_bytes(arguments[1]) * (mode == "loss")
    if dtype != "float32" and (isinstance(case, Correlation) or getattr(case, "fill", 0)):
        most += wide_bytes(arguments) // 2  # On a CPU, their blends widen an array once more.
    if isinstance(case, Pyramid):  # The row makes its second map, which is an operand too.
        most += 2 * wide_bytes(arguments[0]["x"]) // 4
    assert temporaries(MODES[mode](case), *arguments) <= most


@pytest.mark.parametrize(
    ("case", "name"),
    [
        pytest.param(case, name, id=f"{row}-{name}")
        for row, case in ROWS.items()
        for name in case.operands()
        if name not in SHARED
    ],
)
@pytest.mark.parametrize("how", ["a size of 1", thorough("vmap")])
@pytest.mark.only("ffi")  # Examples are merged before a back end is chosen.
def test_an_operand_that_examples_share_counts_once(on_its_back_end, case, name, how):
    """The shared operand is made the largest, so that a copy for each example would show."""
    sizes = {"side": 32, "channels": 32 if name in ("x", "queries") else 1, "batch": 256}
    if name == "x":  # Its other operands are then small. An adjoint's x has the positions.
        is_dense = isinstance(case, Splat | Transposed | Warp)
        sizes |= {"positions": 2**12, "side": 8} if case.name == "splat_points" else {}
        sizes |= {} if is_dense else {"positions": 16}
    if (case.name, name) == ("splat", "x"):  # It would copy x if every border were "edge".
        sizes["border"] = ("edge", "zeros")
    case = sized(case, **sizes, dtype="float32", workspace_bytes=MIB)
    if how == "vmap":
        case = case.but(batch=1)
    operands, _ = shapes_of(case)
    if how == "vmap":
        axes = {other: None if other in (name, *SHARED) else 0 for other in operands}
        operands |= {n: like(256, *operands[n].shape) for n in axes if axes[n] == 0}
        function = jax.vmap(case.apply, (axes,))
    else:
        function, operands[name] = case.apply, like(1, *operands[name].shape[1:])
    function, arguments = trained(function, operands)
    most = bound(function, arguments, MIB)
    if isinstance(case, Pyramid):
        most += 2 * wide_bytes(operands["x"]) // 4
    assert temporaries(function, *arguments) <= most


def few_samples(case, channels, dtype):
    """Its result and the positions' gradients, on 256 MiB or more, and their arguments."""
    side = {1: 8192, 32: 2048}[channels]
    stored = dtype.replace("mixed", "bfloat16")
    case = sized(case, side=side, channels=channels, positions=16, batch=1, dtype=stored)

    def step(operands, cotangent):
        found = case.trainer()(operands, cotangent)
        return [found[name] for name in ("result", *position_names(operands))]

    return step, shapes_of(case, mixed=dtype == "mixed")


# The others' results are images, and a pyramid's row makes its second map.
SPARSE = [
    name
    for name, case in ROWS.items()
    if not (isinstance(case, Splat | Transposed | Warp | Pyramid))
]


@each_row(*SPARSE)
@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(1, "float32"), (32, "bfloat16"), thorough(1, "bfloat16"), thorough(32, "float16")],
)
@pytest.mark.only("jnp", "ffi", "cuda_host")
def test_a_few_samples_do_not_copy_a_huge_image(on_its_back_end, case, channels, dtype):
    function, arguments = few_samples(case, channels, dtype)
    assert temporaries(function, *arguments) < MIB


@each_row("conv", "grouped conv", "correlate", "dilated correlate")
@pytest.mark.only("jnp", "ffi")
def test_a_wider_kernel_or_query_does_not_copy_a_huge_image(on_its_back_end, case):
    function, arguments = few_samples(case, 32, "mixed")
    assert temporaries(function, *arguments) < MIB


@pytest.mark.only("jnp", "ffi")
@pytest.mark.parametrize("dtype", ["bfloat16", thorough("float32")])
def test_a_few_boxes_do_not_copy_a_huge_pyramid(implementation, dtype):
    def pool(maps, boxes, levels):
        return jax_dcn.roi_align(maps, boxes, output_size=7, spatial_scale=(1, 0.5), levels=levels)

    maps = [like(side, side, 32, dtype=dtype) for side in (2048, 1024)]
    assert temporaries(pool, maps, like(10, 4), like(10, dtype="int32")) < 4 * MIB


@pytest.mark.only("ffi")
@pytest.mark.parametrize("mode", ["constant", thorough("nearest"), thorough("mirror")])
@pytest.mark.parametrize(
    ("batch", "shape", "copies"),
    # The coefficients have three more on each side of an axis, unless that has a single pixel.
    [(1, (2000, 2000, 3), 7), (1, (1, 2000, 2000), 3), thorough(2000, (8, 8, 8), 16)],
    ids=str,
)
def test_a_spline_through_a_short_axis(on_its_back_end, batch, shape, copies, mode):
    function = jax.vmap(lambda x, at: map_coordinates(x, at, 3, mode, cval=1))
    x = like(batch, *shape)
    assert temporaries(function, x, like(batch, 3, 100)) <= copies * wide_bytes(x)


@pytest.mark.only("jnp")
def test_the_gradient_of_a_spline_through_the_pixels(implementation):
    def loss(x, at):
        return jnp.sum(map_coordinates(x, at, 3, "mirror") ** 2)

    assert temporaries(jax.grad(loss), like(4096, 4096), like(2, 10)) <= 200 * MIB


@pytest.mark.only("jnp", "cuda_host")
@pytest.mark.parametrize(
    "case",
    [
        LARGE,
        thorough(SMALLER),
        SMALLER.but(offset_groups=16, reproducible=True),
        SMALLER.but(feature_groups=4, dtype="bfloat16"),
        thorough(SMALLER.but(feature_groups=64, features=64)),
        thorough(SMALLER.but(operator="aggregate", reproducible=True)),
    ],
    ids=str,
)
def test_temporaries_of_training(implementation, case):
    arguments = case.operands(), case.cotangent()
    held = temporaries(case.trainer(), *arguments)
    assert held <= min(400 * MIB, (case.workspace_bytes or 64 * MIB) + 2 * wide_bytes(arguments))
    assert held < math.prod([*case.out, *case.taps, case.channels]) * 4  # All the columns.


@pytest.mark.parametrize("name", [*HARD, *map(thorough, HUGE)])
def test_shared_operands_and_awkward_images(implementation, name):
    if (implementation, name) == ("tpu_host", "one group of offsets"):
        pytest.skip("the CPU's compiler copies the mask; tests/compile/test_tpu.py asks the TPU's")
    function, arguments = (HARD | HUGE)[name]()
    assert temporaries(function, *arguments) <= bound(function, arguments)


@each_row(marks=pytest.mark.thorough)
@pytest.mark.only("jnp", "cuda_host")
def test_random_shared_axes_keep_the_bound(implementation, case):
    """Under `vmap` over two more axes, inside or outside the gradient."""
    random = np.random.default_rng(list(str(case).encode()))
    case = sized(case, side=48, channels=8, batch=6, dtype="float32", workspace_bytes=4 * MIB)
    operands, result = shapes_of(case)
    inside = random.random() < 0.5
    function = jax.grad(with_loss(case)) if inside else case.apply
    for size in (5, 12):
        chosen = random.permutation([True, *(random.random(len(operands) - 1) < 0.3)])
        mapped = [name for name, is_mapped in zip(operands, chosen, strict=True) if is_mapped]
        function = jax.vmap(function, ({n: 0 if n in mapped else None for n in operands},))
        operands = operands | {name: like(size, *operands[name].shape) for name in mapped}
    function, arguments = (function, [operands]) if inside else trained(function, operands)
    # Inside the gradient, the operator's results are not among the program's own.
    own = 2 * 5 * 12 * wide_bytes(result) * inside
    assert temporaries(function, *arguments) <= bound(function, arguments, 4 * MIB) + own


def test_a_symbolic_batch_of_kernel_gradients(implementation):
    def each(x, kernel, offsets):
        def loss(kernel):
            return jnp.sum(jax_dcn.deform_conv(x, kernel, offsets, workspace_bytes=64 * MIB) ** 2)

        return jax.grad(loss)(kernel)

    def shapes(batch):
        return like(batch, 32, 32, 64), like(3, 3, 64, 64), like(batch, 32, 32, 1, 9, 2)

    function = jax.jit(jax.vmap(each, (0, None, 0)))
    exporter = jax.export.export(function, disabled_checks=OUR_CALLS)
    program = exporter(*shapes(*jax.export.symbolic_shape("batch")))
    assert temporaries(program.call, *shapes(256)) <= temporaries(function, *shapes(256)) + 32 * MIB
    assert temporaries(program.call, *shapes(256)) <= bound(function, shapes(256))


def test_temporaries_of_a_gradient_penalty(implementation):
    def penalty(operands):
        slopes = jax.grad(lambda some: (SMALLER.apply(some) ** 2).sum())
        return (slopes(operands)["x"] ** 2).sum()

    columns = math.prod([*SMALLER.out, *SMALLER.taps, SMALLER.channels]) * 4
    assert temporaries(jax.grad(penalty), SMALLER.operands()) < columns


RESIDENT = """
import json, jax, jax.numpy as jnp
from benchmarks import measure
from tests.backends.test_memory import HARD, LARGE, ROWS, bound, few_samples, wide_bytes
large = lambda: (LARGE.trainer(), (LARGE.operands(), LARGE.cotangent()))
cases = HARD | {"large": large}
found = {}
for name in NAMES:
    row, _, dtype = name.partition(", ")
    function, shapes = few_samples(ROWS[row], 32, dtype) if dtype else cases[name]()
    arguments = jax.tree.map(lambda a: jnp.full(a.shape, 0.5, a.dtype).block_until_ready(), shapes)
    program = jax.jit(function).lower(*shapes).compile()
    results, rise = measure.with_peak_memory(lambda: jax.block_until_ready(program(*arguments)))
    found[name] = (rise * 2**20 - wide_bytes(results), 2**23 if dtype else bound(function, shapes))
    del arguments, results
print(json.dumps(found))
"""


@pytest.mark.only("ffi")
@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="needs a CPU as default")
@pytest.mark.parametrize(
    "names",
    [
        ["a thin image", "points, bfloat16"],
        thorough(
            ["large", *HARD, *(f"{row}, {d}" for row in SPARSE for d in ("bfloat16", "float32"))]
        ),
    ],
    ids=["some", "all"],
)
@pytest.mark.skipif(bool(native.SANITIZE), reason="the sanitizers hold on to memory")
def test_resident_memory_of_the_cpu_kernels(implementation, names):
    """They allocate for themselves, where XLA's analysis does not see it."""
    done = native.python(f"NAMES = {names}{RESIDENT}", MALLOC_MMAP_THRESHOLD_="65536")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert {name: held // MIB for name, (held, most) in found.items() if held > most} == {}
