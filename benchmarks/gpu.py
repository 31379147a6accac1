"""Times the CUDA kernels beside the peers, and prints the tables in Markdown."""

import argparse
import importlib.util
import math

from benchmarks import contender, peers, report, workloads
from benchmarks.contender import Contender
from benchmarks.measure import Method, Table, mean_ratio

PRECISION = (
    "Matrix precision: in float32 every side multiplies in full float32 (`highest` in JAX, TF32 "
    "off in PyTorch), except that deformops' own kernels choose for themselves. In half precision "
    "JAX's sides use bfloat16 and PyTorch's float16."
)


TORCH_PEERS = {"torchvision": peers.torchvision, "deformops": peers.deformops}


def _torch_peers(dtype: str, device: str) -> dict[str, Contender]:
    installed = [name for name in TORCH_PEERS if importlib.util.find_spec(name)]
    if installed:
        importlib.import_module("torchvision")  # Here, because threads race to import it.
        importlib.import_module("torch").backends.cuda.matmul.allow_tf32 = False
    return {name: TORCH_PEERS[name](dtype, device) for name in installed}


def _tolerance(half: bool, name: str, role: str) -> float:
    if name not in TORCH_PEERS:
        return 3e-2 if half else 1e-4
    if not half:
        return 5e-3
    # Their float16 positions lose much of the fraction, and with it the side of each kink.
    return 0.2 if role == "result" else math.inf


def _print_tables(table: Table) -> None:
    print(f"Milliseconds, forward / training:\n\n{report.figures(table, 'forward', 'train')}\n")
    print(f"Peak memory of training, MiB:\n\n{report.figures(table, 'memory')}\n", flush=True)


def time_dtype(dtype: str, rehearse: bool) -> None:
    half, kernels = dtype != "float32", "cuda_host" if rehearse else "ffi"
    precision = "default" if half else "highest"
    on_jax = {
        "CUDA": contender.ours(kernels, dtype, precision=precision),
        "jnp": contender.ours("jnp", dtype, precision=precision),
        "cuDNN": contender.plain(dtype, precision),
    }

    def run(shapes: tuple[workloads.Workload, ...], contenders: dict[str, Contender]) -> Table:
        method = Method(
            tolerance=lambda name, role: _tolerance(half, name, role),
            seconds=0 if rehearse else 0.03,
            calls=2 if rehearse else 10,
            on_device=True,
            optional=tuple(TORCH_PEERS),
        )
        return method.measure([s.shrunk() if rehearse else s for s in shapes], contenders)

    print(f"### Layers in {dtype}\n")
    ordered = contender.ours(kernels, dtype, precision=precision, reproducible=True)
    others = _torch_peers("float16" if half else dtype, "cpu" if rehearse else "cuda")
    table = run(workloads.LAYERS, on_jax | {"reproducible": ordered} | others)
    goals = [
        (f"{title}, {over} / {under}", mean_ratio(table, over, under, field), sign, goal)
        for title, field, over, under, sign, goal in (
            ("Training", "train", "torchvision", "CUDA", ">=", 5 if half else 3),
            ("Memory", "memory", "CUDA", "torchvision", "<=", 0.5),
            ("Forward", "forward", "CUDA", "cuDNN", "<=", 2),
            ("Training", "train", "reproducible", "CUDA", "<=", 1.5),
        )
    ]
    print(f"{report.targets(goals)}\n")
    _print_tables(table)
    print(f"### Aggregation in {dtype}, beside cuDNN's 7x7 depthwise convolution\n")
    _print_tables(run(workloads.aggregations(batch=64), on_jax))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on the host build")
    rehearse = parser.parse_args().rehearse
    if rehearse:
        importlib.import_module("tests.native").install()
    print(f"{PRECISION} The targets are for an H100, as geometric means.\n")
    for dtype in ("float32", "bfloat16"):
        time_dtype(dtype, rehearse)


if __name__ == "__main__":
    main()
