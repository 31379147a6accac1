"""The examples, run as a user runs them."""

import re

import numpy as np
import pytest
from matplotlib import image

from tests.commands import documented, typed, with_the_examples

pytestmark = pytest.mark.examples


@pytest.fixture
def run(tmp_path):
    """Types a command of the page. Flags only shorten those that would train for minutes."""
    folder = with_the_examples(tmp_path)

    def type_in(words, flags=""):
        return typed(f"{documented('docs/examples.md', words).rstrip()} {flags}", folder)

    return type_in


def numbers(pattern, output):
    return [float(match) for match in re.findall(pattern, output)]


def losses(output):
    return numbers(r"step \d+: loss ([^\s,]+)", output)


def test_stereo_reaches_its_targets(run, tmp_path):
    output = run("flax_examples.stereo")
    (plain,), (deformable,) = (numbers(rf"{n}: (\S+) dB", output) for n in ("plain", "deformable"))
    assert "jax_dcn uses ffi" in output
    assert deformable >= 21
    assert deformable - plain >= 2.5
    assert image.imread(tmp_path / "stereo.png")[..., :3].std() > 0.1


def test_attention_learns_to_look_outside_the_holes(run, tmp_path):
    output = run("flax_examples.attention", "--steps=400")
    fixed, learned = numbers(r"(\S+) dB", output)
    assert learned - fixed >= 1.5
    assert numbers(r"(\d+)% of the weight", output)[1] >= 95
    assert image.imread(tmp_path / "attention.png")[..., :3].std() > 0.1


def test_resnet_converts_shards_trains_resumes_and_exports(run):
    output = run("=4 python -m flax_examples.resnet", "--size=128 --steps=3")
    before, after = numbers(r"(\d+) before", output), numbers(r"(\d+) after", output)
    assert before == after
    assert 281 <= before[0] <= 285  # ImageNet's domestic cats.
    assert numbers(r"logit: (\S+)", output)[0] < 1e-4
    first, second, third = losses(output)
    assert first > second > third  # The last two follow the checkpoint.
    # The weights and Adam's two moments are 37 million numbers.
    assert numbers(r"Each of 4 device\(s\) holds (\S+) million", output)[0] < 37 / 4 * 1.05
    assert numbers(r"logits differ by (\S+)", output)[0] < 1e-4


def test_linen_ensemble_learns(run):
    output = run("flax_examples.linen_transforms")
    assert losses(output)[-1] < losses(output)[0] / 2
    norms = np.array(re.search(r"norms: (.*)", output)[1].split(), float)
    assert len(set(norms)) == 8
    assert (norms > 0).all()


@pytest.mark.parametrize("name", ["data_parallel", "feature_grid"])
def test_two_processes_get_the_losses_of_one(run, name):
    alone, together = run(f"flax_examples.{name}"), run(f"{name} --coordinator")
    assert losses(alone)[-1] < losses(alone)[0]
    assert together.count("4 device(s) in 2 process(es)") == 2
    for step, loss in enumerate(losses(alone)):
        found = numbers(rf"step {step}: loss ([^\s,]+)", together)
        np.testing.assert_allclose(found, [loss, loss], rtol=1e-4, strict=True)
