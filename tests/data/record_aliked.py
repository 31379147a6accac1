"""Writes vectors/aliked.npz. Needs torchvision. Run it as `python -m tests.data.record_aliked`."""

from pathlib import Path

import numpy as np
import torch

from flax_examples.aliked.network import Features
from tests.aliked.weights import random_weights
from tests.data import aliked_torch

if __name__ == "__main__":
    image = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    state = {key: torch.tensor(array) for key, array in random_weights().items()}
    features = aliked_torch.features(state, torch.tensor(image).permute(2, 0, 1)[None], 20)
    arrays = dict(zip(Features._fields, map(np.asarray, features), strict=True))
    np.savez_compressed(Path(__file__).with_name("vectors") / "aliked.npz", image=image, **arrays)
