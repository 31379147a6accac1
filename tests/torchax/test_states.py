"""`from_torch` and `to_torch` with real tensors, which is here because it needs torch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jax_dcn import nnx


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
def test_a_modules_parameters_load_and_are_written_back(dtype):
    module = torch.nn.Conv1d(2, 2, 3)
    module.conv_offset = torch.nn.Conv1d(2, 6, 3)
    state = dict(module.to(getattr(torch, dtype)).named_parameters())
    expected = {name: value.detach().float().numpy().copy() for name, value in state.items()}
    options = {"style": "mmcv", "padding": 1, "offset_groups": 1}
    layer = nnx.DeformConv.from_torch(state, **options)
    for value in state.values():
        value.data.zero_()
    np.testing.assert_equal(layer.to_torch(style="mmcv"), expected)
    half = nnx.DeformConv.from_torch(expected, **options, param_dtype=jnp.bfloat16)
    module.load_state_dict(jax.tree.map(torch.from_numpy, half.to_torch(style="mmcv")))
    with pytest.raises(TypeError, match=r"state_dict\(\)"):
        nnx.DeformConv.from_torch(module, **options)
    for bias in (torch.ones(2, device="meta"), torch.ones(2).to_sparse(), torch.ones(2).int()):
        with pytest.raises(ValueError, match=r"^bias (cannot be read|has dtype int32)"):
            nnx.DeformConv.from_torch(state | {"bias": bias}, **options)
