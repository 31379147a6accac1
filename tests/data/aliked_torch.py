"""ALIKED in PyTorch with torchvision. Like the original, it builds the joined map at full size."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

State = Mapping[str, Tensor]


def _conv(state: State, name: str, x: Tensor) -> Tensor:
    if f"{name}.weight" in state:
        weight = state[f"{name}.weight"]
        return F.conv2d(x, weight, state.get(f"{name}.bias"), padding=weight.shape[-1] // 2)
    bound = max(x.shape[2:]) / 4
    offsets = _conv(state, f"{name}.offset_conv", x).clamp(-bound, bound)
    return deform_conv2d(x, offsets, state[f"{name}.regular_conv.weight"], padding=(1, 1))


def _block(state: State, name: str, x: Tensor) -> Tensor:
    def conv_and_norm(index: int, x: Tensor) -> Tensor:
        fields = ("running_mean", "running_var", "weight", "bias")
        norm = [state[f"{name}.bn{index}.{field}"] for field in fields]
        return F.batch_norm(_conv(state, f"{name}.conv{index}", x), *norm)

    y = conv_and_norm(2, F.selu(conv_and_norm(1, x), inplace=True))
    if f"{name}.downsample.weight" in state:
        y += _conv(state, f"{name}.downsample", x)
    return F.selu(y, inplace=True)


def _dense_maps(state: State, x: Tensor) -> tuple[Tensor, Tensor]:
    size, maps = x.shape[2:], []
    for block, pool in enumerate((1, 2, 4, 4), start=1):
        x = _block(state, f"block{block}", F.avg_pool2d(x, pool) if pool > 1 else x)
        y = F.selu(_conv(state, f"conv{block}", x), inplace=True)
        maps.append(F.interpolate(y, size, mode="bilinear", align_corners=True) if pool > 1 else y)
    x = joined = torch.cat(maps, 1)
    for index in (0, 2, 4):
        x = F.selu(_conv(state, f"score_head.{index}", x), inplace=True)
    return _conv(state, "score_head.6", x).sigmoid(), F.normalize(joined)


def _sample(x: Tensor, points: Tensor) -> Tensor:
    """From points of `(K, M, [x, y])` in pixels, to `(K, M, C)`."""
    grid = 2 * points / (torch.tensor(x.shape[:1:-1]) - 1) - 1
    return F.grid_sample(x, grid[None], align_corners=True)[0].permute(1, 2, 0)


def _window(radius: int) -> Tensor:
    steps = torch.arange(-radius, radius + 1)
    return torch.cartesian_prod(steps, steps).flip(1)


def _around(x: Tensor, pixels: Tensor, radius: int) -> Tensor:
    """`(C, K, taps)`. Keypoints keep away from the border, so clamping seldom acts."""
    columns, rows = (pixels[:, None] + _window(radius)).unbind(-1)
    inside = (rows >= 0) & (rows < x.shape[2]) & (columns >= 0) & (columns < x.shape[3])
    return x[0][:, rows.clamp(0, x.shape[2] - 1), columns.clamp(0, x.shape[3] - 1)] * inside


def _keypoints(scores: Tensor, count: int) -> Tensor:
    def top(x: Tensor) -> Tensor:
        return F.max_pool2d(x, 5, 1, 2)

    kept = scores == top(scores)
    for _ in range(2):
        covered = top(kept.float()) > 0
        rest = scores.masked_fill(covered, 0)
        kept |= ~covered & (rest == top(rest))
    inner = (scores * kept)[0, 0, 2:-2, 2:-2]
    places = inner.flatten().topk(count).indices
    pixels = torch.stack([places % inner.shape[1], places // inner.shape[1]], 1) + 2
    return pixels + (_around(scores, pixels, 2)[0] / 0.1).softmax(1) @ _window(2).float()


def _descriptors(state: State, features: Tensor, points: Tensor) -> Tensor:
    patches = _around(features, points.long(), 1).transpose(0, 1).unflatten(2, (3, 3))
    first = [state[f"desc_head.offset_conv.0.{field}"] for field in ("weight", "bias")]
    offsets = _conv(state, "desc_head.offset_conv.2", F.selu(F.conv2d(patches, *first)))
    bound = max(features.shape[2:]) / 4
    offsets = offsets.clamp(-bound, bound).reshape(len(points), 2, -1).mT
    samples = _sample(features, points[:, None] + offsets)
    mixed = F.selu(F.linear(samples, state["desc_head.sf_conv.weight"].flatten(1)))
    return F.normalize(mixed.flatten(1) @ state["desc_head.agg_weights"].flatten(0, 1))


@torch.inference_mode()
def features(state: State, photograph: Tensor, count: int) -> tuple[Tensor, ...]:
    """The fields of our `Features`, for `(1, 3, H, W)` bytes whose sides are multiples of 32."""
    score_map, joined = _dense_maps(state, photograph / 255)
    points = _keypoints(score_map, count)
    scores = _sample(score_map, points[:, None]).flatten()
    return points, _descriptors(state, joined, points), scores, score_map[0, 0]
