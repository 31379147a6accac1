"""What nvcc makes of the kernels. Needs the toolkit, but no GPU."""

import re
import subprocess

import jax
import pytest

from tests.native import ROOT

pytestmark = pytest.mark.toolchain
SOURCES = ("forward", "backward", "ordered", "separable")


@pytest.mark.parametrize("architecture", [75, 80, 90, 100, 120])
def test_no_local_memory_and_16_byte_accesses(architecture, tmp_path):
    command = ["nvcc", "-std=c++17", "-O3", f"-arch=sm_{architecture}", "-cubin", "--keep"]
    command += ["-Xptxas=-v", f"-I{ROOT / 'xla_ffi'}", "-isystem", jax.ffi.include_dir()]
    sources = [ROOT / f"xla_ffi/cuda/{name}.cu" for name in SOURCES]
    done = subprocess.run([*command, *sources], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    usage = dict(re.findall(r"Function properties for (\w+)\n\s*(.*)", done.stderr))
    # By kernel, dtype, rank and width; the cells; and the kernels of RoIAlign and cubic sampling.
    assert len(usage) == 5 * 4 * 3 * 2 + 2 * 3 + 3 * 4 * 2 * 2
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert {name: line for name, line in usage.items() if line != clean} == {}

    files = [(tmp_path / f"{name}.ptx").read_text() for name in SOURCES]
    entries = [entry for text in files for entry in text.split(".entry ")[1:]]
    vectorised = [entry for entry in entries if re.match(r"\w+Li[123]ELi[248]E", entry)]
    assert len(vectorised) == 5 * 4 * 3
    for entry in vectorised:
        name = entry.partition("(")[0]
        for access in ("ld", "st"):
            assert re.search(rf"{access}\.global(\.nc)?\.(v4\.[ubf]32|v2\.[ubf]64)", entry), name
        if "backward_kernel" in name and "kernelId" not in name:
            vector_atomics = re.search(r"(atom|red)\.[\w.]*v4\.f32", entry)
            assert bool(vector_atomics) == (architecture >= 90), name
