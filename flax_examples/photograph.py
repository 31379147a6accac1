"""A photograph as a network sees it, and the way back to its own pixels."""

import math
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np


class Photograph(NamedTuple):
    pixels: np.ndarray  # Upright RGB bytes, perhaps shrunk.
    shrinkage: np.ndarray  # How many of the file's pixels each of these covers, as (x, y).

    def in_own_pixels(self, points: np.ndarray) -> np.ndarray:
        """Converts points in the shrunk photograph to the file's own pixels.

        Shrinking keeps the outer edges in place, which lie half a pixel beyond the pixels' centres.
        """
        return (points + 0.5) * self.shrinkage - 0.5


def read_photograph(path: Path, max_size: float = math.inf) -> Photograph:
    if not path.is_file():
        raise ValueError(f"There is no photograph at {path}.")
    pixels = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise ValueError(f"{path} is damaged, or is not in a format that OpenCV reads.")
    if pixels.dtype.kind != "u":
        raise ValueError(f"{path} has pixels of {pixels.dtype}; expected 8 to 16 unsigned bits.")
    # Cameras store 10, 12 or 14 bits in files of 16, so the brightest value tells the depth.
    pixels = np.right_shift(pixels, max(int(pixels.max()).bit_length() - 8, 0)).astype(np.uint8)
    own_size = np.array(pixels.shape[1::-1])
    size = np.maximum(np.rint(own_size * min(1, max_size / own_size.max())), 1).astype(int)
    shrunk = cv2.resize(pixels, size.tolist(), interpolation=cv2.INTER_AREA)
    return Photograph(shrunk, (own_size / size).astype(np.float32))
