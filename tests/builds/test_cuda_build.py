"""What nvcc makes of the kernels. Needs the toolkit, but no GPU."""

import re
import subprocess

import jax
import pytest

from tests.native import ROOT

pytestmark = pytest.mark.toolchain
SOURCES = ("forward", "backward", "convolve", "ordered", "separable")
# On an H100, kernels that spill a few registers were faster than with fewer threads and no spills.
MAY_SPILL = ("convolve_kernel", "columns_kernel", "sums_kernel", "scatter_kernel")
MOST_STACK_BYTES = 96


@pytest.mark.parametrize("architecture", [75, 80, 90, 100, 120])
def test_few_spills_and_16_byte_accesses(architecture, tmp_path):
    command = ["nvcc", "-std=c++17", "-O3", f"-arch=sm_{architecture}", "-cubin", "--keep"]
    command += ["-Xptxas=-v", f"-I{ROOT / 'xla_ffi'}", "-isystem", jax.ffi.include_dir()]
    sources = [ROOT / f"xla_ffi/cuda/{name}.cu" for name in SOURCES]
    done = subprocess.run([*command, *sources], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    stacks = dict(re.findall(r"properties for (\w+_kernel\w+)\n\s*(\d+) bytes stack", done.stderr))
    assert {name for kind in MAY_SPILL for name in stacks if kind in name} < set(stacks)
    for name, stack in stacks.items():
        assert int(stack) <= MOST_STACK_BYTES * any(kind in name for kind in MAY_SPILL), name

    files = [(tmp_path / f"{name}.ptx").read_text() for name in SOURCES]
    entries = [entry for text in files for entry in text.split(".entry ")[1:]]

    def kernels(pattern, count):
        found = [entry for entry in entries if re.match(rf"\w+{pattern}", entry)]
        assert len(found) == count, pattern
        return found

    # A kernel's name holds its dtype, its rank, and the channels that a lane moves.
    full = r"I(fLi\dELi4|6__halfLi\dELi8|13__nv_bfloat16Li\dELi8)E"
    for entry in kernels(f"(columns|sums|sum_gradients|spans|gather)_kernel{full}", 3 * (12 + 9)):
        assert re.search(r"ld\.global(\.nc)?\.(v4\.[ubf]32|v2\.[ubf]64)", entry), entry[:200]
    for entry in kernels(r"scatter_kernel\w+Li\dELi4E", 3 * 4):
        assert bool(re.search(r"\b(atom|red)\.[\w.]*v4\.f32", entry)) == (architecture >= 90)
    for entry in kernels("convolve_kernel", 3 * 3 * 2):
        assert ("mma.sync" in entry) == ("cp.async" in entry) == (architecture >= 80)
