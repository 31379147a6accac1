"""What the lowering decides by itself: the default workspace, and the names in a profile."""

import re

import jax
import pytest

from tests.cases import Case

MIB = 1 << 20


@pytest.mark.parametrize(
    ("platform", "default", "other"),
    [("cuda", 256, 64), ("rocm", 256, 64), ("cpu", 64, 256), ("tpu", 64, 256)],
)
def test_the_default_workspace_is_larger_on_a_gpu(platform, default, other):
    case = Case(dtype="float32")
    operands = {
        name: jax.ShapeDtypeStruct(
            a.shape if name == "kernel" else (1 << 17, *a.shape[1:]), a.dtype
        )
        for name, a in case.operands().items()
    }
    # On a CPU, jnp's tiles follow the cache and not the workspace.
    implementation = "ffi" if platform == "cpu" else "jnp"

    def program(workspace_bytes):
        function = case.but(workspace_bytes=workspace_bytes).function(implementation=implementation)
        return jax.jit(function).trace(operands).lower(lowering_platforms=(platform,)).as_text()

    assert program(default * MIB) == program(None) != program(other * MIB)


def test_a_profile_names_the_pass_and_the_back_end():
    case = Case(dtype="float32", space=(3, 3), taps=(2, 2))
    function = jax.named_scope("outer")(case.function(implementation="ffi"))

    def derivatives(operands):
        def gradients(some):
            return jax.grad(lambda some: (function(some) ** 2).sum())(some)

        return jax.jvp(gradients, (operands,), (operands,))

    text = jax.jit(derivatives).lower(case.operands()).compile().as_text()
    names = re.findall(r'op_name="([^"]*deform_custom_call)"', text)
    scopes = {re.search(r"outer.*/(\w+)/(\w+)/deform_custom_call", name).groups() for name in names}
    passes = ("forward", "backward", "forward_jvp", "backward_jvp")
    assert scopes == {(name, "ffi_CpuKernels") for name in passes}
