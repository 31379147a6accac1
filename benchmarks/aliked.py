"""The sections on ALIKED with its real weights: the whole network, and one deformable layer."""

import dataclasses
import functools
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from skimage import data

from benchmarks import contender, peers, report
from benchmarks.contender import Contender, Runner
from benchmarks.measure import Method, Section, measure_on_cpu
from benchmarks.workloads import Inputs, Workload, off_the_kinks
from flax_examples.aliked.checkpoint import PUBLISHED_AT, read_weights
from flax_examples.aliked.network import ALIKED
from jax_dcn.nnx import DeformConv

KEYPOINTS = 1000
_NOT_RUN = f"NOT RUN: pass --weights, with the aliked-n16.pth of {PUBLISHED_AT}"


def _photograph() -> np.ndarray:
    return np.ascontiguousarray(data.stereo_motorcycle()[0][:480, :640])


@dataclasses.dataclass(frozen=True)
class Network:
    weights: Path
    name: str = "480x640"

    def inputs(self) -> Inputs:
        return dict(read_weights(self.weights))


def _results(features: Any) -> Inputs:
    """In the order of their places, since rounding can swap two peaks of nearly equal height."""
    keypoints, descriptors, scores, score_map = map(np.asarray, features)
    order = np.argsort(keypoints @ (1, 1e3))
    rows = {"keypoints": keypoints, "descriptors": descriptors, "scores": scores}
    return {"score_map": score_map} | {name: array[order] for name, array in rows.items()}


def _compiled(weights: Inputs, implementation: str) -> "functools.partial[Any]":
    graph, state = nnx.split(ALIKED(weights, implementation))
    arguments = state, jax.device_put(_photograph())
    run = jax.jit(lambda state, pixels: nnx.merge(graph, state)(pixels, KEYPOINTS))
    return functools.partial(run.lower(*arguments).compile(), *arguments)


def _ours(implementation: str) -> Contender:
    return lambda _, weights: Runner(
        _compiled(weights, implementation), results=_results, wait=jax.block_until_ready
    )


def _pytorch(layout: str) -> Contender:
    def prepare(_: Network, weights: Inputs) -> Runner:
        import torch

        from benchmarks import aliked_torch

        def tensor(array: np.ndarray) -> Any:
            laid_out = getattr(torch, layout if array.ndim == 4 else "contiguous_format")
            return torch.tensor(array).contiguous(memory_format=laid_out)

        state = {name: tensor(array) for name, array in weights.items()}
        pixels = tensor(_photograph()[None].transpose(0, 3, 1, 2))
        return Runner(lambda: aliked_torch.features(state, pixels, KEYPOINTS), results=_results)

    return prepare


def _section(weights: Path) -> Section:
    ours = {name: _ours(name) for name in ("ffi", "jnp")}
    return [Network(weights)], ours | {n: _pytorch(v) for n, v in peers.TORCH_LAYOUTS.items()}


def _share_in_kernels(run: Any) -> float:
    """The part of all instructions' time that our custom calls take, in XLA's own profile."""
    ours = re.findall(r'%(\S+) = .*custom_call_target="jax_dcn_', run.func.as_text())
    jax.block_until_ready(run())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(10):
                jax.block_until_ready(run())
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    events = [event for plane in profile.planes for line in plane.lines for event in line.events]
    timed = [event for event in events if "hlo_op" in dict(event.stats)]
    return sum(e.duration_ns for e in timed if e.name in ours) / sum(e.duration_ns for e in timed)


def whole(weights: Path) -> str:
    """ALIKED with its authors' weights, on one photograph with 1,000 keypoints.

    Beside it is the same network in PyTorch with torchvision.
    """
    if not weights.is_file():
        return _NOT_RUN
    share = _share_in_kernels(_compiled(Network(weights).inputs(), "ffi"))
    table = measure_on_cpu(functools.partial(_section, weights), Method(seconds=1))
    (row,) = table.values()
    ratio = min(row[name].forward for name in peers.TORCH_LAYOUTS) / row["ffi"].forward
    return (
        f"{report.targets([('PyTorch in its faster layout / ffi', ratio, '>=', 1)])}\n\n"
        f"With ffi, {share:.0%} of the time is in the kernels of deform_conv and sample_points.\n\n"
        + report.times_and_memory(table)
    )


@dataclasses.dataclass(frozen=True)
class RecordedLayer(Workload):
    arrays: Inputs = dataclasses.field(default_factory=dict, compare=False)

    def inputs(self) -> Inputs:
        return self.arrays


def _first_deformable_layer(weights: Path) -> Inputs:
    """Its operands, as the network meets them on the photograph."""
    first, second, third, _ = ALIKED(read_weights(weights)).encoder.blocks
    conv, x = third.conv1, third.shrunk(second(first(jax.device_put(_photograph()) / 255)))
    assert isinstance(conv, DeformConv)
    return jax.device_get(
        {"x": x[None], "offsets": conv.predict(x[None])[0], "kernel": conv.kernel[...]}
    )


def layer(weights: Path) -> str:
    """ALIKED's first deformable layer, with its offsets for a photograph and with random ones."""
    if not weights.is_file():
        return _NOT_RUN
    arrays, random = _first_deformable_layer(weights), np.random.default_rng(0)
    trained, (batch, *space, channels) = arrays["offsets"], arrays["x"].shape
    features = arrays["kernel"].shape[-1]
    arrays["cotangent"] = random.normal(size=(batch, *space, features))
    kinds = {"trained offsets": trained, "random offsets": random.normal(0, 2, trained.shape)}
    sizes = batch, tuple(space), channels, features
    layers = [
        RecordedLayer(name, *sizes, arrays=arrays | {"offsets": off_the_kinks(offsets)})
        for name, offsets in kinds.items()
    ]
    table = Method().measure(layers, {name: contender.ours(name) for name in ("ffi", "jnp")})
    spreads = [
        [name, report.number(offsets.std()), report.number(np.diff(offsets, axis=2).std())]
        for name, offsets in kinds.items()
    ]
    header = ["Deviation in pixels", "Of an offset", "Of its change to the next pixel"]
    return (
        f"block3.conv1, from {'x'.join(map(str, (*space, channels)))} to {features} features.\n\n"
        f"{report.markdown(header, spreads)}\n\n{report.times(table)}"
    )
