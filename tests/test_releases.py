"""What users wrote and stored against a release keeps working (see data/record_release.py)."""

import inspect
import json
import pkgutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx, traverse_util

import jax_dcn.linen
import jax_dcn.nnx
from tests.cases import assert_close, assert_trees_close
from tests.data.record_release import (
    CASES,
    LAYERS,
    SIGNATURES,
    along_itself,
    call_arguments,
    program_arguments,
)

RELEASES = Path(__file__).parent / "data" / "releases"
ON_A_CPU = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="exported for a CPU")


def stored_layers(release):
    with np.load(RELEASES / release / "layers.npz") as file:
        return traverse_util.unflatten_dict(dict(file), sep="/")


def stored_program(path):
    return jax.export.deserialize(bytearray((RELEASES / f"{path}.export").read_bytes()))


TREES = [(path.name, name) for path in sorted(RELEASES.iterdir()) for name in stored_layers(path)]
PROGRAMS = sorted(
    (path.parent.name, path.name.split(".")[0]) for path in RELEASES.glob("*/*.ffi.export")
)


def test_every_call_of_the_last_release_still_binds_and_has_its_defaults():
    for name, parameters in json.loads(SIGNATURES.read_text()).items():
        signature = inspect.signature(pkgutil.resolve_name(name))
        defaults = {n: default for n, kind, default in parameters if "VAR" not in kind}
        positional = [n for n, kind, _ in parameters if kind.startswith("POSITIONAL")]
        # Each argument's value is its name, which shows where it arrives.
        keywords = {n: n for n in defaults if n not in positional}
        assert signature.bind(*positional, **keywords).arguments == {n: n for n in defaults}, name
        shortest = signature.bind(**{n: n for n in defaults if defaults[n] == "required"})
        shortest.apply_defaults()
        for n, default in defaults.items():
            if default not in ("required", "object"):
                assert repr(shortest.arguments[n]) == default, (name, n)


@pytest.mark.parametrize(("release", "name"), TREES)
def test_a_stored_parameter_tree_gives_its_output(release, name):
    stored, kind = stored_layers(release)[name], name.split()[0]
    arguments = call_arguments(name, stored["x"])
    linen = getattr(jax_dcn.linen, kind)(4, **LAYERS[name])
    found = jax.jit(lambda params: linen.apply({"params": params}, *arguments))(stored["params"])
    assert_close(found, stored["y"])

    sizes = (4, 4) if kind.startswith("DeformConv") else (4,)
    make = getattr(jax_dcn.nnx, kind)
    graph, state = nnx.split(nnx.eval_shape(lambda: make(*sizes, **LAYERS[name], rngs=nnx.Rngs(0))))
    assert jax.tree.structure(nnx.to_pure_dict(state)) == jax.tree.structure(stored["params"])
    nnx.replace_by_pure_dict(state, stored["params"])
    assert_close(jax.jit(lambda state: nnx.merge(graph, state)(*arguments))(state), stored["y"])


@pytest.mark.only("ffi", "cuda_host")
@ON_A_CPU
@pytest.mark.parametrize(("release", "name"), PROGRAMS)
def test_a_stored_program_gives_the_result_and_the_gradients(implementation, release, name):
    recorded = "reproducible" if name == "tangents" else name
    case, arguments = CASES[recorded], program_arguments(recorded)
    found = stored_program(f"{release}/{name}.{implementation}").call(*arguments)
    if name == "tangents":
        assert_trees_close(found, along_itself(case.trainer(implementation="jnp"))(*arguments))
    else:
        assert_trees_close(found, case.expected(*arguments))
