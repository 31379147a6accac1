"""`make gpu-check`: builds, proves and times the CUDA kernels on this machine's card.

Works offline. This process needs the standard library alone, so that it can say what is missing.
It never touches the card itself, and so leaves its memory to the stages.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks import report

ROOT = Path(__file__).parent.parent
DEFAULT_STAGES = ("build", "check", "suite", "sanitize", "time")
STAGES = (*DEFAULT_STAGES, "thorough")
STALLED_SECONDS = 600  # A step that prints nothing for this long is stopped.
_MIB_TO_A_PROCESS = 5500  # Of the card's memory, in the benchmark.
# tests/conftest.py marks every test that takes the `implementation` fixture as numerical.
TESTS = {
    "suite": "numerical and not (large or thorough)",
    "thorough": "numerical and thorough and not large",
}
SMALL_CASES = (
    "tests/backends/test_values.py::test_dtypes",
    "tests/backends/test_values.py::test_operators_and_ranks",
    "tests/backends/test_reproducible.py::test_the_same_bits_in_every_order",
    # Here each buffer is an allocation of its own, where XLA packs temporaries into one.
    "tests/backends/test_handlers.py::test_version_1_keeps_its_meaning",
)
# These reach every kernel that uses shared memory.
RACY_CASES = (
    "tests/backends/test_gpu_kernels.py::test_tensor_cores_keep_nan_to_the_positions_that_read_it",
    "tests/backends/test_gpu_kernels.py::test_a_cotangent_that_is_not_finite_reaches_only_its_own_corners",
    "tests/backends/test_handlers.py::test_version_1_keeps_its_meaning",
)
BUILDS_FOR_HOST = "from tests import native; native.build()"
SEES_KERNELS = """
import jax_dcn
info = jax_dcn.backend_info()
print(info)
assert info.platform == "cuda", "no CUDA GPU found by JAX: install its CUDA plugin"
assert info.implementation == "ffi"
import os, jax_dcn._cuda_kernels as module
assert os.path.samefile(os.path.dirname(module.__file__), "jax_dcn"), "uninstall the other build"
"""


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    driver: str
    mebibytes: int


@dataclasses.dataclass(frozen=True)
class Step:
    command: list[str]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Need:
    name: str
    stages: tuple[str, ...]
    package: str
    program: bool = False
    installer: str = "pip"

    def is_met(self) -> bool:
        if self.program:
            return bool(_find(self.name))
        try:
            return bool(importlib.util.find_spec(self.name))
        except ModuleNotFoundError:  # Of its parent.
            return False


_TESTS = (*TESTS, "sanitize")
NEEDS = (
    Need("jax", STAGES, "jax[cuda13]"),
    Need("pybind11", ("build",), "pybind11"),
    Need("cmake", ("build",), "cmake", program=True),
    Need("make", ("build",), "make", program=True, installer="apt-get"),
    Need("c++", ("build",), "g++", program=True, installer="apt-get"),
    Need("pytest", _TESTS, "pytest"),
    Need("flatbuffers", _TESTS, "flatbuffers"),
    Need("scipy", _TESTS, "scipy"),
    Need("flax", (*TESTS, "time"), "flax"),
    # Choosing the tests imports all of their files, and so the examples too.
    *(
        Need(name, tuple(TESTS), package)
        for name, package in {
            "hypothesis": "hypothesis",
            "optax": "optax",
            "orbax.checkpoint": "orbax-checkpoint",
            "cv2": "opencv-python-headless",
            "matplotlib": "matplotlib",
            "safetensors": "safetensors",
            "skimage": "scikit-image",
        }.items()
    ),
    Need("tabulate", ("time",), "tabulate"),
    Need("optax", ("time",), "optax"),
)
CUDA_NEEDS = (
    Need("jax_plugins", STAGES, "jax[cuda13]"),
    Need("nvcc", ("build",), "jax[cuda13]", program=True),
    Need("compute-sanitizer", ("sanitize",), "nvidia-cuda-sanitizer-api", program=True),
)


def _path() -> str:
    """With the programs that pip installed for this Python, activated or not."""
    wheels = [f"{folder}/nvidia/cu13/bin" for folder in site.getsitepackages()]
    return os.pathsep.join([*wheels, os.environ.get("PATH", ""), str(Path(sys.executable).parent)])


def _find(program: str) -> str | None:
    named = os.environ.get("CUDACXX") if program == "nvcc" else None
    return shutil.which(named or program, path=_path())


def require(needs: tuple[Need, ...], stages: list[str]) -> None:
    missing = [need for need in needs if set(need.stages) & set(stages) and not need.is_met()]
    if not missing:
        return
    lines = ["gpu-check: these are missing, for the stages named:"]
    lines += [f"  {need.name} ({', '.join(need.stages)})" for need in missing]
    lines.append("Install them with:")
    for installer, command in (("pip", [sys.executable, "-m", "pip"]), ("apt-get", ["apt-get"])):
        if packages := sorted({need.package for need in missing if need.installer == installer}):
            lines.append(f"  {shlex.join([*command, 'install', *packages])}")
    raise SystemExit("\n".join(lines))


def _output_of(program: str, *arguments: str) -> str:
    if not (found := _find(program)):
        return ""
    done = subprocess.run([found, *arguments], capture_output=True, text=True)
    return "" if done.returncode else done.stdout.strip()


def find_card() -> Card:
    query = "--query-gpu=name,compute_cap,driver_version,memory.total"
    lines = _output_of("nvidia-smi", query, "--format=csv,noheader,nounits").splitlines()
    if not lines or lines[0].count(", ") < 3:
        raise SystemExit("gpu-check: no CUDA GPU found (nvidia-smi lists none).")
    name, capability, driver, memory = lines[0].rsplit(", ", 3)
    # A card that shares the host's memory reports none.
    mebibytes = int(memory) if memory.isdigit() else 0
    return Card(name, capability.replace(".", ""), driver, mebibytes)


def _pytest(kernels: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "pytest", "-q", f"--implementations={kernels}", *arguments]


def steps(stage: str, card: Card, rehearse: bool) -> list[Step]:
    python = sys.executable
    kernels = "cuda_host" if rehearse else "ffi"
    # Tuning the products of hundreds of tiny programs would take most of the time.
    untuned = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"}
    if stage == "build":
        build = str(ROOT / "build" / f"gpu-{kernels}-{sys.implementation.cache_tag}")
        used, unused = ("CPU", "CUDA") if rehearse else ("CUDA", "CPU")
        options = ["CMAKE_BUILD_TYPE=Release", f"JAX_DCN_{used}=ON", f"JAX_DCN_{unused}=OFF"]
        options += [f"CMAKE_CUDA_ARCHITECTURES={card.architecture}", f"Python_EXECUTABLE={python}"]
        return [
            Step(["cmake", "-S", "xla_ffi", "-B", build, *(f"-D{option}" for option in options)]),
            Step(["cmake", "--build", build, "--parallel", str(os.cpu_count())]),
            Step(["cmake", "--install", build, "--prefix", str(ROOT)]),
            Step([python, "-c", BUILDS_FOR_HOST if rehearse else SEES_KERNELS]),
        ]
    if stage == "check":  # A rehearsal checks the CPU kernels, which its build installs.
        return [Step([python, "-m", "jax_dcn", "--check"], untuned)]
    if stage in TESTS:
        workers = min(16, os.cpu_count() or 1)
        parallel = [f"-n{workers}", "--dist=worksteal"] * bool(importlib.util.find_spec("xdist"))
        return [Step(_pytest(kernels, *parallel, "-m", TESTS[stage]), untuned)]
    if stage == "sanitize":
        # XLA's own allocator would hide the ends of buffers in one large block.
        separate = untuned | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
        options = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name=kns=jax_dcn"]
        # XLA's compiler hangs if the sanitizer follows it into the programs that it starts.
        options.append("--target-processes=application-only")
        return [
            Step(
                ["compute-sanitizer", f"--tool={tool}", *options] * (not rehearse)
                + _pytest(kernels, "-m", "numerical", *cases),
                separate,
            )
            for tool, cases in (("memcheck", SMALL_CASES + RACY_CASES), ("racecheck", RACY_CASES))
        ]
    processes = max(1, min(os.cpu_count() or 1, card.mebibytes // _MIB_TO_A_PROCESS))
    command = [python, "-m", "benchmarks.gpu", "--profile", f"--processes={processes}"]
    return [Step(command + ["--rehearse"] * rehearse)]


def _run(step: Step) -> tuple[bool, list[str]]:
    """Shows the output as it comes, in case the whole check is cut short, and returns it too."""
    environment = {**os.environ, "PATH": _path(), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment |= {"PYTHONUNBUFFERED": "1", **step.environment}
    lines = []
    with subprocess.Popen(
        step.command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:

        def stop() -> None:
            """The step's own children go too, since they would keep its pipe open."""
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        try:
            while process.stdout:
                (watchdog := threading.Timer(STALLED_SECONDS, stop)).start()
                line = process.stdout.readline()
                watchdog.cancel()
                if not line:
                    break
                print(line, end="", flush=True)
                lines.append(line)
            process.wait()
        finally:
            watchdog.cancel()
            stop()
    return process.returncode == 0, lines


