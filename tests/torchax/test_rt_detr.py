"""The RT-DETR example with random weights, against the same model in PyTorch."""

import re
import subprocess
import sys
from pathlib import Path

import cv2
import jax
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from skimage import data

from flax_examples import rt_detr
from tests.torchax.tiny import tiny_model


def test_results_equal_pytorchs(implementation):
    model, images = tiny_model(), torch.randn(2, 3, 64, 96)
    output = model(images)
    state, detect = rt_detr.to_jax(model, implementation)
    lowered = jax.jit(detect).lower(state, images.numpy())
    assert ("jax_dcn_cpu" in lowered.as_text()) == (implementation == "ffi")
    logits, boxes = lowered.compile()(state, images.numpy())
    assert_allclose(logits, output.logits.detach(), rtol=0, atol=1e-4)
    assert_allclose(boxes, output.pred_boxes.detach(), rtol=0, atol=1e-4)


def test_gradients_equal_pytorchs(implementation):
    # In float64, because some gradients exceed 100, and float32 rounds their sums by about 1e-4.
    model, images = tiny_model().double(), torch.randn(2, 3, 64, 96).double()
    output = model(images)
    results = output.logits, output.pred_boxes
    cotangents = [torch.randn(tensor.shape).double() for tensor in results]
    torch.autograd.backward(results, cotangents)
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert expected["model.decoder.layers.0.encoder_attn.sampling_offsets.weight"].std() > 0.01

    def gradients(parameters, rest, images):
        _, pull = jax.vjp(lambda some: detect(rest | some, images), parameters)
        return pull(tuple(tensor.numpy() for tensor in cotangents))[0]

    with jax.enable_x64():
        state, detect = rt_detr.to_jax(model, implementation)
        parameters = {name: state.pop(name) for name in expected}
        found = jax.device_get(jax.jit(gradients)(parameters, state, images.numpy()))
    for name, tensor in expected.items():
        assert_allclose(found[name], tensor, rtol=0, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("options", [{}, {"anchor_image_size": [64, 64]}])
def test_a_model_can_be_traced_again(options):
    state, detect = rt_detr.to_jax(tiny_model(**options))
    for batch in (1, 2):
        with jax.checking_leaks():
            logits, _ = jax.eval_shape(detect, state, np.zeros((batch, 3, 64, 64), np.float32))
        assert logits.shape == (batch, 6, 3)


def run(folder, *flags):
    cv2.imwrite(folder / "a.png", data.coffee()[..., ::-1])
    arguments = [folder / "a.png", f"--model={folder}", f"--output={folder / 'boxes.png'}", *flags]
    command = [sys.executable, "-m", "flax_examples.rt_detr", *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=900)


def test_the_command_draws_pytorchs_boxes(tmp_path):
    model = tiny_model()
    processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 96})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    with torch.no_grad():
        output = model(**processor(data.coffee(), return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0, [(400, 600)])

    done = run(tmp_path, f"--threshold={expected['scores'][3:5].mean()}")
    assert done.returncode == 0, done.stderr
    assert "jax_dcn uses ffi" in done.stdout
    rows = re.findall(r"LABEL_(\d) \S+ at (.*)", done.stdout)
    assert [int(label) for label, _ in rows] == expected["labels"][:4].tolist()
    boxes = np.array([box.split() for _, box in rows], float)
    assert_allclose(boxes, expected["boxes"][:4], rtol=0, atol=0.06)  # One decimal is printed.
    first_colour = (180, 119, 31)  # Matplotlib's, as blue, green and red.
    assert (cv2.imread(tmp_path / "boxes.png") == first_colour).all(-1).sum() > 100


def test_another_kind_of_model_is_refused(tmp_path):
    transformers.RTDetrV2Config().save_pretrained(tmp_path)
    done = run(tmp_path)
    assert done.returncode == 1
    assert "type rt_detr_v2; expected rt_detr" in done.stderr
    assert "Traceback" not in done.stderr
