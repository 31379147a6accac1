"""Python started in a clone, after the package has been installed."""

import sys

import pytest

from jax_dcn import _clone

KERNELS = "_cpu_kernels.abi3.so"


@pytest.mark.parametrize(
    ("imported", "installed", "warns"),
    [
        pytest.param(["__init__.py"], ["__init__.py", KERNELS], True, id="hidden"),
        pytest.param(["__init__.py"], [KERNELS], False, id="editable"),
        pytest.param(["__init__.py"], ["__init__.py"], False, id="no kernels to hide"),
        pytest.param(["__init__.py", KERNELS], ["__init__.py", KERNELS], False, id="built"),
    ],
)
def test_only_a_clone_that_hides_kernels_warns(
    imported, installed, warns, tmp_path, monkeypatch, recwarn
):
    for folder, names in {"clone": imported, "site": installed}.items():
        (tmp_path / folder / "jax_dcn").mkdir(parents=True)
        for name in names:
            (tmp_path / folder / "jax_dcn" / name).touch()
    with monkeypatch.context() as patch:
        patch.setattr(_clone, "__file__", str(tmp_path / "clone/jax_dcn/_clone.py"))
        patch.setattr(sys, "path", [str(tmp_path / "clone"), str(tmp_path / "site")])
        _clone.warn_if_it_hides_an_install()
    expected = f"The clone at {tmp_path / 'clone'} hides the jax_dcn"
    assert any(str(warning.message).startswith(expected) for warning in recwarn) == warns
