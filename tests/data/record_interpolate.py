"""Writes vectors/interpolate.npz. Needs torch."""

import json
from pathlib import Path

import numpy as np
import torch

# The spatial size of each case's input, and its arguments.
CASES = {
    "linear": ((5,), {"size": 12, "mode": "linear"}),
    "linear_to_one": ((5,), {"size": 1, "mode": "linear", "align_corners": True}),
    "linear_many_readers": ((2,), {"size": 70, "mode": "linear"}),
    "bilinear_aligned": ((4, 7), {"size": (9, 3), "mode": "bilinear", "align_corners": True}),
    "bilinear_scaled": ((5, 7), {"scale_factor": (1.7, 0.45), "mode": "bilinear"}),
    "bilinear_scaled_aligned": (
        (5, 3),
        {"scale_factor": 1.7, "mode": "bilinear", "align_corners": True},
    ),
    "bilinear_same_size": ((5, 12), {"scale_factor": 1.1, "mode": "bilinear"}),
    "trilinear": ((1, 3, 4), {"size": (2, 5, 3), "mode": "trilinear", "align_corners": False}),
    # In float32, 41 times 2 / 82 and 20.5 times 2 / 41 fall short of 1.
    "nearest_rounded": ((3, 2), {"size": (2, 82)}),
    "nearest_exact_rounded": ((3, 2), {"size": (2, 41), "mode": "nearest-exact"}),
    "nearest_scaled": ((7, 10), {"scale_factor": (1.7, 0.3)}),
    "nearest_same_and_double": ((5, 6), {"scale_factor": (1.1, 2.1)}),
    "nearest_exact_scaled": ((5, 6), {"scale_factor": (1.19, 2.1), "mode": "nearest-exact"}),
    "nearest_volume": ((2, 5, 3), {"size": 4}),
    "bilinear_recomputed": (
        (5, 7),
        {"scale_factor": (1.7, 0.45), "mode": "bilinear", "recompute_scale_factor": True},
    ),
    "nearest_recomputed": ((7, 10), {"scale_factor": (1.7, 0.35), "recompute_scale_factor": True}),
    "bicubic_quarter": ((9, 14), {"scale_factor": 0.25, "mode": "bicubic", "antialias": False}),
    "bicubic_scaled": (
        (5, 3),
        {"scale_factor": (1.1, 2.7), "mode": "bicubic", "recompute_scale_factor": False},
    ),
    "bicubic_aligned": ((4, 7), {"size": (9, 3), "mode": "bicubic", "align_corners": True}),
    "bicubic_of_a_row": ((1, 2), {"scale_factor": 4, "mode": "bicubic"}),
}


def record(name, space, attrs, random):
    x = torch.tensor(random.normal(size=(2, 1, *space)), requires_grad=True)
    output = torch.nn.functional.interpolate(x, **attrs)
    cotangent = random.normal(size=output.shape)
    output.backward(torch.tensor(cotangent))
    return {
        f"{name}/in/input": x.detach().numpy(),
        f"{name}/attrs": json.dumps(attrs),
        f"{name}/cotangent": cotangent,
        f"{name}/out/output": output.detach().numpy(),
        f"{name}/out/grad_input": x.grad.numpy(),
    }


if __name__ == "__main__":
    random, arrays = np.random.default_rng(0), {}
    for name, (space, attrs) in CASES.items():
        arrays |= record(name, space, attrs, random)
    np.savez_compressed(Path(__file__).with_name("vectors") / "interpolate.npz", **arrays)
