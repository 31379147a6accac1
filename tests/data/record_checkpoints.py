"""Records checkpoints.npz: PyTorch modules in each checkpoint style, and their float64 outputs.

Run it with a Python that has torch and torchvision. The convolutions use torchvision's operator.
The DCNv3 and DCNv4 blocks sum `grid_sample` over their points.
"""

import itertools
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import DeformConv2d, deform_conv2d

recorded = {}


def record(case, module, forward, *shapes):
    for parameter in module.parameters():
        # Sixty-fourths are exact in float32, and compress well.
        parameter.data = torch.randint(-24, 25, parameter.shape) / 64
    inputs = [torch.randint(-64, 65, shape) / 64 for shape in shapes]
    arrays = {f"state/{name}": value for name, value in module.state_dict().items()}
    for name, value in zip(("x", "context"), inputs, strict=False):
        arrays[name] = value.movedim(1, -1)
    arrays["y"] = forward(*inputs).movedim(1, -1)
    recorded.update({f"{case}/{name}": value.numpy() for name, value in arrays.items()})


def thirds(case, name, groups, modulated=True, context=False, bias=True, conv_groups=1, **geometry):
    """The styles with one predictor, whose output is cut in thirds."""
    root = nn.Module()
    root.conv = DeformConv2d(4, 6, (3, 2), groups=conv_groups, bias=bias, **geometry)
    predictor = nn.Conv2d(4, (2 + modulated) * groups * 6, (3, 2), **geometry)
    (root if name == "conv_offset_sibling" else root.conv).add_module(
        name.removesuffix("_sibling"), predictor
    )

    def forward(*inputs):
        out = predictor(inputs[-1])
        if not modulated:
            return root.conv(inputs[0], out)
        first, second, logits = out.chunk(3, dim=1)
        return root.conv(inputs[0], torch.cat([first, second], dim=1), logits.sigmoid())

    record(case, root, forward, *[(2, 4, 6, 5)] * (1 + context))


def birefnet(size):
    root = nn.Module()
    root.conv = module = nn.Module()
    module.regular_conv = nn.Conv2d(2, 3, size, bias=False)
    module.offset_conv = nn.Conv2d(2, 2 * size**2, size, padding=size // 2)
    module.modulator_conv = nn.Conv2d(2, size**2, size, padding=size // 2)

    def forward(x):
        mask = 2 * module.modulator_conv(x).sigmoid()
        weight = module.regular_conv.weight
        return deform_conv2d(x, module.offset_conv(x), weight, padding=size // 2, mask=mask)

    record(f"birefnet{size}", root, forward, (1, 2, 6, 5))


def weighted_samples(values, offsets, weights, size, dilation, scale, remove_center):
    """After `(N, H, W, G)`, values have `(C/G,)`, offsets `(P, [dx, dy])`, weights `(P,)`."""
    _, height, width, groups, _ = values.shape
    points = list(itertools.product(range(size[1]), range(size[0])))
    if remove_center:
        points.remove((size[1] // 2, size[0] // 2))
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    center_y, center_x = (d * (k - 1) // 2 for d, k in zip(dilation, size, strict=True))
    total = torch.zeros_like(values)
    for g, (p, (i, j)) in itertools.product(range(groups), enumerate(points)):
        dx, dy = offsets[:, :, :, g, p].unbind(-1)
        at_x = columns + scale * (i * dilation[1] - center_x + dx)
        at_y = rows + scale * (j * dilation[0] - center_y + dy)
        grid = torch.stack([(2 * at_x + 1) / width - 1, (2 * at_y + 1) / height - 1], dim=-1)
        image = values[:, :, :, g].movedim(-1, 1)
        samples = functional.grid_sample(image, grid, align_corners=False).movedim(1, -1)
        total[:, :, :, g] += weights[:, :, :, g, p, None] * samples
    return total


def block(case, size, dilation=(1, 1), scale=1.0, remove=False, gate=False, dw=None, ends="bias"):
    channels, groups, points = 6, 2, math.prod(size) - remove
    is_v3 = case.startswith("v3")
    root = nn.Module()
    root.dcn = m = nn.Module()
    depthwise = dw and nn.Conv2d(channels, channels, dw, padding="same", groups=channels)
    first = last = nn.Identity()
    if ends:
        first, last = nn.Linear(channels, channels), nn.Linear(channels, channels, ends == "bias")
    m.output_proj = last
    if is_v3:
        m.input_proj = first
        norm = nn.Sequential(nn.Identity(), nn.LayerNorm(channels, eps=1e-6))
        m.dw_conv = nn.Sequential(depthwise, norm)
        m.offset = nn.Linear(channels, groups * points * 2)
        m.mask = nn.Linear(channels, groups * points)
    else:
        m.value_proj, m.offset_mask_dw = first, depthwise
        m.offset_mask = nn.Linear(channels, math.ceil(groups * points * 3 / 8) * 8)
    if gate:
        m.center_feature_scale_proj_weight = nn.Parameter(torch.empty(groups, channels))
        m.center_feature_scale_proj_bias = nn.Parameter(torch.empty(groups))

    def grouped(array):
        return array.unflatten(-1, (groups, -1))

    def forward(x):
        values = grouped(first(x.movedim(1, -1)))
        source = (depthwise(x) if dw else x).movedim(1, -1)
        if is_v3:
            source = functional.gelu(norm(source))
            offsets, weights = grouped(m.offset(source)), grouped(m.mask(source)).softmax(-1)
        else:
            packed = grouped(m.offset_mask(source)[..., : groups * points * 3])
            offsets, weights = packed.split([2 * points, points], dim=-1)
        offsets = offsets.unflatten(-1, (points, 2))
        y = weighted_samples(values, offsets, weights, size, dilation, scale, remove)
        if gate:
            share = functional.linear(
                source if is_v3 else y.flatten(-2),
                m.center_feature_scale_proj_weight,
                m.center_feature_scale_proj_bias,
            ).sigmoid()
            y = torch.lerp(y, values, share[..., None])
        return last(y.flatten(-2)).movedim(-1, 1)

    record(case, root, forward, (2, channels, 5, 6))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    thirds("mmcv_v1", "conv_offset", 2, modulated=False, bias=False, padding=1, stride=2)
    thirds("mmcv_v2", "conv_offset", 2, conv_groups=2, padding=(2, 1), dilation=(2, 1))
    thirds("mmcv_old", "conv_offset_sibling", 1, padding=1)
    thirds("edvr", "conv_offset", 4, context=True, padding=1)
    thirds("detectron2", "conv_offset_sibling", 2, bias=False, conv_groups=2, padding=1, stride=2)
    thirds("dcnv2", "conv_offset_mask", 2, padding=1)
    for kernel_size in (1, 3, 7):
        birefnet(kernel_size)
    block("v3_plain", (3, 3), dw=(3, 3))
    block("v3_full", (3, 5), (2, 1), 2.0, remove=True, gate=True, dw=(5, 3))
    block("v4_plain", (3, 3))
    block("v4_full", (5, 3), (1, 2), 0.5, remove=True, gate=True, dw=(3, 3), ends="no bias")
    block("v4_bare", (2, 3), (3, 1), 1.5, ends=None)
    np.savez_compressed(Path(__file__).with_name("checkpoints.npz"), **recorded)
