"""What users wrote and stored against a release keeps working (see data/record_release.py)."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx, traverse_util

import jax_dcn.linen
import jax_dcn.nnx
from tests.cases import OUR_CALLS, assert_close, assert_trees_close
from tests.data.record_release import CASES, LAYERS, along_itself, call_arguments

RELEASES = Path(__file__).parent / "data" / "releases"
EACH_RELEASE = pytest.mark.parametrize("release", sorted(path.name for path in RELEASES.iterdir()))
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


# CHANGELOG.md has the upgrade step for each of these.
NOW_REQUIRED = {
    "DeformAttention.from_torch": ["reference_order"],
    "DeformRoIPool.from_torch": ["spatial_scale"],
}
NEW_DEFAULTS = {"mmcv_multi_scale_deformable_attention": {"border": "'zeros'"}}


def documented_calls(release):
    """For each function, the names that could be given by position, and each keyword's default."""
    recorded = json.loads((RELEASES / release / "signatures.json").read_text())
    for name, parameters in recorded.items():
        if name.endswith("(**options)"):
            continue
        hidden = recorded.get(name.replace(".__init__", "(**options)"), []) * ("__init__" in name)
        defaults = {n: default for n, kind, default in hidden + parameters if "VAR" not in kind}
        positional = [n for n, kind, _ in parameters if kind.startswith("POSITIONAL")]
        if ".linen." in name and "__init__" in name:
            # The docs give Linen's layers the arguments of NNX's, whose options are keywords.
            twin = recorded[name.replace("linen", "nnx")]
            by_position = {n for n, kind, _ in twin if kind.startswith("POSITIONAL")}
            positional = [n for n in positional if n in {"features", *by_position}]
        yield name, positional, defaults


@EACH_RELEASE
def test_every_documented_call_still_binds_and_has_its_defaults(release):
    for name, positional, defaults in documented_calls(release):
        function, short = pkgutil.resolve_name(name), name.split(".", 2)[-1]
        signature, added = inspect.signature(function), NOW_REQUIRED.get(short, [])
        # Each argument's value is its name, which shows where it arrives.
        keywords = {n: n for n in (*defaults, *added) if n not in positional}
        arrived = signature.bind(*positional, **keywords).arguments
        assert arrived == {n: n for n in (*defaults, *added)}, name
        required = [n for n, default in defaults.items() if default == "required"]
        shortest = signature.bind(**{n: n for n in (*required, *added)})
        shortest.apply_defaults()
        for n, default in (defaults | NEW_DEFAULTS.get(short, {})).items():
            if default not in ("required", "object") and n not in added:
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
    case = CASES["reproducible" if name == "tangents" else name]
    arguments = case.operands(), case.cotangent()
    found = stored_program(f"{release}/{name}.{implementation}").call(*arguments)
    if name == "tangents":
        assert_trees_close(found, along_itself(case.trainer(implementation="jnp"))(*arguments))
    else:
        assert_trees_close(found, case.expected(*arguments))


def test_the_stored_programs_use_every_call():
    paths = (f"{path.parent.name}/{path.stem}" for path in RELEASES.glob("*/*.export"))
    text = "".join(stored_program(path).mlir_module() for path in paths)
    stored = set(re.findall(r"@(jax_dcn_\w+_v\d+)", text))
    assert stored == {check.is_custom_call() for check in OUR_CALLS}
