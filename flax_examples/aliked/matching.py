"""Pairs the keypoints of two photographs."""

import cv2
import jax
import numpy as np
from jax.typing import ArrayLike

from flax_examples.aliked.network import ALIKED, Features

# These two thresholds are the authors'. A blank photograph has peaks too, but far lower ones.
MIN_SCORE, MIN_SIMILARITY = 0.2, 0.75
# Lowe's ratio test, without which unrelated photographs get a few matches by chance.
MAX_DISTANCE_RATIO = 0.8
MAX_EPIPOLAR_ERROR = 1.0  # In pixels.
# Some geometry fits a few pairs of any two photographs, and more where there are more to pick from.
CHANCE_COUNT, CHANCE_SHARE = 25, 0.1


def find_features(model: ALIKED, pixels: np.ndarray, top_k: int) -> Features:
    """Runs the network, and returns NumPy arrays without the rows that hold no keypoint."""
    keypoints, descriptors, scores, score_map = jax.device_get(model(pixels, top_k))
    real = scores > 0
    return Features(keypoints[real], descriptors[real], scores[real], score_map)


def match(first: Features, second: Features) -> np.ndarray:
    """Pairs of indices: mutual nearest neighbours that are distinct, or that share a geometry.

    Turning a photograph makes its descriptors less alike, so that few right pairs stay distinct.
    """
    similarity = np.asarray(first.descriptors @ second.descriptors.T)
    if min(similarity.shape) < 2:  # With no runner-up, nothing shows that a pair is distinct.
        return np.zeros((0, 2), int)
    rows, columns = np.arange(len(similarity)), similarity.argmax(1)
    best = similarity[rows, columns]
    runner_up = np.maximum(
        np.partition(similarity, -2, axis=1)[:, -2],
        np.partition(similarity, -2, axis=0)[-2, columns],
    )
    distinct = _distance(best) < MAX_DISTANCE_RATIO * _distance(runner_up)
    distinct &= best >= MIN_SIMILARITY
    mutual = similarity.argmax(0)[columns] == rows
    mutual &= np.minimum(first.scores, second.scores[columns]) > MIN_SCORE
    pairs = np.stack([rows, columns], -1)[mutual]
    fitting = _fit_one_geometry(first.keypoints[pairs[:, 0]], second.keypoints[pairs[:, 1]])
    return pairs[distinct[mutual] | fitting]


def _fit_one_geometry(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Which pairs of points fit two views of one rigid scene, if more do than would by chance."""
    first, second = np.asarray(first), np.asarray(second)
    none, chance = np.zeros(len(first), bool), CHANCE_COUNT + CHANCE_SHARE * len(first)
    if len(first) <= chance:
        return none
    matrix, fits = cv2.findFundamentalMat(
        first, second, cv2.USAC_MAGSAC, MAX_EPIPOLAR_ERROR, confidence=0.999, maxIters=10_000
    )
    return fits.ravel() > 0 if matrix is not None and fits.sum() > chance else none


def _distance(similarity: np.ndarray) -> np.ndarray:
    """The distance between two unit vectors that have this dot product."""
    return np.sqrt(np.maximum(2 - 2 * similarity, 0))
