"""What each platform lowers to, and what happens when a compiled module is missing or unfit."""

import importlib
import re
import sys
import types
import warnings

import jax
import pytest

import jax_dcn
from jax_dcn._backends import select
from jax_dcn._backends.kernels import modules as _native
from jax_dcn.compat import map_coordinates
from tests import native
from tests.cases import Case

CASE = Case(dtype="float32")


def lowered(platform, case=CASE, **options):
    traced = case.trainer(**options).trace(case.operands(), case.cotangent())
    return traced.lower(lowering_platforms=(platform,)).as_text()


def targets(text):
    return set(re.findall(r"custom_call @(\w+)", text)) - {"AllocateBuffer"}


@pytest.fixture
def modules(monkeypatch):
    """Replaces a compiled module: by None for a missing one, or by the jaxlib it was built for."""

    def replace(platform, version, driver=0):
        module = types.SimpleNamespace(jaxlib_version=version, architectures="test", handlers={})
        module.cuda_versions = lambda: (13, driver)
        monkeypatch.setitem(sys.modules, f"jax_dcn._{platform}_kernels", version and module)

    monkeypatch.delenv("JAX_DCN_IMPLEMENTATION", raising=False)
    monkeypatch.setattr(_native, "_load", _native._load.__wrapped__)
    select.warn_once.cache_clear()
    return replace


def test_cuda_lowers_to_custom_calls(modules):
    modules("cuda", "0.10.2")
    main = {"jax_dcn_cuda_sample_v1", "jax_dcn_cuda_backward_v1"}
    assert targets(lowered("cuda")) == main
    ordered = {"jax_dcn_cuda_cells_v1", "jax_dcn_cuda_gather_v1"}
    assert targets(lowered("cuda", CASE.but(reproducible=True))) == main | ordered
    assert not targets(lowered("cuda", implementation="jnp"))


@pytest.mark.parametrize("platform", ["cpu", "tpu", "rocm"])
def test_other_platforms_lower_to_plain_operations(modules, platform):
    modules("cuda", "0.10.2")
    assert not targets(lowered(platform))


@pytest.mark.parametrize(
    ("platform", "requested", "version", "reason"),
    [
        ("cuda", None, None, "were not built.*nvcc"),
        ("cuda", None, "99.0.0", "built for jaxlib 99.0.0"),
    ],
)
def test_one_warning_and_then_jnp(modules, platform, requested, version, reason):
    modules(platform, version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert not targets(lowered(platform, implementation=requested))
    assert len(caught) == 1
    assert re.search(reason, str(caught[0].message))


def test_a_driver_older_than_the_toolkit(modules):
    modules("cuda", "0.10.2", driver=12)
    with pytest.warns(RuntimeWarning, match="built with CUDA 13, but the driver supports CUDA 12"):
        assert not targets(lowered("cuda"))


@pytest.mark.parametrize(
    ("platform", "version", "cure"),
    [
        ("cpu", None, "C\\+\\+17 compiler.*pip install"),
        ("cpu", "99.0.0", "built for jaxlib 99.0.0"),
        ("cuda", "99.0.0", "built for jaxlib 99.0.0"),
        ("tpu", None, "Use 'jnp'"),
    ],
)
def test_kernels_that_do_not_load_are_an_error_for_ffi_and_jnp_for_auto(
    modules, platform, version, cure
):
    modules(platform, version)
    with pytest.raises(RuntimeError, match=cure):
        lowered(platform, implementation="ffi")
    with warnings.catch_warnings(action="error"):
        assert not targets(lowered(platform, implementation="auto"))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_auto_takes_the_kernels_that_load(modules, platform):
    modules(platform, "0.10.2")
    assert f"jax_dcn_{platform}_backward_v1" in targets(lowered(platform, implementation="auto"))


def test_the_cpu_tile_loop_carries_no_bfloat16():
    """XLA would convert such an array whole for every tile."""
    text = lowered("cpu", Case(dtype="bfloat16", workspace_bytes=1), implementation="jnp")
    loops = [line for line in text.splitlines() if "stablehlo.while" in line]
    assert loops
    assert not any("bf16" in line for line in loops)


def test_precision_is_read_when_the_call_is_traced():
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(CASE.function(implementation="jnp")).trace(CASE.operands())
    assert "HIGHEST" in traced.lower().as_text()
    default = jax.jit(CASE.function(implementation="jnp", precision="default"))
    assert "HIGHEST" not in default.lower(CASE.operands()).as_text()


def test_backend_info(modules, monkeypatch):
    modules("cuda", None)
    info = jax_dcn.backend_info()
    assert (info.platform, info.implementation) == ("cpu", "jnp")
    assert "were not built" in info.kernels["cuda"]
    assert importlib.import_module("jax_dcn._cpu_kernels").variants()[0] in info.kernels["cpu"]
    monkeypatch.setenv("JAX_DCN_IMPLEMENTATION", "ffi")
    assert jax_dcn.backend_info().implementation == "ffi"
    assert jax_dcn.backend_info("auto").implementation == "ffi"
    modules("cpu", "99.0.0")
    assert re.search("uses jnp: .*99.0.0", str(jax_dcn.backend_info("auto")))


def test_one_default_implementation_can_be_entered_twice():
    before, block = jax_dcn.backend_info(), jax_dcn.default_implementation("jnp")
    with block:
        inside = jax_dcn.backend_info()
        with jax_dcn.default_implementation(None):
            with block:
                assert jax_dcn.backend_info() == inside != before
            assert jax_dcn.backend_info() == before
        assert jax_dcn.backend_info() == inside
    assert jax_dcn.backend_info() == before


def test_default_implementation_reaches_stand_ins_and_the_cache_of_jit(monkeypatch):
    @jax.jit
    def sample(x):
        return map_coordinates(x, [x, x], 1)

    def calls():
        return targets(sample.lower(jax.ShapeDtypeStruct((3, 3), "float32")).as_text())

    monkeypatch.setenv("JAX_DCN_IMPLEMENTATION", "jnp")
    assert not calls()
    with jax_dcn.default_implementation("ffi"):
        assert calls()
        with jax_dcn.default_implementation(None):
            assert not calls()
    assert not calls()
    with pytest.raises(ValueError, match="implementation is 'fast'"):
        jax_dcn.default_implementation("fast")


def test_the_command_line_and_a_light_import():
    done = native.python("""
import runpy, sys
runpy.run_module("jax_dcn", run_name="__main__")
assert not {"flax", "matplotlib", "torch"} & set(sys.modules)
""")
    assert done.returncode == 0, done.stderr
    assert "jax_dcn uses" in done.stdout
