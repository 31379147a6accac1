import jax
import pytest

jax.config.update("jax_enable_x64", True)


@pytest.fixture(params=["jnp"])
def implementation(request, monkeypatch):
    """Runs a test once for each implementation, which it makes the default."""
    monkeypatch.setenv("JAX_DCN_IMPLEMENTATION", request.param)
    return request.param
