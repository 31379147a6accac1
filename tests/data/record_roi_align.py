"""Writes vectors/roi_align.npz. Needs torch and torchvision."""

import json
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import MultiScaleRoIAlign, roi_align

# In pixels of an image of 6 x 7, as (x1, y1, x2, y2).
HARD_BOXES = [
    (2, 3, 2, 3),  # Of size 0.
    (0, 0, 7, 6),  # The image.
    (-9.25, -7.5, 15, 17.75),  # Larger.
    (9, 8, 12, 13),  # Outside.
    (-2, -1.5, 4, 2.5),  # Samples at exactly -1, aligned or not.
    (4, 3, 10, 7),  # And at exactly the size.
    (1.25, 2.5, 1.5, 2.75),  # Smaller than a pixel.
    (5, 4, 1, 2),  # Inside out.
]
CASES = {
    "fixed": {"sampling_ratio": 2, "aligned": True},
    "adaptive": {"sampling_ratio": -1, "aligned": False, "spatial_scale": 0.5},
    "fixed_unaligned": {"sampling_ratio": 1, "aligned": False, "spatial_scale": 0.25},
    "adaptive_aligned": {"sampling_ratio": 0, "aligned": True},
}
# The maps' sizes, the images' sizes, and the level of a box with a side of 32.
PYRAMIDS = {
    "pyramid": ([(25, 19), (13, 10), (7, 5)], [(100, 60), (81, 75)], 3),
    "strides_32_32": ([(4, 3), (4, 3)], [(128, 96)] * 2, 5),
    "strides_4_8_16_16": ([(16, 12), (8, 6), (4, 3), (4, 3)], [(64, 48)] * 2, 3),
    "strides_4_4_16": ([(16, 12), (16, 12), (4, 3)], [(64, 48)] * 2, 3),
    # P7 has two rows, so torchvision takes its stride for 64.
    "p3_to_p7": ([(20, 113), (10, 57), (5, 29), (3, 15), (2, 8)], [(160, 900)] * 2, 4),
}


def record(name, attrs, random):
    attrs = {"output_size": (2, 3), **attrs}
    low = random.uniform(-2, 5, (8, 2))
    boxes = np.concatenate([HARD_BOXES, np.hstack([low, low + random.uniform(0, 9, (8, 2))])])
    boxes = np.hstack([np.arange(16)[:, None] % 2, boxes / attrs.get("spatial_scale", 1)])
    x = torch.tensor(random.normal(size=(2, 3, 6, 7)), requires_grad=True)
    output = roi_align(x, torch.tensor(boxes), **attrs)
    cotangent = random.normal(size=output.shape)
    output.backward(torch.tensor(cotangent))
    return {
        f"{name}/in/input": x.detach().numpy(),
        f"{name}/in/boxes": boxes,
        f"{name}/attrs": json.dumps(attrs),
        f"{name}/cotangent": cotangent,
        f"{name}/out/output": output.detach().numpy(),
        f"{name}/out/grad_input": x.grad.numpy(),
    }


def gradient(x):
    return (torch.zeros_like(x) if x.grad is None else x.grad).numpy()


def record_pyramid(name, sizes, image_shapes, canonical_level, random):
    sizes = {str(level): size for level, size in enumerate(sizes)}
    attrs = {"featmap_names": list(sizes), "output_size": 2, "sampling_ratio": 2}
    attrs |= {"canonical_scale": 32, "canonical_level": canonical_level}
    sizes["pool"] = (4, 3)
    maps = {
        n: torch.tensor(random.normal(size=(2, 2, *s)), requires_grad=True)
        for n, s in sizes.items()
    }
    # Of size 0; exactly where the level steps, and just below; and larger than the image.
    sides = np.array([0, 32, 31.99, 64, 63.99, 500, *random.uniform(5, 90, 6)]).reshape(2, 6, 1)
    low = random.integers(-5, 30, (2, 6, 2))
    boxes = np.concatenate([low, low + sides * (0.5, 2)], -1)
    output = MultiScaleRoIAlign(**attrs)(maps, list(torch.tensor(boxes)), image_shapes)
    cotangent = random.normal(size=output.shape)
    output.backward(torch.tensor(cotangent))
    return {
        **{f"{name}/in/x_{n}": x.detach().numpy() for n, x in maps.items()},
        f"{name}/in/boxes": boxes,
        f"{name}/attrs": json.dumps(attrs | {"image_shapes": image_shapes}),
        f"{name}/cotangent": cotangent,
        f"{name}/out/output": output.detach().numpy(),
        **{f"{name}/out/grad_x_{n}": gradient(maps[n]) for n in attrs["featmap_names"]},
    }


if __name__ == "__main__":
    random, arrays = np.random.default_rng(0), {}
    for name, attrs in CASES.items():
        arrays |= record(name, attrs, random)
    for name, arguments in PYRAMIDS.items():
        arrays |= record_pyramid(name, *arguments, random)
    np.savez_compressed(Path(__file__).with_name("vectors") / "roi_align.npz", **arrays)
