"""A toy task that needs no download: move a crop of a photograph by a fixed shift."""

import numpy as np
from skimage import data

_SIDE, _DOWN, _RIGHT = 16, 2, 3


def shifted_crops(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets, each `(count, 16, 16, 3)`."""
    image = (data.astronaut()[::4, ::4] / 255 - 0.5).astype(np.float32)
    corners = np.random.default_rng(seed).integers(len(image) - _SIDE - _RIGHT, size=(count, 2))

    def crops(corners: np.ndarray) -> np.ndarray:
        return np.stack([image[y : y + _SIDE, x : x + _SIDE] for y, x in corners])

    return crops(corners), crops(np.add(corners, (_DOWN, _RIGHT)))
