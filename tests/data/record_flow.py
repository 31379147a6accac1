"""Writes vectors/flow.npz: RAFT's lookup and `affine_grid`. Needs torch and torchvision."""

from pathlib import Path

import numpy as np
import torch
from torchvision.models.optical_flow.raft import CorrBlock

random, arrays = np.random.default_rng(0), {}


def draw(name, shape, scale=1.0, centre=0.0):
    """Sixteenths that are not whole on any level, so that the file is small and has no kinks."""
    values = (np.round(random.normal(centre, scale, shape) * 8) + 0.5) / 8
    arrays[name] = values.astype(np.float16)
    return torch.tensor(values, requires_grad=True)


def record(case, result, **inputs):
    cotangent = np.cos(np.arange(result.numel())).reshape(result.shape)
    gradients = torch.autograd.grad(result, list(inputs.values()), torch.tensor(cotangent))
    for name, array in zip(["result", *inputs], [result, *gradients], strict=True):
        arrays[f"{case}/out/{name}"] = array.detach().numpy().astype(np.float32)


first, second = (draw(f"raft/in/{name}", (1, 16, 16, 17)) for name in ("first", "second"))
centres = draw("raft/in/centres", (1, 2, 16, 17), 5, 8)
block = CorrBlock(num_levels=4, radius=1)
block.build_pyramid(first, second)
record("raft", block.index_pyramid(centres), first=first, second=second, centres=centres)

for size in ((2, 1, 3, 4), (2, 1, 1, 2), (1, 2, 2, 3, 4)):
    for aligned in (False, True):
        case = f"affine {' '.join(map(str, size))} {aligned}"
        theta = draw(f"{case}/in/theta", (size[0], len(size) - 2, len(size) - 1))
        record(case, torch.nn.functional.affine_grid(theta, size, aligned), theta=theta)

np.savez_compressed(Path(__file__).parent / "vectors" / "flow.npz", **arrays)
