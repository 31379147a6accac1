"""The GPU check's own logic, on the host build."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gpu, gpu_check, measure
from tests.native import ROOT


def check(*arguments, python=sys.executable, folder=ROOT, **environment):
    command = [python, "-m", "benchmarks.gpu_check", *arguments]
    environment = {**os.environ, **environment}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def bare_python(tmp_path):
    """One with no packages at all."""
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare/bin/python"


@pytest.fixture
def nvidia_smi(tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text(
        "#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 9.0, 580.1, 81559'\necho 'Other, 8.0, 580.1, 99'"
    )
    program.chmod(0o755)
    return str(tmp_path)


def test_fails_at_once_without_a_gpu(bare_python, tmp_path):
    done = check(python=bare_python, PATH=str(tmp_path))
    assert done.returncode != 0
    assert done.stderr.startswith("gpu-check: no CUDA GPU found")


def test_lists_all_that_is_missing_and_how_to_install_it(bare_python, nvidia_smi):
    done = check(python=bare_python, PATH=nvidia_smi, CUDACXX="")
    assert done.returncode != 0
    for need in (*gpu_check.NEEDS, *gpu_check.CUDA_NEEDS):
        assert f"  {need.name} (" in done.stderr
    assert "apt-get install g++ make" in done.stderr
    done = check("check", python=bare_python, PATH=nvidia_smi)
    assert done.stderr.endswith(f"{bare_python} -m pip install 'jax[cuda13]'\n")


def test_reads_the_card_from_nvidia_smi(nvidia_smi, monkeypatch):
    monkeypatch.setenv("PATH", nvidia_smi)
    assert gpu_check.find_card() == gpu_check.Card("NVIDIA H100 80GB HBM3", "90", "580.1", 81559)


def test_a_failed_stage_fails_the_check_and_is_reported(tmp_path):
    cmake = tmp_path / "cmake"
    cmake.write_text("#!/bin/sh\necho no compiler\nexit 1")
    cmake.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = check("--rehearse", "build", "check", "--output", tmp_path, PATH=path)
    assert done.returncode != 0
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("build: FAILED", "no compiler", "check: not run"))


@pytest.mark.slow
def test_lists_the_tests_that_take_an_implementation_with_no_card_and_no_kernels(tmp_path):
    (tmp_path / "unbuilt.py").write_text("import sys; sys.modules['jax_dcn._cpu_kernels'] = None")
    done = check("--list", PYTHONPATH=str(tmp_path), PYTEST_PLUGINS="unbuilt")
    assert done.returncode == 0, done.stdout + done.stderr
    ids = [line for line in done.stdout.splitlines() if "::" in line]
    files = {Path(one.partition("::")[0]) for one in ids}
    assert {f"tests/backends/test_{name}.py" for name in ("splat", "values")} <= set(
        map(str, files)
    )
    assert not any(name in one.partition("[")[2] for one in ids for name in ("jnp", "NOTSET"))
    assert "onnx" not in {file.parent.name for file in files}


def test_a_step_that_stalls_is_stopped_with_its_children(monkeypatch):
    monkeypatch.setattr(gpu_check, "STALLED_SECONDS", 0.2)
    step = gpu_check.Step(["sh", "-c", "echo first; sleep 100 & sleep 100"])
    assert gpu_check._run(step) == (False, ["first\n"])


def test_targets_are_judged_by_means_and_by_the_worst_case():
    def row(**times):
        return {name: measure.Figures(time, 2 * time) for name, time in times.items()}

    large = {"a": row(CUDA=2, cuDNN=1, jnp=1), "b": row(CUDA=8, cuDNN=1, jnp=80)}
    sampling = {"c": row(CUDA=1, JAX=3), "d": row(CUDA=2, jnp=9, grid_sample=4)}
    lines = gpu.targets({"large": large, "sampling": sampling}).splitlines()
    cells = {line.split("|")[1].strip(): line.split("|")[2:5:2] for line in lines}
    for name, expected in {
        "Forward, large layers, ours / cuDNN": ["4.00", "MISSED"],
        "Training, large layers, ours / cuDNN": ["4.00", "met"],
        "Forward, worst layer, jnp / ours": ["0.50", "MISSED"],
        "Forward, worst sampling, best peer / ours": ["2.00", "met"],
        "Forward, ResNet-50, PyTorch / ours": ["-", "not measured"],
    }.items():
        assert [cell.strip() for cell in cells[name]] == expected, name


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_results_that_disagree_are_not_timed(wrong):
    with pytest.raises(ValueError, match="peer disagrees on x"):
        measure.check_agreement(
            "peer", {"x": np.array([wrong])}, {"x": np.ones(1)}, {"x": 1e-4}.get
        )


@pytest.mark.toolchain
def test_rehearsal(tmp_path):
    """In a copy, since the check installs its build into the checkout."""
    ignored = shutil.ignore_patterns(".*", "build", "*.so")
    copy = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
    stages = [stage for stage in gpu_check.STAGES if stage != "thorough"]
    done = check("--rehearse", *stages, "--output", tmp_path, folder=copy)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert all(f"{stage}: passed" in report for stage in stages)
    for text in ("not a GPU", "All calls agree", "use TF32", "c3_batch16", "all pairs"):
        assert text in report
