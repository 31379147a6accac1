"""What XLA's GPU compiler makes of our programs. Needs `jax[cuda13]` and the kernels, but no card.

`make test-compile` runs this. A program's faults are all listed, since each takes a compilation.
"""

import collections
import dataclasses
import functools
import math
import re
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType

from tests.compile import hlo, programs

MIB = 1 << 20
SMALL = MIB // 16  # Filling or moving less is not worth avoiding, as in a short last tile.
KERNELS = {
    "forward": {"sample"},
    "training": {"sample", "backward"},
    "reproducible": {"sample", "backward", "cells", "gather"},
}

# Falling back to jnp is a warning that says why.
pytestmark = pytest.mark.filterwarnings("error:jax_dcn:RuntimeWarning")


@functools.cache
def h100s(count):
    description = Path(__file__).with_name("h100.txtpb").read_text()
    target = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return jax.sharding.Mesh(target.devices, ("batch",))


@pytest.fixture(params=[1, 4], ids=["1card", "4cards"])
def mesh(request):
    return h100s(request.param)


def kernel_calls(instructions):
    calls = collections.defaultdict(list)
    for instruction in instructions:
        if found := re.fullmatch(r"jax_dcn_cuda_([a-z]+)_v\d+", instruction.target):
            calls[found[1]].append(instruction)
    return calls


def column_tiles(instructions):
    """The results that our calls name "columns". Their cotangents are of the same sizes."""
    tiles = []
    for calls in kernel_calls(instructions).values():
        for call in calls:
            names = re.findall(r"\w+", re.search(r'\bresults = \\?"(.*?)\\?"', call.attributes)[1])
            tiles += [a for n, a in zip(names, call.results, strict=True) if n == "columns"]
    return tiles


def common_faults(instructions, mode):
    exchanges = hlo.named(instructions, "all-gather", "all-to-all", "collective-permute")
    # The forward pass has one of these two calls.
    used = {"sample" if name == "convolve" else name for name in kernel_calls(instructions)}
    return {
        "kernels that are not used": KERNELS[mode] - used,
        "exchanges between cards": exchanges,
    }


def column_moves(instructions):
    sizes = {tile.size for tile in column_tiles(instructions) if tile.bytes > SMALL}
    return [move for move in hlo.moves(instructions) if move.operands[0].results[0].size in sizes]


def assert_none(faults):
    found = [f"{name}: {fault}" for name, fault in faults.items() if fault]
    if found:
        pytest.fail("\n".join(found), pytrace=False)


@pytest.mark.parametrize("mode", programs.MODES)
@pytest.mark.parametrize("name", programs.OPERATORS)
def test_operator(name, mode, mesh):
    operator = programs.OPERATORS[name]
    compiled = operator.lower(mode, mesh).compile()
    instructions = hlo.parse(compiled.as_text())
    faults = common_faults(instructions, mode)
    if operator.interpolation == "nearest" and mode == "reproducible":
        faults["kernels that are not used"] -= {"backward"}  # Only x has a gradient to compute.
    if operator.scatters and mode == "forward":
        faults["kernels that are not used"] = {"backward"} - set(kernel_calls(instructions))
    if operator.separable_call:
        faults["kernels that are not used"] = {operator.separable_call} - set(
            kernel_calls(instructions)
        )
    # Their kernels add with atomics, so their reproducible gradients run on jnp.
    on_jnp = operator.separable_call and mode == "reproducible"
    if not on_jnp:
        faults["sampling by XLA"] = hlo.named(instructions, "gather", "scatter")
    if mode == "forward" and "convolve" in kernel_calls(instructions):
        faults["a loop or a product beside the kernel"] = hlo.named(instructions, "while", "dot")
    elif operator.has_columns:
        faults["no tile of columns to look at"] = not column_tiles(instructions)
        faults["moved columns"] = column_moves(instructions)

    # Only the gradients that are added to start from zeros.
    sums = operator.constant_bytes + (0 if mode == "forward" else operator.summed_bytes)
    fills = [array for array in hlo.fills(instructions) if array.bytes > SMALL]
    # The points of nearest sampling have a gradient of zeros.
    if (
        not on_jnp
        and operator.interpolation != "nearest"
        and sum(array.bytes for array in fills) > sums
    ):
        faults["filled, then overwritten"] = f"{fills}, where only {sums} bytes are added to"

    allowed = (operator.workspace_bytes or programs.DEFAULT_WORKSPACE["gpu"]) + sums + 8 * MIB
    held = compiled.memory_analysis().temp_size_in_bytes
    if held > allowed:
        faults["temporaries"] = f"{held / MIB:.1f} MiB, of {allowed / MIB:.1f} allowed"
    assert_none(faults)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("name", programs.DATA_PARALLEL)
