"""`python -m jax_dcn --check` passes on the kernels, and fails when a fault is planted in them."""

import inspect
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_dcn
from jax_dcn import _selfcheck
from jax_dcn._backends.kernels import modules
from jax_dcn._backends.kernels.base import Compiled
from tests.native import ROOT

CALLS = _selfcheck.calls()


@pytest.fixture
def report(capsys):
    def run(name="warp"):
        jax.clear_caches()
        return _selfcheck.check({name: CALLS[name]}), capsys.readouterr().out

    yield run
    jax.clear_caches()


@pytest.mark.thorough
def test_the_command_passes_and_names_the_device():
    command = [sys.executable, "-m", "jax_dcn", "--check"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(f"Device: {jax.devices()[0].device_kind}")
    assert done.stdout.count("| ok |") == len(CALLS)


def test_every_operator_is_checked():
    operators = {
        name
        for name in jax_dcn.__all__
        if "workspace_bytes" in inspect.signature(getattr(jax_dcn, name)).parameters
    }
    assert {name.partition(",")[0] for name in CALLS} == operators


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_gradient_fails(report, monkeypatch, factor):
    solve = Compiled.solve

    def faulty(backend, problem):
        found = solve(backend, problem)
        return {role: array * (factor if role == "offsets" else 1) for role, array in found.items()}

    monkeypatch.setattr(Compiled, "solve", faulty)
    passed, text = report()
    assert not passed
    assert "MISMATCH" in text


def test_kernels_that_do_not_see_a_nan_fail(report, monkeypatch):
    solve = Compiled.solve

    def blind(backend, problem):
        return {role: jax.numpy.nan_to_num(a) for role, a in solve(backend, problem).items()}

    assert report("warp, NaN and infinite flow")[0]
    monkeypatch.setattr(Compiled, "solve", blind)
    assert "MISMATCH" in report("warp, NaN and infinite flow")[1]


def test_reproducible_runs_that_differ_in_their_last_bits_fail(report, monkeypatch):
    train = _selfcheck._train

    def unsteady(call, **options):
        runs, *rest = train(call, **options)
        runs[1][1] = np.nextafter(runs[1][1], np.inf)
        return runs, *rest

    monkeypatch.setattr(_selfcheck, "_train", unsteady)
    passed, text = report("deform_conv, reproducible")
    assert not passed
    assert "ITS RUNS DIFFER" in text


def test_a_gradient_that_falls_back_to_jnp_fails(report, monkeypatch):
    monkeypatch.setattr(Compiled, "takes", lambda backend, problem: problem.cotangent is None)
    passed, text = report()
    assert not passed
    assert "DID NOT RUN ON THE KERNELS" in text


def test_missing_kernels_fail_with_their_reason(report, monkeypatch):
    monkeypatch.setattr(modules, "why_unusable", lambda platform: "they were not built.")
    passed, text = report()
    assert not passed
    assert "they were not built" in text
