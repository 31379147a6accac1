"""Detectors of transformers that are small enough to test, with random weights."""

import torch
import transformers


def backbone(config=transformers.RTDetrResNetConfig, stages=(2, 3, 4)):
    return config(
        embedding_size=8,
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=list(stages),
    )


def redrawn(model):
    """The initial weights are so small that neither the image nor the attention would matter."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, 0, parameter[0].numel() ** -0.5)
        elif name.endswith("weight"):
            torch.nn.init.uniform_(parameter, 1.25, 1.5)
    return model.eval()


def tiny_model(family="RTDetr", **options):
    torch.manual_seed(0)
    widths = ["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"]
    config = getattr(transformers, f"{family}Config")(
        encoder_in_channels=[8] * 3,
        decoder_in_channels=[16] * 3,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        decoder_layers=2,
        num_queries=6,
        num_labels=3,
        **{"backbone_config": backbone()} | dict.fromkeys(widths, 16) | options,
    )
    return redrawn(getattr(transformers, f"{family}ForObjectDetection")(config))
