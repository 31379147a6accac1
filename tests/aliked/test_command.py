"""`python -m flax_examples.match`, run as a user runs it."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file
from skimage import data

from tests.aliked.authors import authors_weights, needs_authors_weights
from tests.aliked.weights import random_weights
from tests.native import ROOT

pytestmark = pytest.mark.examples


def run(folder, images, weights, *flags):
    for name, image in zip("ab", images, strict=True):
        cv2.imwrite(folder / f"{name}.png", image[..., ::-1])
    if weights:
        save_file(weights, folder / "weights.safetensors")
    files = {"weights": "weights.safetensors", "output": "matches.png", "save": "matches.npz"}
    arguments = [folder / "a.png", folder / "b.png", *flags]
    arguments += [f"--{flag}={folder / name}" for flag, name in files.items()]
    command = [sys.executable, "-m", "flax_examples.match", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)


def matched_points(folder):
    saved = np.load(folder / "matches.npz")
    return [saved[f"keypoints{side}"][saved["matches"][:, side]] for side in (0, 1)]


def test_a_photograph_matches_itself_with_random_weights(tmp_path):
    image = data.astronaut()[:150, :203]
    done = run(tmp_path, [image, image], random_weights(), "--top_k=30")
    assert done.returncode == 0, done.stderr
    assert "jax_dcn uses ffi" in done.stdout
    assert "30 and 30 keypoints, 30 matches" in done.stdout
    saved = np.load(tmp_path / "matches.npz")
    assert saved["descriptors0"].shape == saved["descriptors1"].shape == (30, 8)
    np.testing.assert_array_equal(*matched_points(tmp_path))
    assert cv2.imread(tmp_path / "matches.png").std() > 25


def test_missing_weights_get_a_message(tmp_path):
    done = run(tmp_path, [data.astronaut()] * 2, None)
    assert done.returncode == 1
    assert "github.com/Shiaoming/ALIKED" in done.stderr
    assert "Traceback" not in done.stderr


@needs_authors_weights
def test_matches_follow_a_known_homography(tmp_path):
    homography = np.array([[0.9, 0.15, 10], [-0.12, 0.95, 45], [2e-4, -1e-4, 1]])
    warped = cv2.warpPerspective(data.astronaut(), homography, (512, 512))
    done = run(tmp_path, [data.astronaut(), warped], authors_weights("n16"))
    assert done.returncode == 0, done.stderr
    first, second = matched_points(tmp_path)
    errors = np.linalg.norm(cv2.perspectiveTransform(first[None], homography)[0] - second, axis=1)
    assert len(errors) >= 200
    assert np.mean(errors <= 3) >= 0.8


@needs_authors_weights
def test_most_right_pairs_of_a_turned_photograph_are_kept(tmp_path):
    turn = cv2.getRotationMatrix2D((255.5, 255.5), 25, 1)
    turned = cv2.warpAffine(data.astronaut(), turn, (512, 512))
    done = run(tmp_path, [data.astronaut(), turned], authors_weights("n16"))
    assert done.returncode == 0, done.stderr

    def right(first, second):
        return np.linalg.norm(cv2.transform(first[None], turn)[0] - second, axis=1) <= 3

    saved = np.load(tmp_path / "matches.npz")
    mutual = cv2.BFMatcher(crossCheck=True).match(saved["descriptors0"], saved["descriptors1"])
    rows, columns = np.array([(pair.queryIdx, pair.trainIdx) for pair in mutual]).T
    possible = right(saved["keypoints0"][rows], saved["keypoints1"][columns]).sum()
    kept = right(*matched_points(tmp_path))
    assert kept.sum() >= possible / 2 >= 150
    assert kept.mean() >= 0.8


@needs_authors_weights
def test_a_photograph_6000_pixels_wide_is_matched_in_its_own_pixels(tmp_path):
    images = [data.coffee(), cv2.resize(data.coffee(), (6000, 4000))]
    done = run(tmp_path, images, authors_weights("t16"), "--max_size=600")
    assert done.returncode == 0, done.stderr
    small, large = matched_points(tmp_path)
    assert len(small) >= 200
    # Forgetting that pixels are counted from their centres would move every point by 4.5.
    assert abs(np.median(large - (10 * small + 4.5), axis=0)).max() < 1


@needs_authors_weights
@pytest.mark.parametrize("kind", ["blank", "unrelated"])
def test_photographs_with_nothing_in_common_have_no_matches(kind, tmp_path):
    blank = np.full((200, 300, 3), 128, np.uint8)
    images = [blank, blank] if kind == "blank" else [data.astronaut()[:400], data.coffee()[:, :512]]
    done = run(tmp_path, images, authors_weights("n16"))
    assert done.returncode == 0, done.stderr
    assert "no matches" in done.stdout
    assert np.load(tmp_path / "matches.npz")["matches"].shape == (0, 2)
