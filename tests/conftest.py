import os

import jax
import pytest

from tests import native

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# The tests' time is compilation, which is kept from run to run.
jax.config.update("jax_compilation_cache_dir", str(native.ROOT / "build" / "xla-cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _later_suite(implementation, topic, is_thorough):
    """The marker that keeps a run out of `make test`, if any, for the time it takes to compile."""
    if implementation == "tpu_host":
        return "slow" if topic in ("values", "hard_inputs") and not is_thorough else "thorough"
    if topic in ("sharding", "memory"):
        is_repeated = (implementation, topic) == ("cuda_host", "sharding")
        return "thorough" if is_thorough or is_repeated else "slow"
    if topic == "gpu_kernels":
        return "slow"
    if is_thorough:  # The kernels' programs compile quickly, so CI can afford all of their cases.
        return "thorough" if implementation == "jnp" else "slow"
    # `make test` covers these topics on the CPU kernels.
    slow = ("export", "transformations", "properties", "strict_modes")
    slow += ("correlate",)
    if implementation == "cuda_host":
        slow += ("promises", "family", "roi_align", "splat", "hard_inputs")
    return "slow" if implementation != "ffi" and topic in slow else None


def pytest_addoption(parser):
    parser.addoption(
        "--implementations",
        default="jnp,ffi,cuda_host,tpu_host",
        help="ffi is the compiled kernels of the default device; cuda_host needs that to be a CPU",
    )
    parser.addoption(
        "--unoptimised", action="store_true", help="skip LLVM's optimisations, which take most time"
    )
    parser.addoption(
        "--divide-small-calls", action="store_true", help="give every CPU call all of the threads"
    )


def _implementations(config):
    return config.getoption("implementations").split(",")


def pytest_configure(config):
    jax.config.update("jax_disable_most_optimizations", config.getoption("unoptimised"))
    if config.getoption("collectonly"):  # Listing the tests needs no kernels.
        return
    is_built = "PYTEST_XDIST_WORKER" in os.environ or "JAX_DCN_TEST_BUILD" in os.environ
    if not is_built and (native.SANITIZE or "cuda_host" in _implementations(config)):
        native.build()
    if native.SANITIZE:
        native.use_sanitized_cpu_kernels()
    if "cuda_host" in _implementations(config):
        native.install()
        jax.config.update("jax_platforms", "cpu")
    else:
        # A GPU's default for float32 products is TF32, which no tolerance here allows for.
        jax.config.update("jax_default_matmul_precision", "highest")
    if "tpu_host" in _implementations(config):
        native.install_tpu_host()
    if "ffi" in _implementations(config):
        native.require_kernels(config.getoption("divide_small_calls"))


def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only")
        names = [n for n in _implementations(metafunc.config) if not only or n in only.args]
        metafunc.parametrize("implementation", names, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def is_for_others(item):
        only = item.get_closest_marker("only")
        takes_one = "implementation" in item.fixturenames
        return takes_one and only and set(only.args).isdisjoint(_implementations(config))

    # Pytest would report these as skipped, for their empty set of parameters.
    items[:] = [item for item in items if not is_for_others(item)]
    for item in items:
        if "implementation" in item.fixturenames:
            item.add_marker("numerical")
            if item.get_closest_marker("large"):
                continue
            later = _later_suite(
                item.callspec.params["implementation"],
                item.path.stem.removeprefix("test_"),
                bool(item.get_closest_marker("thorough")),
            )
            if later:
                item.add_marker(later)
            if later == "thorough":  # CI leaves it out, even if its function is marked as slow.
                item.own_markers = [mark for mark in item.own_markers if mark.name != "slow"]


@pytest.fixture
def implementation(request, monkeypatch):
    """Runs a test once for each implementation, which it makes the default."""
    monkeypatch.setenv("JAX_DCN_IMPLEMENTATION", request.param)
    return request.param


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of live executables exhaust a process's memory mappings."""
    yield
    jax.clear_caches()
