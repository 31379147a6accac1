"""Counts what the TPU compiler makes of a program. Needs `jax[tpu]`, but no TPU."""

import collections
import dataclasses
import functools
import math
import re

import jax
from jax.experimental import topologies

from benchmarks import workloads
from tests.compile import hlo, programs

TOPOLOGIES = {"v5e": "v5e:2x2", "v6e": "v6e:2x2"}


@functools.cache
def chips(kind, count):
    devices = topologies.get_topology_desc(TOPOLOGIES[kind], "tpu").devices
    return jax.sharding.Mesh(devices[:count], ("batch",))


@dataclasses.dataclass(frozen=True)
class Counts:
    """Of one run on one chip, with each loop's body counted once for each trip."""

    cycles: int  # The compiler has no estimate for gathers, scatters, sorts and reshapes.
    gathered: int
    scattered: int


def _trips(condition):
    """JAX's loops count from zero up to a constant."""
    (limit,) = re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)
    assert "direction=LT" in condition
    return int(limit)


def _rows(instruction):
    """The indices of a gather or a scatter, which each name one row."""
    indices = instruction.operands[1].results[0].shape
    vector = int(re.search(r"index_vector_dim=(\d+)", instruction.attributes)[1])
    return math.prod(size for axis, size in enumerate(indices) if axis != vector)


def count(text):
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)", text, re.MULTILINE))
    instructions = {instruction.name: instruction for instruction in hlo.parse(text)}

    def within(computation):
        total = collections.Counter()
        for name in re.findall(r"^  (?:ROOT )?%(\S+) = ", bodies[computation], re.MULTILINE):
            instruction = instructions[name]
            attributes, inner, times = instruction.attributes, collections.Counter(), 1
            if called := re.search(r"\b(?:body|calls)=%([\w.-]+)", attributes):
                inner = within(called[1])
            if instruction.opcode == "while":
                times = _trips(bodies[re.search(r"condition=%([\w.-]+)", attributes)[1]])
            if cycles := re.search(r'"estimated_cycles":"(\d+)"', attributes):
                inner["cycles"] = int(cycles[1])
            if instruction.opcode in ("gather", "scatter"):
                whole = instruction.results == instruction.operands[0].results
                kind = "reorder" if instruction.opcode == "gather" and whole else instruction.opcode
                inner[kind] = _rows(instruction)
            if instruction.opcode == "fusion" and inner["scatter"]:
                del inner["reorder"]  # It reads its updates in sorted order.
            total.update({kind: times * number for kind, number in inner.items()})
        return total

    total = within(re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1])
    return Counts(total["cycles"], total["gather"] + total["reorder"], total["scatter"])


def samples(operator):
    """Of one device. Offsets and a mask may each be shared along an axis of the other."""
    (field,) = (operator.shapes[name] for name in operator.positions if name in operator.shapes)
    return math.prod(map(max, field[:-1], operator.shapes.get("mask", field[:-1])))


def allowed_bytes(operator, compiled):
    """The workspace, and twice the operands and the cotangent or result, in float32."""
    result = jax.tree.leaves(compiled.out_info)[0]
    sizes = map(math.prod, (*operator.shapes.values(), result.sharding.shard_shape(result.shape)))
    return (operator.workspace_bytes or programs.DEFAULT_WORKSPACE["tpu"]) + 2 * 4 * sum(sizes)


# The rows of `programs.OPERATORS` that have a target for their rows gathered and scattered.
LAYERS = [layer.name for layer in workloads.LAYERS]
COUNTED = [
    *LAYERS,
    *(f"aggregate_{stage.name}" for stage in programs.STAGES),
    *("attention_decoder", "attention_encoder", "warp_features", "warp_colour", "warp_volume"),
]
