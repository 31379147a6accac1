"""The GPU check's own logic, on the host build."""

import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import gpu_check, measure
from tests.native import ROOT


def check(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *arguments]
    environment = {**os.environ, **environment}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_fails_at_once_without_a_gpu(tmp_path):
    done = check(PATH=str(tmp_path))
    assert done.returncode != 0
    assert "no CUDA GPU found" in done.stderr


def test_reads_the_card_from_nvidia_smi(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(
        "#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 9.0, 580.1'\necho 'Other, 8.0, 580.1'"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu_check.find_card() == gpu_check.Card("NVIDIA H100 80GB HBM3", "90", "580.1")


def test_a_failed_stage_fails_the_check_and_is_reported(tmp_path):
    done = check("--rehearse", "build", "--output", tmp_path, PATH=str(tmp_path))
    assert done.returncode != 0
    assert "build: FAILED" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_results_that_disagree_are_not_timed(wrong):
    with pytest.raises(ValueError, match="peer disagrees on x"):
        measure.check_agreement(
            "peer", {"x": np.array([wrong])}, {"x": np.ones(1)}, {"x": 1e-4}.get
        )


@pytest.mark.toolchain
def test_rehearsal(tmp_path):
    done = check("--rehearse", "--output", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert all(f"{stage}: passed" in report for stage in gpu_check.STAGES)
    assert all(text in report for text in ("not a GPU", "basicvsr_pp", "7x7x1024", "bfloat16"))
