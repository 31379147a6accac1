"""Makes a pretrained ResNet-18 deformable, and fine-tunes it as a large job would.

The weights are sharded over the devices, the blocks are rematerialised, and the convolutions run
in bfloat16. Training is saved and resumed half way, and the result is exported. The weights are
timm/resnet18.a1_in1k, downloaded from huggingface.co on the first run.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import app, flags, logging
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from skimage import data, transform

import jax_dcn.nnx
from jax_dcn.compat import kernel_from_oihw

STEPS = flags.DEFINE_integer("steps", 8, "Fine-tuning steps.", lower_bound=2)
SIZE = flags.DEFINE_integer("size", 224, "Side of the photographs, in pixels.", lower_bound=32)
OUTPUT = flags.DEFINE_string("output", "resnet_run", "Folder for the checkpoint and the export.")

PHOTOGRAPHS = (data.chelsea, data.coffee, data.rocket, data.astronaut)
Weights = Mapping[str, np.ndarray]


def load_conv(weights: Weights, name: str, stride: int = 1) -> nnx.Conv:
    kernel = kernel_from_oihw(weights[f"{name}.weight"])
    size, _, inputs, outputs = kernel.shape
    return nnx.Conv(
        inputs,
        outputs,
        (size, size),
        stride,
        padding=size // 2,  # Not "SAME", which at stride 2 pads differently from PyTorch.
        use_bias=False,
        kernel_init=lambda *_, **__: kernel,
        rngs=nnx.Rngs(0),
    )


class ConvNorm(nnx.Module):
    """A convolution, and a batch norm with frozen statistics, which a batch of four would spoil."""

    def __init__(self, weights: Weights, conv: str, norm: str, stride: int = 1) -> None:
        self.conv = load_conv(weights, conv, stride)
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        shift = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
        self.scale, self.shift = nnx.BatchStat(scale), nnx.BatchStat(shift)

    def __call__(self, x: jax.Array) -> jax.Array:
        # Flax's convolution must be told its result's sharding, once its kernel is sharded.
        y = self.conv(x, out_sharding=jax.typeof(x).sharding)
        return (y * self.scale[...] + self.shift[...]).astype(y.dtype)


class Block(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        shrinks = f"{name}.downsample.0.weight" in weights
        self.first = ConvNorm(weights, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1)
        self.second = ConvNorm(weights, f"{name}.conv2", f"{name}.bn2")
        self.shortcut = nnx.data(None)
        if shrinks:
            self.shortcut = ConvNorm(weights, f"{name}.downsample.0", f"{name}.downsample.1", 2)

    @nnx.remat(policy=jax_dcn.results_saveable)
    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet18(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.stem = ConvNorm(weights, "conv1", "bn1", 2)
        names = [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]
        self.blocks = nnx.List([Block(weights, name) for name in names])
        self.head, self.bias = nnx.Param(weights["fc.weight"].T), nnx.Param(weights["fc.bias"])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        x = x.mean(axis=(1, 2), dtype=jnp.float32)
        return jnp.dot(x, self.head[...], out_sharding=jax.typeof(x).sharding) + self.bias[...]


def make_deformable(model: ResNet18) -> None:
    def is_late_3x3(path: tuple[Any, ...], conv: nnx.Conv) -> bool:
        return conv.kernel_size == (3, 3) and conv.out_features > 64

    jax_dcn.nnx.make_deformable(model, is_late_3x3, implementation="auto", rngs=nnx.Rngs(0))


def shard_weights(model: ResNet18) -> None:
    """Shards each kernel along its longest axis, and replicates the vectors."""

    def place(array: jax.Array) -> jax.Array:
        axes = [None] * int(np.argmax(array.shape)) + ["data"] if array.ndim > 1 else []
        return jax.device_put(array, jax.P(*axes))

    nnx.update(model, jax.tree.map(place, nnx.state(model)))


def start_fine_tuning(model: ResNet18) -> nnx.Optimizer:
    model.set_attributes(dtype=jnp.bfloat16)  # The parameters and the offsets stay in float32.
    return nnx.Optimizer(model, optax.adam(3e-5), wrt=nnx.Param)


def prepare(photograph: np.ndarray) -> np.ndarray:
    side = min(photograph.shape[:2])
    top, left = ((size - side) // 2 for size in photograph.shape[:2])
    square = transform.resize(photograph[top : top + side, left : left + side], (SIZE.value,) * 2)
    return ((square - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(np.float32)


@nnx.jit
def predict(model: ResNet18, images: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return model(images)


@nnx.jit
def step(
    model: ResNet18, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array
) -> jax.Array:
    def loss_of(model: ResNet18) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def train(model: ResNet18, optimizer: nnx.Optimizer, images: jax.Array, last: int) -> None:
    # A toy task: each photograph is a new class.
    labels = jax.device_put(np.arange(len(images)), jax.P("data"))
    for index in range(int(optimizer.step[...]), last):
        # Printing waits for the step. With many steps queued, JAX's CPU devices can deadlock.
        print(f"step {index}: loss {step(model, optimizer, images, labels):.4f}")


def export(model: ResNet18, images: np.ndarray) -> jax.export.Exported:
    """A program for one device, which holds the weights."""
    whole, checks = jax.device_get(model), jax_dcn.export_checks()
    program = jax.jit(lambda images: predict(nnx.clone(whole), images))
    return jax.export.export(program, disabled_checks=checks)(images)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    photographs, folder = np.stack([prepare(load()) for load in PHOTOGRAPHS]), Path(OUTPUT.value)
    mesh = jax.make_mesh((math.gcd(jax.device_count(), len(photographs)),), ("data",))

    def sharded_model() -> ResNet18:
        model = ResNet18(weights)
        make_deformable(model)
        shard_weights(model)
        return model

    before = np.asarray(predict(ResNet18(weights), photographs))
    with jax.set_mesh(mesh), ocp.StandardCheckpointer() as checkpointer:
        model, images = sharded_model(), jax.device_put(photographs, jax.P("data"))
        after = np.asarray(predict(model, images))
        for load, old, new in zip(PHOTOGRAPHS, before.argmax(-1), after.argmax(-1), strict=True):
            print(f"{load.__name__}: ImageNet class {old} before, {new} after")
        print(f"Largest change of a logit: {np.abs(after - before).max():.1e}")

        optimizer = start_fine_tuning(model)
        train(model, optimizer, images, STEPS.value // 2)
        checkpointer.save(folder.resolve() / "state", nnx.state((model, optimizer)), force=True)
        checkpointer.wait_until_finished()

        model = sharded_model()  # A restarted job would begin here.
        job = model, start_fine_tuning(model)
        nnx.update(job, checkpointer.restore(folder.resolve() / "state", nnx.state(job)))
        share = sum(a.addressable_data(0).size for a in jax.tree.leaves(job))
        print(f"Resumed. Each of {mesh.size} device(s) holds {share / 1e6:.1f} million numbers.")
        train(*job, images, STEPS.value)
        model.set_attributes(dtype=None)
        trained = np.asarray(predict(model, images))

    (folder / "resnet.export").write_bytes(export(model, photographs).serialize())
    program = jax.export.deserialize(bytearray((folder / "resnet.export").read_bytes()))
    print(f"Exported. Its logits differ by {np.abs(program.call(photographs) - trained).max():.1e}")


if __name__ == "__main__":
    app.run(main)
