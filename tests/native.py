"""Accelerators' back ends on the CPU: the CUDA kernels' host build, and the TPU's sampler."""

import copy
import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# The sanitizers with which the compiled modules are built, if any (see `make test-sanitize`).
SANITIZE = os.environ.get("JAX_DCN_TEST_SANITIZE", "")
SANITIZER_FLAGS = f"-O1 -g1 -fsanitize={SANITIZE} -fno-sanitize-recover=all"
_NAME = "-".join(filter(None, ["host", sys.implementation.cache_tag, *SANITIZE.split(",")]))
BUILD = Path(os.environ.get("JAX_DCN_TEST_BUILD", ROOT / "build" / _NAME))


def build(source=ROOT / "xla_ffi", directory=BUILD, cpu=SANITIZE):
    options = {
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_CXX_FLAGS": SANITIZER_FLAGS if SANITIZE else "-O2",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": directory,
        "Python_EXECUTABLE": sys.executable,
        "JAX_DCN_CPU": "ON" if cpu else "OFF",
        "JAX_DCN_CUDA": "OFF",
        # The host build's lanes are fibres, which ThreadSanitizer cannot follow.
        "JAX_DCN_TEST_TARGETS": "" if SANITIZE == "thread" else ROOT / "tests" / "cuda_host",
    }
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    for arguments in (
        ["-S", source, "-B", directory, *(f"-D{name}={value}" for name, value in options.items())],
        ["--build", directory, "--parallel", str(os.cpu_count())],
    ):
        done = subprocess.run(
            ["cmake", *arguments], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"The host build failed:\n{done.stdout}{done.stderr}")


def load(name):
    (path,) = BUILD.glob(f"{name}.*.so")
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _both_stages(library, slot, initialize, execute):
    import jax

    address, join = ctypes.pythonapi.PyCapsule_GetPointer, library.cuda_host_both_stages
    address.restype, address.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    join.restype, join.argtypes = ctypes.CFUNCTYPE(None), [ctypes.c_int, *[ctypes.c_void_p] * 2]
    return jax.ffi.pycapsule(join(slot, address(initialize, None), address(execute, None)))


def use_sanitized_cpu_kernels():
    """Call this first, since importing the package registers whichever CPU kernels it finds."""
    sys.modules["jax_dcn._cpu_kernels"] = load("_cpu_kernels")


@functools.cache
def install():
    from jax_dcn._backends import select
    from jax_dcn._backends.kernels import modules

    module = load("_cuda_host")
    library = ctypes.CDLL(module.__file__)
    module.handlers = {
        name: {"execute": _both_stages(library, slot, **stages)}
        for slot, (name, stages) in enumerate(module.handlers.items())
    }
    modules.register(module, "cpu")
    select.CANDIDATES["cuda_host"] = _on_the_host("cuda")
    return library


def install_tpu_host():
    from jax_dcn._backends import select

    select.CANDIDATES["tpu_host"] = _on_the_host("tpu")


def _on_the_host(platform):
    """The back ends that `platform` has by default, made to run on a CPU."""
    from jax_dcn._backends import select

    found = [
        copy.copy(b) for b in select.CANDIDATES[None] if platform in (b.platforms or [platform])
    ]
    for backend in found:
        backend.platforms, backend.is_loaded = None, lambda platform: True
    found[0].implementation = f"{platform}_host"
    return tuple(found)


def require_kernels(divide_small_calls):
    """Stops with one message, rather than with a failure for each test."""
    import jax_dcn

    info = jax_dcn.backend_info()
    if not (text := info.kernels.get(info.platform, "")).startswith("loaded"):
        raise RuntimeError(f"The tests need the compiled kernels, but {text}")
    if divide_small_calls:
        importlib.import_module("jax_dcn._cpu_kernels").divide_small_calls(True)


def atomic_bytes(run):
    """The bytes that the host build's atomics add in `run()`, and those of the sectors touched."""
    count, counts = install().cuda_host_count_atomics, (ctypes.c_uint64 * 2)()
    count(True, counts)
    run()
    count(False, counts)
    return tuple(counts)


def shuffle_threads(seed):
    """Seed 0 runs the host build's blocks and threads in order; any other shuffles them."""
    install().cuda_host_shuffle(seed)


def python(code, *, timeout=240, **environment):
    """Runs `code` in a new interpreter."""
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
