"""Installs into a new environment and trains a layer there, outside the checkout."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.native import ROOT

pytestmark = pytest.mark.toolchain

HIDDEN = {
    "nvcc": "$^",
    "c++": "nvcc",
    "none": r"nvcc|cc|c89|c99|(.*-)?(c\+\+|g\+\+|gcc|clang(\+\+)?)(-\d+)?",
}

TRAIN = """
import jax, jax.numpy as jnp, jax_dcn, jax_dcn.nnx
from flax import nnx
assert "site-packages" in jax_dcn.__file__
built = [name for name, text in jax_dcn.backend_info().kernels.items() if text.startswith("loaded")]
options = {"implementation": "ffi" if "cpu" in built else None, "rngs": nnx.Rngs(0)}
layer = jax_dcn.nnx.DeformConv(2, 2, (3, 3), **options)
x = jax.random.normal(jax.random.key(0), (8, 8, 2))
graph, state = nnx.split(layer)
step = jax.jit(jax.value_and_grad(lambda state: jnp.mean((nnx.merge(graph, state)(x) - x) ** 2)))
losses = []
for _ in range(30):
    loss, slopes = step(state)
    losses.append(loss)
    state = jax.tree.map(lambda value, slope: value - 0.1 * slope, state, slopes)
assert losses[-1] < losses[0] / 2
if "cuda" in built:
    offsets = jnp.ones((8, 8, 1, 1, 2))
    traced = jax.jit(lambda x: jax_dcn.deform_sample(x, offsets, kernel_size=(1, 1))).trace(x)
    assert "jax_dcn_cuda_sample_v1" in traced.lower(lowering_platforms=("cuda",)).as_text()
print(*built)
"""


def run(*command, cwd, path=None, check=True):
    hidden = ("PYTHONPATH", "CXX", "CC", "CUDACXX", "CUDA_PATH", "JAX_DCN_IMPLEMENTATION")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment["PATH"] = path or environment["PATH"]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def path_with(compilers, folder):
    """A PATH with this machine's programs, less the compilers that should not be there."""
    (folder / "bin").mkdir()
    for directory in reversed(os.environ["PATH"].split(os.pathsep)):
        for program in Path(directory).glob("*"):
            if not re.fullmatch(HIDDEN[compilers], program.name):
                (folder / "bin" / program.name).unlink(missing_ok=True)
                (folder / "bin" / program.name).symlink_to(program.absolute())
    return str(folder / "bin")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    run(folder / "bin/python", "-m", "pip", "install", "--upgrade", "pip", cwd=folder)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


def install_and_train(python, requirement, folder, path):
    run(python, "-m", "pip", "uninstall", "--yes", "jax_dcn", cwd=folder)
    run(python, "-m", "pip", "install", f"jax_dcn[flax] @ {requirement}", cwd=folder, path=path)
    return run(python, "-c", TRAIN, cwd=folder).stdout.split()


@pytest.mark.parametrize(
    ("compilers", "built"), [("none", []), ("c++", ["cpu"]), ("nvcc", ["cpu", "cuda"])]
)
def test_a_wheel_from_the_sdist(python, sdist, tmp_path, compilers, built):
    path = path_with(compilers, tmp_path)
    run(python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path, path=path)
    wheel = next(tmp_path.glob("*.whl"))
    names = zipfile.ZipFile(wheel).namelist()
    assert "jax_dcn/py.typed" in names
    assert all(name.startswith("jax_dcn") for name in names)
    binaries = sorted(name.partition(".")[0] for name in names if name.endswith(".so"))
    assert binaries == [f"jax_dcn/_{platform}_kernels" for platform in built]
    assert install_and_train(python, wheel.as_uri(), tmp_path, path) == built


def test_a_git_url(python, tmp_path):
    path = path_with("c++", tmp_path)
    assert install_and_train(python, f"git+{ROOT.as_uri()}", tmp_path, path) == ["cpu"]


def test_a_missing_toolkit_can_be_made_an_error(python, sdist, tmp_path):
    command = [python, "-m", "pip", "wheel", "--no-deps", "-Ccmake.define.JAX_DCN_CUDA=ON", sdist]
    done = run(*command, cwd=tmp_path, path=path_with("c++", tmp_path), check=False)
    assert done.returncode != 0
    assert "JAX_DCN_CUDA is ON, but no working nvcc" in done.stdout + done.stderr
