"""The code of docs/torchax.md, and every model of its table, against PyTorch."""

import copy
import os
import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torchax
import torchvision
import transformers
from numpy.testing import assert_allclose
from torchvision.models.detection import mask_rcnn

from tests.torchax.tiny import backbone, redrawn, tiny_model

PAGE = (Path(__file__).parents[2] / "docs" / "torchax.md").read_text()
NEEDS = dict(re.findall(r"^\| (.*) \| (?:torchvision|transformers) \| .* \|(.*)\|$", PAGE, re.M))


@pytest.fixture
def page(monkeypatch):
    """The page's names. What its code changes in torchax ends with the test."""
    monkeypatch.setattr(torchax, "_env", None)
    torch.manual_seed(0)
    names = {}
    with mock.patch.dict(os.environ):
        exec("\n".join(re.findall(r"^```py\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)), names)
        yield names


def test_the_training_steps_are_pytorchs(page):
    model = page["model"]
    x, target = (torch.tensor(np.asarray(page[name])) for name in ("x", "target"))
    start = copy.deepcopy(model.state_dict())
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(x), target).backward()
        optimiser.step()
    assert set(page["params"]) == set(dict(model.named_parameters()))
    for name, array in page["params"].items():
        assert abs(array - start[name].numpy()).max() > 1e-3, name
        assert_allclose(array, model.state_dict()[name], rtol=0, atol=1e-4, err_msg=name)


class MaskHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = torchvision.ops.RoIAlign(14, 0.25, 2)
        self.head = mask_rcnn.MaskRCNNHeads(3, (8, 8), 1)
        self.predictor = mask_rcnn.MaskRCNNPredictor(8, 8, 3)

    def forward(self, x, boxes):
        return self.predictor(self.head(self.pool(x, boxes)))


def images(height=64, width=96):
    return torch.randn(2, 3, height, width)


def raft():
    model = torchvision.models.optical_flow.raft_small().eval()
    return model, (images(128, 128), images(128, 128)), {"num_flow_updates": 2}


def mask_head():
    boxes = torch.tensor([[1, 3.0, 5, 200, 90], [0, 40, 20, 70, 250]])
    return MaskHead().eval(), (images(), boxes), {}


def deformable_detr():
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone(transformers.ResNetConfig),
        **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 64),
        encoder_layers=1,
        decoder_layers=2,
        num_queries=6,
    )
    return redrawn(transformers.DeformableDetrForObjectDetection(config)), (images(),), {}


def mask2former():
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone(transformers.ResNetConfig, [1, 2, 3, 4]),
        **dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 64),
        **dict.fromkeys(["encoder_feedforward_dim", "dim_feedforward"], 16),
        encoder_layers=1,
        decoder_layers=2,
        num_queries=6,
    )
    return redrawn(transformers.Mask2FormerForUniversalSegmentation(config)), (images(),), {}


def d_fine():
    stages = dict.fromkeys(
        ["stage_in_channels", "stage_mid_channels", "stage_out_channels"], [8] * 4
    )
    config = transformers.HGNetV2Config(
        stem_channels=[3, 8, 8],
        hidden_sizes=[8] * 4,
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        out_indices=[2, 3, 4],
        **stages,
    )
    return tiny_model("DFine", backbone_config=config), (images(),), {}


MODELS = {
    "RAFT (`raft_small`)": raft,
    "Mask R-CNN's mask head, on one map": mask_head,
    "Deformable DETR": deformable_detr,
    "Mask2Former": mask2former,
    "RT-DETR": lambda: (tiny_model(), (images(),), {}),
    "RT-DETRv2": lambda: (tiny_model("RTDetrV2"), (images(),), {}),
    "D-FINE": d_fine,
}


def results(output):
    if not isinstance(output, dict):
        return output
    names = "logits", "pred_boxes", "class_queries_logits", "masks_queries_logits"
    return [output[name] for name in names if name in output]


def test_the_table_lists_the_tested_models():
    assert list(NEEDS) == list(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_the_table(name, page, monkeypatch):
    monkeypatch.setenv("JAX_DCN_IMPLEMENTATION", "ffi")
    model, inputs, options = MODELS[name]()
    with torch.no_grad():
        expected = results(model(*inputs, **options))
    state, apply = torchax.extract_jax(page["prepare"](model) if NEEDS[name].strip() else model)
    arrays = tuple(tensor.numpy() for tensor in inputs)
    if NEEDS[name].strip():  # A cache would keep this first trace's tracers for the next.
        jax.eval_shape(lambda *a: results(apply(*a)), state, arrays)
    lowered = jax.jit(lambda *a: results(apply(*a, options))).lower(state, arrays)
    # torchax has a `grid_sample` of its own, whose results would pass too.
    assert "jax_dcn_cpu" in lowered.as_text()
    assert len(expected) == 2
    for found, wanted in zip(lowered.compile()(state, arrays), expected, strict=True):
        assert wanted.std() > 0.01
        assert_allclose(found, wanted, rtol=0, atol=1e-4)
