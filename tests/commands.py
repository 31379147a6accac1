"""Runs the commands of the docs as a reader types them."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# What `make`, CI or a developer may have set, and a reader has not.
_OURS = (
    r"MAKE.*|MFLAGS|(NEWEST_)?PYTHON.*|VENV|ARGS|JAX_.*|XLA_.*|CUDA.*|CMAKE_.*|SKBUILD_.*|CC|CXX"
)


def documented(page, words):
    """The first block of shell commands, or command in a table, that has these words."""
    pattern = r"^```sh\n(.*?)^```|^\| `([^`]*)` \|"
    found = map("".join, re.findall(pattern, (ROOT / page).read_text(), re.DOTALL | re.MULTILINE))
    return next(command for command in found if words in command)


def with_the_examples(folder):
    """A folder in which the examples run as in the clone, and which takes the files they write."""
    (folder / "flax_examples").symlink_to(ROOT / "flax_examples")
    return folder


def typed(command, folder, python=sys.executable, path=None):
    """What `command` prints in a shell in which only the environment of `python` is activated."""
    variables = {name: value for name, value in os.environ.items() if not re.fullmatch(_OURS, name)}
    variables["PATH"] = f"{Path(python).parent}{os.pathsep}{path or os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-ec", command],
        cwd=folder,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            output, errors = shell.communicate(timeout=3600)
        finally:  # A command may have left another in the background.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, output + errors
    assert not re.search(r"flax_examples/\S+ DeprecationWarning", errors), errors
    return output