def run_stage(stage: str, card: Card, rehearse: bool) -> tuple[bool, str]:
    """Whether the stage passed, and its section of the report."""
    start, passed, printed = time.monotonic(), True, []
    for step in steps(stage, card, rehearse):
        passed, lines = _run(step)
        tail = "".join(lines[-3 if passed else -80 :])
        printed.append("".join(lines) if stage in ("check", "time") else f"```text\n{tail}```")
        if not passed:
            break
    verdict = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
    return passed, "\n\n".join([f"## {stage}: {verdict}", *printed])


def write_report(folder: Path, card: Card) -> Path:
    """From the latest run of each stage."""
    packages = report.versions("jax", "jaxlib", "torch", "torchvision")
    nvcc = [line for line in _output_of("nvcc", "--version").splitlines() if "release" in line]
    sections = [
        f"# jax_dcn on {card.name}",
        f"sm_{card.architecture}, driver {card.driver}; {packages}; {''.join(nvcc) or 'no nvcc'}.",
    ]
    for stage in STAGES:
        path = folder / f"{stage}.md"
        sections.append(path.read_text() if path.exists() else f"## {stage}: not run")
    (folder / "report.md").write_text("\n\n".join(sections) + "\n")
    return folder / "report.md"


def main() -> None:
    signal.signal(
        signal.SIGTERM, signal.default_int_handler
    )  # So that the running step is stopped.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help=f"any of {', '.join(STAGES)}, report; by default those up to time"
    )
    parser.add_argument("--list", action="store_true", help="print the suite's tests, and stop")
    parser.add_argument("--rehearse", action="store_true", help="use the host build, with no GPU")
    parser.add_argument("--output", type=Path, help="the folder for the report")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - {*STAGES, "report"}:
        parser.error(f"unknown stage {', '.join(sorted(unknown))}")
    if arguments.list:
        listing = _pytest("ffi", "--collect-only", "-m", TESTS["suite"])
        raise SystemExit(subprocess.run(listing, cwd=ROOT).returncode)
    rehearse = arguments.rehearse
    card = (
        Card("the host build (a rehearsal, not a GPU)", "90", "none", 0)
        if rehearse
        else find_card()
    )
    chosen = [stage for stage in STAGES if stage in (arguments.stages or DEFAULT_STAGES)]
    require(NEEDS if rehearse else NEEDS + CUDA_NEEDS, chosen)
    folder = arguments.output or ROOT / "build" / ("gpu-rehearsal" if rehearse else "gpu-check")
    folder.mkdir(parents=True, exist_ok=True)
    if "build" in chosen:  # The other stages' results are then of other code.
        for stage in STAGES:
            (folder / f"{stage}.md").unlink(missing_ok=True)
    failed = []
    for stage in chosen:
        print(f"gpu-check: {stage}", flush=True)
        passed, section = run_stage(stage, card, rehearse)
        (folder / f"{stage}.md").write_text(section)
        write_report(folder, card)  # A run that is cut off keeps what it has.
        print(section.splitlines()[0], flush=True)
        failed += [] if passed else [stage]
        if "build" in failed:
            break
    print(f"gpu-check: wrote {write_report(folder, card)}")
    if failed:
        raise SystemExit(f"gpu-check: {', '.join(failed)} failed")


if __name__ == "__main__":
    main()
