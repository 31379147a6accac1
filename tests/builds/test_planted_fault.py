"""The sanitized host build must notice a wrong index in a CUDA kernel."""

import shutil

import pytest

from tests import native

pytestmark = pytest.mark.sanitize

RUN = """
import jax
from tests import native
from tests.cases import Case
native.install()
case = Case("sample", batch=1, space=(8, 8), channels=16, dtype="float32")
operands = case.operands()
jax.jit(case.function(implementation="cuda_host"))(operands).block_until_ready()
"""


def test_a_corner_one_past_the_image_is_caught(tmp_path):
    assert native.python(RUN).returncode == 0

    source = shutil.copytree(native.ROOT / "xla_ffi", tmp_path / "xla_ffi")
    header = source / "cuda" / "sample.cuh"
    right, wrong = "uint32_t(cell + 1) < size", "uint32_t(cell + 1) <= size"
    assert header.read_text().count(right) == 1
    header.write_text(header.read_text().replace(right, wrong))
    native.build(source, tmp_path / "build", cpu=False)

    done = native.python(RUN, JAX_DCN_TEST_BUILD=str(tmp_path / "build"))
    assert done.returncode != 0
    assert "AddressSanitizer" in done.stderr
    assert "columns_kernel" in done.stderr
