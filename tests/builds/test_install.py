"""Installs into a new environment and trains a layer there, outside the checkout.

Each module is compiled once, and the CUDA kernels for one architecture. `make test-compile` builds
them too, with the nvcc that `jax[cuda13]` brings.
"""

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
NO_CPU = "-Ccmake.define.JAX_DCN_CPU=OFF"
# The kernels' code is tested elsewhere, and optimising it takes most of a build.
QUICK = {"CUDAARCHS": "75-virtual", "SKBUILD_CMAKE_BUILD_TYPE": "None"}
# CMake's own trial of nvcc passes, and only our sources fail.
BROKEN_SOURCES = {"NVCC_APPEND_FLAGS": "-Dcuda_versions=+"}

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
    assert "jax_dcn_cuda_sample_v" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert jax_dcn._cuda_kernels.card_error(99)
print(*built)
"""


def path_with(compilers, folder):
    """A PATH with this machine's programs, less the compilers that should not be there."""
    folder.mkdir()
    for directory in reversed(os.environ["PATH"].split(os.pathsep)):
        for program in Path(directory).glob("*"):
            if not re.fullmatch(HIDDEN[compilers], program.name):
                (folder / program.name).unlink(missing_ok=True)
                (folder / program.name).symlink_to(program.absolute())
    return str(folder)


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        self.paths = {compilers: path_with(compilers, folder / compilers) for compilers in HIDDEN}
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
        self.pip("install", "--no-compile", "--upgrade", "pip")

    def python(self, *arguments, compilers="c++", check=True, **variables):
        hidden = r"PYTHONPATH|CXX|CC|CUDACXX|CUDA_PATH|JAX_DCN_.*"
        kept = {name: value for name, value in os.environ.items() if not re.fullmatch(hidden, name)}
        variables = kept | QUICK | {"PATH": self.paths[compilers]} | variables
        done = subprocess.run(
            [self.folder / "venv/bin/python", *arguments],
            cwd=self.folder,
            env={name: value for name, value in variables.items() if value is not None},
            capture_output=True,
            text=True,
        )
        assert bool(done.returncode) != check, done.stdout + done.stderr
        return done.stdout if check else done.stdout + done.stderr

    def pip(self, *arguments, **options):
        return self.python("-m", "pip", *arguments, **options)

    def install(self, uri, *arguments, **options):
        self.pip("uninstall", "--yes", "jax_dcn")
        self.pip("install", f"jax_dcn[flax] @ {uri}", "--no-compile", *arguments, **options)

    def train(self):
        """Returns the platforms that have kernels."""
        return self.python("-c", TRAIN).split()

    def says_of(self, platform):
        return re.search(f"^{platform} kernels: (.*)", self.python("-m", "jax_dcn"), re.M)[1]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("environment"))


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    subprocess.run([sys.executable, "-m", "build", "--sdist", "-o", folder, ROOT], check=True)
    return next(folder.glob("*.tar.gz"))


def install_wheel(environment, sdist, folder, *arguments, **options):
    """Returns the compiled modules in the wheel."""
    environment.pip("wheel", "--no-deps", "-w", folder, sdist, *arguments, **options)
    wheel = next(folder.glob("*.whl"))
    names = zipfile.ZipFile(wheel).namelist()
    assert "jax_dcn/py.typed" in names
    assert all(name.startswith("jax_dcn") for name in names)
    environment.install(wheel.as_uri())
    return sorted(Path(name).name.partition(".")[0] for name in names if name.endswith(".so"))


def test_a_git_url_with_no_compiler(environment):
    environment.install(f"git+{ROOT.as_uri()}", "--no-cache-dir", compilers="none")
    assert environment.train() == []
    assert "no C++ compiler was found" in environment.says_of("cpu")


def test_a_wheel_with_no_nvcc(environment, sdist, tmp_path):
    assert install_wheel(environment, sdist, tmp_path) == ["_cpu_kernels"]
    assert environment.train() == ["cpu"]
    assert "no nvcc was found" in environment.says_of("cuda")


EXACT = """
import sys, numpy as np, jax_dcn
assert sys.float_info.min / 2 > 0
points = np.float32([[np.nan, 1], [np.inf, 1], [0.5, 1]])
found = jax_dcn.sample_points(np.ones((3, 3, 1), np.float32), points, implementation="ffi")
np.testing.assert_array_equal(found.ravel(), [np.nan, 0, 1])
"""


def test_flags_for_fast_maths_change_no_result(environment, sdist, tmp_path):
    flags = {"CXXFLAGS": "-O1 -ffast-math", "LDFLAGS": "-Ofast -funsafe-math-optimizations"}
    assert install_wheel(environment, sdist, tmp_path, **flags) == ["_cpu_kernels"]
    environment.python("-c", EXACT)


def test_a_wheel_with_a_toolkit_on_path(environment, sdist, tmp_path):
    built = install_wheel(environment, sdist, tmp_path, NO_CPU, compilers="nvcc")
    assert built == ["_cuda_kernels"]
    assert environment.train() == ["cuda"]


def test_the_switch_fetches_nvcc_for_the_default_architectures(environment, sdist):
    """Reads the command of a build that stops at its first source."""
    variables = {"JAX_DCN_FETCH_NVCC": "1", "CUDAARCHS": None, **BROKEN_SOURCES}
    said = environment.pip("wheel", "--no-deps", sdist, NO_CPU, check=False, **variables)
    command = re.search(r"nvidia/cu13/bin/nvcc .*\.cu\b", said)[0]
    assert set(re.findall(r"sm_(\d+)", command)) == {"75", "80", "90", "100", "120"}
    assert "[compute_90,sm_90]" in command


def test_a_missing_toolkit_can_be_made_an_error(environment, sdist):
    on = "-Ccmake.define.JAX_DCN_CUDA=ON"
    said = environment.pip("wheel", "--no-deps", on, sdist, check=False)
    assert "JAX_DCN_CUDA is ON, but no nvcc" in said


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CUDAARCHS": "11"}, "Unsupported gpu architecture 'compute_11'"),
        (BROKEN_SOURCES, "error: expected"),
    ],
)
def test_a_toolkit_that_fails_leaves_its_reason(environment, sdist, tmp_path, variables, reason):
    assert not install_wheel(environment, sdist, tmp_path, NO_CPU, compilers="nvcc", **variables)
    assert reason in environment.says_of("cuda")
