"""Unchanged PyTorch modules on JAX, against the same modules in PyTorch."""

import doctest
import importlib
import itertools
import re
import sys

import jax
import numpy as np
import pytest
import torch
import torchax
import torchax.export
from numpy.testing import assert_allclose
from torch.nn.functional import grid_sample
from torchvision import ops

import jax_dcn.torchax


@pytest.fixture(autouse=True)
def _registered():
    torch.manual_seed(0)
    jax_dcn.torchax.register()


class Call(torch.nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, *inputs):
        return self.function(*inputs, **self.options)


def assert_equals_pytorch(module, inputs, implementation):
    """In its result under `jit`, and in the gradients of its parameters and inputs."""
    state, apply = torchax.extract_jax(module)
    arrays = tuple(tensor.numpy().copy() for tensor in inputs)
    result = module(*(tensor.requires_grad_() for tensor in inputs))
    cotangent = torch.randn(result.shape)
    result.backward(cotangent)

    def gradient(tensor):
        return (torch.zeros_like(tensor) if tensor.grad is None else tensor.grad).numpy()

    def step(state, arrays):
        result, pull = jax.vjp(apply, state, arrays)
        return result, pull(cotangent.numpy())

    parameters = {name: gradient(tensor) for name, tensor in module.named_parameters()}
    expected = result.detach().numpy(), (parameters, tuple(map(gradient, inputs)))
    lowered = jax.jit(step).lower(state, arrays)
    # torchax has a `grid_sample` of its own, whose results would pass too.
    assert ("jax_dcn_cpu" in lowered.as_text()) == (implementation == "ffi")
    found = lowered.compile()(state, arrays)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, rtol=0, atol=1e-4, strict=True), found, expected
    )


@pytest.mark.parametrize("modulated", [False, True])
def test_deform_conv2d(modulated, implementation):
    # Each pair differs between the axes, so that no two arguments can be swapped unnoticed.
    layer = ops.DeformConv2d(6, 4, (3, 2), (2, 1), (3, 0), (1, 4), groups=2, bias=modulated)
    inputs = [torch.randn(2, 6, 7, 9), 2 * torch.randn(2, 36, 6, 5), torch.rand(2, 18, 6, 5)]
    assert_equals_pytorch(layer, inputs[: 2 + modulated], implementation)


def test_deform_conv2d_with_the_zero_offsets_that_training_starts_from(implementation):
    inputs = [torch.randn(1, 2, 4, 5), torch.zeros(1, 18, 4, 5)]
    assert_equals_pytorch(ops.DeformConv2d(2, 3, 3, padding=1), inputs, implementation)


BOXES = [[1, 0.7, 1.2, 15.1, 9.3], [0, -3.3, 4.1, 8.2, 19.9], [1, 5.2, 5.1, 5.9, 6.3]]


@pytest.mark.parametrize(("ratio", "aligned"), [(2, True), (-1, False)])
def test_roi_align(ratio, aligned, implementation):
    inputs = [torch.randn(2, 3, 8, 10), torch.tensor(BOXES)]
    assert_equals_pytorch(ops.RoIAlign((2, 3), 0.5, ratio, aligned), inputs, implementation)


def test_roi_align_of_a_list_of_boxes(implementation):
    module = Call(lambda x, *boxes: ops.roi_align(x, list(boxes), 2, 0.5))
    inputs = [torch.randn(2, 3, 8, 10), *torch.tensor(BOXES)[:, 1:].split(2)]
    assert_equals_pytorch(module, inputs, implementation)


@pytest.mark.parametrize(
    ("rank", "mode", "padding_mode"),
    [
        *itertools.product(
            [2], ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]
        ),
        (3, "bilinear", "zeros"),
        (3, "nearest", "reflection"),
    ],
)
def test_grid_sample(rank, mode, padding_mode, implementation):
    options = {
        "mode": mode,
        "padding_mode": padding_mode,
        "align_corners": padding_mode == "border",
    }
    inputs = [torch.randn(2, 3, *(5, 6, 4)[:rank]), torch.randn(2, *(3, 4, 2)[:rank], rank)]
    assert_equals_pytorch(Call(grid_sample, **options), inputs, implementation)


def test_a_module_moved_to_the_jax_device_runs_eagerly_and_compiled():
    layer, inputs = ops.DeformConv2d(2, 3, 3), [torch.randn(1, 2, 5, 5), torch.randn(1, 18, 3, 3)]
    expected = layer(*inputs).detach()
    with torchax.default_env():
        layer, moved = layer.to("jax"), [tensor.to("jax") for tensor in inputs]
        found = [run(*moved).jax() for run in (layer, torchax.compile(layer))]
    assert_allclose(found, [expected] * 2, rtol=0, atol=1e-4)


# Each of these takes an image of (2, 2, 4, 4), and gives a result of that shape.
SAME_SHAPE = {
    "deform_conv2d": lambda x: ops.deform_conv2d(x, x.sin(), x[:, :, :1, :1].cos()),
    "roi_align": lambda x: ops.roi_align(x, torch.cat([x[:, 0, 0, :1] * 0, x[:, 1, 0]], 1), 4),
    "grid_sample": lambda x: grid_sample(x, x.permute(0, 2, 3, 1), align_corners=False),
    "grid_sample_3d": lambda x: grid_sample(
        x.unsqueeze(2), torch.cat([x, x[:, :1]], 1).permute(0, 2, 3, 1)[:, None], align_corners=True
    ).sum(2),
}


@pytest.mark.parametrize("name", SAME_SHAPE)
def test_inference_mode(name):
    x = torch.randn(2, 2, 4, 4)
    with torchax.default_env(), torch.inference_mode():
        found = SAME_SHAPE[name](x.to("jax")).jax()
    assert_allclose(found, SAME_SHAPE[name](x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", SAME_SHAPE)
def test_torchax_export(name):
    x = torch.randn(2, 2, 4, 4)
    program = torch.export.export(Call(SAME_SHAPE[name]), (x,))
    state, apply = torchax.export.exported_program_to_jax(program)
    (found,) = jax.jit(apply)(state, (x.numpy(),))
    assert_allclose(found, SAME_SHAPE[name](x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", SAME_SHAPE)
def test_backward_says_to_use_jax(name):
    with torchax.default_env():
        x = torch.randn(2, 2, 4, 4).to("jax").requires_grad_()
        loss = (x + SAME_SHAPE[name](x)).sum()
        with pytest.raises(NotImplementedError, match="Take gradients with JAX"):
            loss.backward()


def test_plain_tensors_stay_with_pytorch():
    x, boxes = torch.randn(2, 3, 8, 10), torch.tensor(BOXES)
    with torchax.default_env():
        found = ops.roi_align(x, boxes, 2)
    assert type(found) is torch.Tensor
    np.testing.assert_array_equal(found, ops.roi_align(x, boxes, 2))


def test_the_docstring():
    assert doctest.testmod(jax_dcn.torchax, globs={}) == (0, 6)


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchax", None)
    monkeypatch.delitem(sys.modules, "jax_dcn.torchax")
    with pytest.raises(ModuleNotFoundError, match=re.escape('pip install ".[torchax]"')):
        importlib.import_module("jax_dcn.torchax")
