"""The network against recorded results, and the rule that pairs its keypoints."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from flax_examples.aliked.matching import find_features, match
from flax_examples.aliked.network import ALIKED, Features
from tests.aliked.authors import AUTHORS, authors_weights, needs_authors_weights
from tests.aliked.weights import random_weights
from tests.native import ROOT


@pytest.fixture(autouse=True)
def _in_float32():
    with jax.enable_x64(False):
        yield


def test_random_weights_give_the_results_of_pytorch():
    recorded = np.load(ROOT / "tests" / "data" / "vectors" / "aliked.npz")
    found = find_features(ALIKED(random_weights()), recorded["image"], 20)
    for name, array in found._asdict().items():
        assert_allclose(array, recorded[name], rtol=0, atol=1e-4, err_msg=name)


@pytest.mark.examples
@needs_authors_weights
@pytest.mark.only("jnp", "ffi")
@pytest.mark.parametrize("size", ["t16", "n16"])
def test_the_authors_weights_give_the_recorded_results(size, implementation):
    recorded = np.load(AUTHORS / "reference.npz")
    found = find_features(ALIKED(authors_weights(size), implementation), recorded["image"], 100)
    for name in ("score_map", "keypoints", "descriptors"):
        expected = recorded[f"{size}/{name}"]
        assert_allclose(getattr(found, name), expected, rtol=0, atol=1e-4, err_msg=name)


def at_angles(degrees, score=1.0):
    radians = np.radians(degrees)
    descriptors = np.stack([np.cos(radians), np.sin(radians)], -1)
    return Features(descriptors, descriptors, np.full(len(degrees), score), None)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        pytest.param(at_angles([0, 90]), at_angles([95, 200, 5]), [[0, 2], [1, 0]], id="clear"),
        pytest.param(at_angles([0, 20]), at_angles([5, 180]), [[0, 0]], id="not mutual"),
        pytest.param(at_angles([0, 90]), at_angles([10, -11, 90]), [[1, 2]], id="ambiguous"),
        pytest.param(at_angles([0, 180]), at_angles([45, 180]), [[1, 1]], id="unlike"),
        pytest.param(at_angles([0, 90]), at_angles([0, 90], score=0.1), [], id="faint"),
        pytest.param(at_angles([]), at_angles([0, 90]), [], id="no keypoints"),
    ],
)
def test_only_distinct_pairs_match(first, second, expected):
    assert match(first, second).tolist() == expected


def two_views(right, wrong):
    """Two cameras' views of a cloud. Each pair is mutual, but too unlike to count as distinct."""
    random, count = np.random.default_rng(0), right + wrong
    cloud, shift = random.uniform((-1, -1, 2), (1, 1, 5), (count, 3)), np.array([0.4, 0.1, 0.2])
    first, second = (500 * seen[:, :2] / seen[:, 2:] for seen in (cloud, cloud + shift))
    second[right:] = random.uniform(-250, 250, (wrong, 2))
    own, other = np.split(np.eye(2 * count), 2)
    scores = np.ones(count)
    return Features(first, own, scores, None), Features(
        second, 0.6 * own + 0.8 * other, scores, None
    )


def test_pairs_that_are_not_distinct_match_if_they_share_a_geometry():
    found = match(*two_views(right=100, wrong=100))[:, 0]
    assert found[:100].tolist() == list(range(100))
    assert len(found) <= 105


@pytest.mark.parametrize("wrong", [8, 40, 1000])
def test_a_geometry_that_fits_by_chance_gives_no_matches(wrong):
    assert match(*two_views(right=0, wrong=wrong)).shape == (0, 2)
