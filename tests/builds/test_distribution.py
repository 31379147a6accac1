"""The wheel, and each extra on its own, as a user of the newest Python would install them."""

import os
import re
import subprocess
import tomllib
import zipfile

import pytest

import jax_dcn
from tests.builds.test_install import Environment
from tests.commands import documented, typed, with_the_examples
from tests.native import ROOT

pytestmark = pytest.mark.toolchain

NEWEST_PYTHON = os.environ.get("NEWEST_PYTHON", "python3")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def first_example(page, word):
    """The page's code, up to the first block that has `word`."""
    blocks = re.findall(r"^```py(?:thon)?\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    return "\n".join(blocks[: 1 + next(i for i, block in enumerate(blocks) if word in block)])


EXAMPLES = {
    "flax": ["-c", first_example("README.md", "flax")],
    "plot": ["-c", first_example("docs/seeing.md", "plot.")],
    "onnx": ["-c", first_example("docs/deployment.md", "onnx")],
    "torchax": ["-c", first_example("docs/torchax.md", "register")],
    "examples": ["-m", "flax_examples.stereo", "--steps=10"],
}


def test_every_extra_for_users_has_an_example():
    assert set(PROJECT["optional-dependencies"]) - {"test", "dev", "docs"} == set(EXAMPLES)


@pytest.mark.parametrize("extra", EXAMPLES)
def test_an_extra_alone_runs_its_first_example(extra, tmp_path):
    environment = Environment(tmp_path, NEWEST_PYTHON)
    environment.pip("install", "--no-compile", "-Cwheel.cmake=false", f"{ROOT}[{extra}]")
    with_the_examples(tmp_path)
    environment.python(*EXAMPLES[extra])


def test_the_wheel_runs_on_the_oldest_and_the_newest_jax_with_no_compiler(tmp_path):
    environment = Environment(tmp_path, NEWEST_PYTHON)
    typed(documented("docs/install.md", "make wheel"), ROOT, tmp_path / "venv/bin/python")
    (wheel,) = (ROOT / "dist").glob("*.whl")
    assert wheel.name.startswith(f"jax_dcn-{jax_dcn.__version__}-")
    assert "manylinux_2_17" in wheel.name
    # auditwheel would have copied in any library that the modules need and a system may lack.
    libraries = [n.partition(".")[0] for n in zipfile.ZipFile(wheel).namelist() if ".so" in n]
    assert sorted(libraries) == ["jax_dcn/_cpu_kernels", "jax_dcn/_cuda_kernels"]

    oldest = PROJECT["dependencies"][0].replace(">=", "==")
    for jax in (oldest, "jax"):
        environment.pip("install", "--no-compile", "--upgrade", wheel, jax, compilers="none")
        report = environment.python("-m", "jax_dcn", "--check", compilers="none")
        assert "cuda kernels: loaded" in report
        print(report)


def test_the_install_on_a_python_that_the_oldest_jax_lacks(tmp_path):
    conda = ["micromamba", "create", "-qyp", tmp_path / "conda", "-c", "conda-forge", "python=3.15"]
    subprocess.run(conda, check=True)
    environment = Environment(tmp_path, tmp_path / "conda/bin/python")
    shell = ROOT, tmp_path / "venv/bin/python", environment.paths["c++"]
    assert "cpu kernels: loaded" in typed(documented("docs/install.md", "pip install"), *shell)
    assert environment.train() == ["cpu"]
    assert "hides the jax_dcn" in typed("python -m jax_dcn 2>&1", *shell).splitlines()[0]
