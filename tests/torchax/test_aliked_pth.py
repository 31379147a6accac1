"""The matching example's reading of `.pth` files, which is here because it needs torch."""

import cv2
import numpy as np
import pytest
import torch
from skimage import data

from flax_examples.aliked.checkpoint import read_weights
from tests.aliked.authors import AUTHORS, authors_weights, needs_authors_weights
from tests.aliked.weights import random_weights
from tests.commands import documented, typed, with_the_examples


@pytest.mark.parametrize("nested", [False, True])
def test_a_saved_state_is_read(nested, tmp_path):
    state = {key: torch.tensor(array).bfloat16() for key, array in random_weights().items()}
    torch.save({"model": state, "epoch": 3} if nested else state, tmp_path / "a.pth")
    expected = {key: tensor.float().numpy() for key, tensor in state.items()}
    np.testing.assert_equal(read_weights(tmp_path / "a.pth"), expected)


@needs_authors_weights
@pytest.mark.parametrize("size", ["t16", "n16"])
def test_the_authors_files_give_the_weights_that_the_other_tests_use(size):
    expected = {k: v for k, v in authors_weights(size).items() if "num_batches" not in k}
    np.testing.assert_equal(read_weights(AUTHORS / f"aliked-{size}.pth"), expected)


@needs_authors_weights
def test_the_documented_commands(tmp_path):
    folder = with_the_examples(tmp_path)
    (folder / "aliked-n16.pth").symlink_to(AUTHORS / "aliked-n16.pth")
    for name, image in zip("ab", data.stereo_motorcycle(), strict=False):
        cv2.imwrite(folder / f"{name}.jpg", image[..., ::-1])
    typed(documented("docs/examples.md", "--weights aliked-n16.pth"), folder)
    assert len(np.load(folder / "matches.npz")["matches"]) > 500
    typed(documented("docs/examples.md", "save_file"), folder)
    copy, original = (read_weights(folder / f"aliked-n16.{end}") for end in ("safetensors", "pth"))
    np.testing.assert_equal(copy, original)
