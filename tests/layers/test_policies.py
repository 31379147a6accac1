"""`results_saveable` and `export_checks`, on every layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_dcn
from jax_dcn._backends.kernels import modules
from tests.cases import thorough
from tests.layer_helpers import (
    OPTIONS,
    assert_close,
    inputs_of,
    one_implementation,  # noqa: F401
    twins,
)


def as_function(name, dtype=np.float32, **options):
    graph, state = nnx.split(twins(name, **options)[0])
    return (lambda state: nnx.merge(graph, state)(*inputs_of(name, dtype))), state


@pytest.mark.parametrize("dtype", [jnp.bfloat16, thorough(np.float32)])
@pytest.mark.parametrize("name", OPTIONS)
def test_results_saveable_leaves_no_operator_or_product_to_compute_again(name, dtype):
    call, state = as_function(name, dtype=dtype, param_dtype=dtype)

    def loss(state):
        return jnp.sin(call(state)).sum()

    def cost(loss):
        return jax_dcn.count_flops(jax.value_and_grad(loss), state)

    dots = jax.checkpoint(loss, policy=jax.checkpoint_policies.dots_saveable)
    assert cost(jax.checkpoint(loss, policy=jax_dcn.results_saveable)) == cost(loss) < cost(dots)


@pytest.mark.only("ffi")
@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="counts the CPU's kernels")
@pytest.mark.parametrize("is_sharded", [False, True])
def test_results_saveable_spares_a_call_of_the_forward_kernel(implementation, is_sharded):
    layer = twins("DeformConv")[0]
    mesh = jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])
    x = np.ones((2, 5, 4), np.float32)
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")) if is_sharded else mesh.devices[0])

    def calls(policy):
        loss = jax.checkpoint(lambda x: jnp.sin(layer(x)).sum(), policy=policy)
        program = jax.jit(jax.value_and_grad(loss)).lower(x).compile().as_text()
        return program.count('custom_call_target="jax_dcn_cpu_forward')

    assert calls(jax_dcn.results_saveable) == 1
    assert calls(jax.checkpoint_policies.dots_saveable) == 2


@pytest.mark.only("ffi")
@pytest.mark.parametrize("name", [n if n == "DeformConv" else thorough(n) for n in OPTIONS])
@pytest.mark.parametrize("reproducible", [False, thorough(True)])
def test_export_checks_allow_every_kernel(implementation, name, reproducible, monkeypatch):
    monkeypatch.setattr(modules, "why_unusable", lambda platform: None)  # CUDA is only lowered.
    call, state = as_function(name, reproducible=reproducible)
    step = jax.jit(jax.value_and_grad(lambda leaves: (call(tree.unflatten(leaves)) ** 2).sum()))
    leaves, tree = jax.tree.flatten(state)
    platforms = ("cpu", "cuda")
    with pytest.raises(ValueError, match="custom calls"):
        jax.export.export(step, platforms=platforms)(leaves)
    export = jax.export.export(step, platforms=platforms, disabled_checks=jax_dcn.export_checks())
    program = jax.export.deserialize(export(leaves).serialize())
    assert all(f"jax_dcn_{platform}_" in program.mlir_module() for platform in platforms)
    assert_close(program.call(leaves)[0], step(leaves)[0], 1e-6)
