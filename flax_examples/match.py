"""Matches two photographs with ALIKED, a pretrained keypoint network with deformable layers.

Usage: python -m flax_examples.match a.jpg b.jpg --weights aliked-n16.pth
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags, logging
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from flax_examples.aliked.checkpoint import read_weights
from flax_examples.aliked.matching import find_features, match
from flax_examples.aliked.network import ALIKED
from flax_examples.photograph import read_photograph
from jax_dcn import backend_info

WEIGHTS = flags.DEFINE_string("weights", "aliked-n16.pth", "A .pth or .safetensors checkpoint.")
OUTPUT = flags.DEFINE_string("output", "matches.png", "Where to write the picture.")
SAVE = flags.DEFINE_string("save", None, "An .npz file for the keypoints, descriptors and matches.")
TOP_K = flags.DEFINE_integer("top_k", 1000, "Keypoints in each photograph.", lower_bound=1)
MAX_SIZE = flags.DEFINE_integer(
    "max_size", 1024, "A photograph whose longer side exceeds this is shrunk to it.", lower_bound=1
)

_GAP, _PICTURE_WIDTH = 10, 1200  # In pixels.


def draw(images: Sequence[np.ndarray], ends: np.ndarray) -> Figure:
    """`ends` is `(matches, 2, [x, y])`: where each match lies in each of the two images."""
    starts = (0, images[0].shape[1] + _GAP)
    height, width = max(len(image) for image in images), starts[1] + images[1].shape[1]
    canvas = np.full((height, width, 3), 255, np.uint8)
    for image, start in zip(images, starts, strict=True):
        canvas[: len(image), start : start + image.shape[1]] = image
    colours = colormaps["turbo"](ends[:, 0, 1] / len(images[0]))
    ends = ends + np.array([(start, 0) for start in starts])

    inches = np.array([width, height]) * _PICTURE_WIDTH / max(width, height) / 100
    figure = Figure(figsize=tuple(inches), dpi=100)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(canvas)
    axes.autoscale(False)
    axes.set_axis_off()
    # A few lines must be bold to be seen, and many must be faint to leave the photographs visible.
    weight = np.interp(len(ends), (50, 600), (1, 0.4))
    lines = LineCollection(list(ends), colors=colours, linewidths=1.2 * weight, alpha=weight)
    axes.add_collection(lines)
    x, y = ends.reshape(-1, 2).T
    axes.scatter(x, y, 9, colours.repeat(2, 0), edgecolors="k", linewidths=0.3)
    return figure


def main(arguments: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if len(arguments) != 3:
        raise app.UsageError(f"Expected two photographs, but got {list(arguments[1:])}.")
    try:
        photographs = [read_photograph(Path(path), MAX_SIZE.value) for path in arguments[1:]]
        weights = read_weights(Path(WEIGHTS.value))
    except ValueError as error:
        sys.exit(str(error))
    print(str(backend_info("auto")).splitlines()[0])
    model = ALIKED(weights)

    start = time.perf_counter()
    first, second = (find_features(model, each.pixels, TOP_K.value) for each in photographs)
    matches = match(first, second)
    print(
        f"{len(first.scores)} and {len(second.scores)} keypoints, {len(matches) or 'no'} matches, "
        f"in {time.perf_counter() - start:.1f} s with compilation"
    )

    ends = np.stack([first.keypoints[matches[:, 0]], second.keypoints[matches[:, 1]]], 1)
    try:
        draw([each.pixels for each in photographs], ends).savefig(OUTPUT.value)
        print(f"Wrote {OUTPUT.value}")
        if SAVE.value:
            with open(SAVE.value, "wb") as file:
                np.savez(
                    file,
                    keypoints0=photographs[0].in_own_pixels(np.asarray(first.keypoints)),
                    keypoints1=photographs[1].in_own_pixels(np.asarray(second.keypoints)),
                    descriptors0=first.descriptors,
                    descriptors1=second.descriptors,
                    matches=matches,
                )
            print(f"Wrote {SAVE.value}")
    except (OSError, ValueError) as error:
        sys.exit(f"The results cannot be written: {error}")


if __name__ == "__main__":
    app.run(main)