def test_each_of_four_cards_holds_what_it_would_alone(name, kind):
    def temporaries(count):
        mesh = jax.sharding.Mesh(h100s(count).devices, "batch", (kind,))
        compiled = programs.DATA_PARALLEL[name].lower("training", mesh).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(4) <= 1.1 * temporaries(1)


def test_a_sharded_kernel_is_gathered_once_and_its_gradient_is_scattered():
    mesh = jax.sharding.Mesh(h100s(4).devices, "all", (AxisType.Explicit,))
    operator = programs.conv(dataclasses.replace(programs.C4, batch=4))
    axes = dict.fromkeys(("x", "offsets", "mask", "result"), 0) | {"kernel": 3}
    instructions = hlo.parse(programs.lower_sharded(operator, axes, mesh).compile().as_text())
    collectives = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all")
    assert [len(hlo.named(instructions, name)) for name in collectives] == [1, 1, 0, 0]


@pytest.mark.parametrize("name", programs.SHARDED)
def test_other_axes_than_the_batch_stay_sharded(name):
    """Each of four cards must keep the memory bound for its own shards, and gather nothing."""
    operator, axes, kind = programs.SHARDED[name]
    mesh = jax.sharding.Mesh(h100s(4).devices, "all", (kind,))
    together = programs.lower_sharded(operator, axes, mesh).compile()
    instructions = hlo.parse(together.as_text())
    faults = common_faults(instructions, "training")
    if operator.separable_call:
        faults["kernels that are not used"] = operator.separable_call not in kernel_calls(
            instructions
        )
    own = sum(
        math.prod(a.sharding.shard_shape(a.shape)) for a in programs.placed(operator, axes, mesh)
    )
    held = together.memory_analysis().temp_size_in_bytes
    faults["temporaries"] = held > programs.DEFAULT_WORKSPACE["gpu"] + 2 * 4 * own and held
    assert_none(faults)


@pytest.mark.parametrize("mode", ["forward", "training"])
@pytest.mark.parametrize("name", programs.BLOCKS)
def test_block(name, mode, mesh):
    kind, stage = programs.BLOCKS[name]
    instructions = hlo.parse(programs.lower_block(kind, stage, mode, mesh).compile().as_text())
    samples = stage.batch * stage.out[0] * stage.out[1] * stage.offset_groups * 9
    reorderings = [
        instruction
        for instruction in hlo.named(instructions, "gather", "scatter")
        if any(a.size >= samples for i in (instruction, *instruction.operands) for a in i.results)
    ]
    assert_none(common_faults(instructions, mode) | {"reordered offsets": reorderings})


@pytest.mark.parametrize("name", programs.EXAMPLES)
def test_example(name, mesh):
    lower, layers = programs.EXAMPLES[name]
    instructions = hlo.parse(lower(mesh).compile().as_text())
    assert_none(common_faults(instructions, "training"))
    assert len(kernel_calls(instructions)["backward"]) >= layers


def test_a_training_step_is_one_command_buffer(tmp_path):
    lowered = programs.OPERATORS[programs.C4.name].lower("training", h100s(1))
    lowered.compile(compiler_options={"xla_dump_to": str(tmp_path)})
    (dump,) = tmp_path.glob("*.thunk_sequence_after_thunk_passes.txt")
    # The launches in a command buffer are indented.
    assert re.findall(r"(?m)^\d+: (\w+)", dump.read_text()) == ["kCommandBuffer"]
    assert "kCustomCall" in dump.read_text()


def test_the_faults_are_seen_where_they_are_planted():
    def wasteful(x, rows):
        zeros = jax.lax.optimization_barrier(jax.numpy.zeros((3, 1 << 16), x.dtype))
        whole = jax.lax.with_sharding_constraint(x, jax.NamedSharding(h100s(4), jax.P()))
        return (
            x.swapaxes(1, 2),
            jax.numpy.pad(x, ((0, 0), (0, 1), (0, 0))),
            zeros,
            whole,
            x[:, rows],
        )

    x = programs.batched(h100s(4), (1, 512, 256), "float32")
    rows = programs.shared(h100s(4), (7,), "int32")
    instructions = hlo.parse(jax.jit(wasteful).lower(x, rows).compile().as_text())
    moved = {m.opcode for m in hlo.moves(instructions) if m.operands[0].results[0].size == 1 << 17}
    assert moved >= {"pad", "transpose"}
    assert [array.shape for array in hlo.fills(instructions) if array.shape] == [(3, 1 << 16)]
    assert hlo.named(instructions, "gather")
    assert all(common_faults(instructions, "forward").values())
