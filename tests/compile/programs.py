"""What is compiled, for any target. A further operator or shape is a row of `OPERATORS`."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from flax import nnx
from jax.sharding import AxisType

import jax_dcn
import jax_dcn.nnx
from benchmarks import workloads
from benchmarks.workloads import Workload

MODES = ("forward", "training", "reproducible")
DEFAULT_WORKSPACE = {"gpu": 256 << 20, "tpu": 64 << 20}


@dataclasses.dataclass(frozen=True)
class Operator:
    """`function(*arrays, **options)`, with the shapes that one device has."""

    function: Callable
    shapes: dict[str, tuple[int, ...]]  # In the order of the arguments.
    dtype: str = "bfloat16"
    workspace_bytes: int | None = None
    has_columns: bool = False  # Whether samples are written out, and then multiplied.
    shared: tuple[str, ...] = ("kernel",)  # The rest have a batch axis first.
    positions: tuple[str, ...] = ("offsets", "points", "flow", "boxes")  # In float32.
    summed: tuple[str, ...] = ("x", "value", "kernel")  # Their gradients add up in float32.
    interpolation: str = "linear"
    separable_call: str | None = (
        None  # The one call of RoIAlign or cubic sampling, for both passes.
    )
    scatters: bool = False  # Whether its forward pass is the backward kernel.
    constant_bytes: int = 0  # What every mode fills and then reads, or adds to.

    @property
    def summed_bytes(self):
        return sum(4 * math.prod(self.shapes[name]) for name in self.summed if name in self.shapes)

    def lower(self, mode, mesh):
        options = {"reproducible": mode == "reproducible", "workspace_bytes": self.workspace_bytes}
        function = functools.partial(self.function, **options)
        arrays = [
            (shared if name in self.shared else batched)(
                mesh, shape, "float32" if name in self.positions else self.dtype
            )
            for name, shape in self.shapes.items()
        ]
        return _lower(function, arrays, mode, mesh)


def shared(mesh, shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))


def batched(mesh, shape, dtype):
    """Each device gets `shape`."""
    sharding = jax.NamedSharding(mesh, jax.P("batch"))
    return jax.ShapeDtypeStruct((mesh.size * shape[0], *shape[1:]), dtype, sharding=sharding)


def _replicated(mesh, tree):
    return jax.tree.map(lambda leaf: shared(mesh, leaf.shape, leaf.dtype), tree)


def _lower(function, arrays, mode, mesh):
    if mode == "forward":
        return jax.jit(function).lower(*arrays)

    def step(cotangent, *arrays):
        result, pull = jax.vjp(function, *arrays)
        return result, pull(cotangent)

    result = jax.eval_shape(function, *arrays)
    cotangent = batched(mesh, (len(result) // mesh.size, *result.shape[1:]), result.dtype)
    return jax.jit(step).lower(cotangent, *arrays)


def _window(function, workload, **kernel):
    samples = (workload.batch, *workload.out, workload.offset_groups, workload.size**workload.rank)
    x = (workload.batch, *workload.space, workload.channels)
    shapes = {"x": x, **kernel, "offsets": (*samples, workload.rank), "mask": samples}
    return functools.partial(function, strides=workload.stride), shapes


def conv(workload, shapes=(), **options):
    groups = workload.feature_groups
    kernel = (*[workload.size] * workload.rank, workload.channels // groups, workload.features)
    function = functools.partial(jax_dcn.deform_conv, feature_group_count=groups)
    function, usual = _window(function, workload, kernel=kernel)
    depthwise = groups == workload.channels == workload.features
    return Operator(function, usual | dict(shapes), has_columns=not depthwise, **options)


def unfiltered(function, workload, **options):
    function = functools.partial(function, kernel_size=(workload.size,) * workload.rank)
    return Operator(*_window(function, workload), **options)


def attention(queries, **options):
    levels = ((80, 80), (40, 40), (20, 20))

    def function(value, points, weights, **options):
        return jax_dcn.deform_attention(value, levels, points, weights, **options)

    samples = (2, queries, 8, 12)
    shapes = {"value": (2, 8400, 256), "points": (*samples, 2), "weights": samples}
    return Operator(function, shapes, **options)


def warp(*shape, **options):
    function = functools.partial(jax_dcn.warp, **options)
    return Operator(
        function,
        {"x": shape, "flow": (*shape[:-1], len(shape) - 2)},
        separable_call="cubic" if options.get("interpolation") == "cubic" else None,
        interpolation=options.get("interpolation", "linear"),
    )


def points(**options):
    function = functools.partial(jax_dcn.sample_points, **options)
    return Operator(
        function,
        {"x": (2, 256, 256, 64), "points": (2, 12544, 2)},
        separable_call="cubic" if options.get("interpolation") == "cubic" else None,
        interpolation=options.get("interpolation", "linear"),
    )


def transposed(workload):
    usual = conv(workload).shapes
    function = functools.partial(
        jax_dcn.deform_conv_transpose, output_shape=workload.space, strides=workload.stride
    )
    shapes = usual | {"x": (workload.batch, *workload.out, workload.features)}
    # The result's sum in float32, and the bfloat16 zeros that stand for the convolution's x.
    constants = 6 * math.prod(usual["x"])
    return Operator(function, shapes, summed=("kernel",), scatters=True, constant_bytes=constants)


def regions(ratio):
    function = functools.partial(jax_dcn.roi_align, output_size=7, sampling_ratio=ratio)
    shapes = {"x": (2, 100, 168, 256), "boxes": (2, 256, 4), "offsets": (2, 256, 7, 7, 2)}
    return Operator(function, shapes, separable_call="pool")


C3, C4, *_ = workloads.LAYERS
AWKWARD = (
    Workload("prime_rows", 1, (1, 40009), 128, 128),
    Workload("odd_everything", 3, (97, 131), 67, 45),
    Workload("three_channels", 2, (540, 960), 3, 8),
    Workload("two_feature_groups", 2, (101, 167), 128, 192, feature_groups=2, offset_groups=4),
    Workload("depthwise", 8, (113, 111), 96, 96, size=5, feature_groups=96),
    Workload("depth_multiplier", 2, (100, 168), 64, 128, feature_groups=64),
)
STAGES = workloads.aggregations(batch=64, group_channels=16)

OPERATORS = {
    **{w.name: conv(w) for w in (*workloads.LAYERS, *workloads.EXTRAS, *AWKWARD)},
    "float32": conv(C3, dtype="float32"),
    "small_workspace": conv(C4, workspace_bytes=8 << 20),
    "broadcast_taps": conv(C3, {"offsets": (2, 100, 168, 1, 1, 2)}),
    "broadcast_groups": conv(
        dataclasses.replace(C3, offset_groups=8), {"mask": (2, 100, 168, 1, 9)}
    ),
    **{f"aggregate_{w.name}": unfiltered(jax_dcn.deform_aggregate, w) for w in STAGES},
    "aggregate_32_a_group": unfiltered(jax_dcn.deform_aggregate, workloads.aggregations(64)[0]),
    "sample": unfiltered(jax_dcn.deform_sample, C3),
    "attention_decoder": attention(300),
    "attention_encoder": attention(8400),
    "warp_features": warp(2, 180, 320, 64),
    "warp_colour": warp(2, 540, 960, 3, border=("edge", "wrap")),
    "warp_volume": warp(1, 96, 96, 96, 1),
    "warp_cubic": warp(2, 540, 960, 3, interpolation="cubic"),
    "points": points(),
    "points_nearest": points(interpolation="nearest"),
    "points_cubic": points(interpolation="cubic", border="reflect"),
    "transposed": transposed(C3),
    "splat": Operator(
        jax_dcn.splat,
        {"x": (2, 180, 320, 64), "flow": (2, 180, 320, 2)},
        summed=(),
        scatters=True,
        constant_bytes=6 * 2 * 180 * 320 * 64,
    ),
    "roi_align": regions(2),
    "roi_align_adaptive": regions(None),
}

# Training steps that take several tiles, one tile, and a single call.
_LARGE_BATCH = dataclasses.replace(C3, batch=16)
DATA_PARALLEL = {
    "tiles": conv(_LARGE_BATCH),
    "small_tiles": conv(_LARGE_BATCH, workspace_bytes=16 << 20),
    **{name: OPERATORS[name] for name in (C4.name, "attention_encoder", "roi_align")},
}

_ROWS = dict.fromkeys(("offsets", "mask", "points", "weights", "flow", "boxes", "result"), 1)
_HEADS = dict.fromkeys(("value", "points", "weights", "result"), 2)
_GROUPS = dict.fromkeys(("x", "offsets", "mask", "result"), 3)
_RAFT = {"x": (1, 56, 128, 256), "queries": (1, 56, 128, 256), "points": (1, 56, 128, 2)}
# An operator, the sharded axis of some of its arrays, and the kind of mesh.
SHARDED = {
    **{
        f"{name}_{kind.name}": (OPERATORS[name], _ROWS, kind)
        for name in ("centernet", "attention_encoder", "warp_cubic", "warp_features", "roi_align")
        for kind in (AxisType.Auto, AxisType.Explicit)
    },
    "correlate": (
        Operator(functools.partial(jax_dcn.correlate, window=9), _RAFT),
        _ROWS | {"queries": 1},
        AxisType.Auto,
    ),
    "heads": (OPERATORS["attention_encoder"], _HEADS, AxisType.Explicit),
    "groups": (OPERATORS["aggregate_32_a_group"], _GROUPS, AxisType.Explicit),
    "features": (OPERATORS["birefnet"], {"kernel": 3, "result": 3}, AxisType.Explicit),
}


def placed(operator, axes, mesh):
    """The cotangent, and then the operands."""

    def like(name, shape):
        spec = jax.P(*[None] * axes[name], "all") if name in axes else jax.P()
        dtype = "float32" if name in operator.positions else operator.dtype
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    arrays = [like(name, shape) for name, shape in operator.shapes.items()]
    return like("result", jax.eval_shape(operator.function, *arrays).shape), *arrays


def lower_sharded(operator, axes, mesh):
    def step(cotangent, *arrays):
        result, pull = jax.vjp(operator.function, *arrays)
        return result, pull(cotangent)

    return jax.jit(step).lower(*placed(operator, axes, mesh))


BLOCKS = {
    f"{kind.__name__}_{stage.name}": (kind, stage)
    for kind in (jax_dcn.nnx.DCNv3, jax_dcn.nnx.DCNv4)
    for stage in (STAGES[0], STAGES[-1])
}


def lower_block(kind, stage, mode, mesh):
    options = {"offset_groups": stage.offset_groups, "offset_scale": 2.0, "dtype": jnp.bfloat16}
    block = nnx.eval_shape(lambda: kind(stage.channels, **options, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(block)
    x = batched(mesh, (stage.batch, *stage.space, stage.channels), jnp.bfloat16)
    arrays = [_replicated(mesh, state), x]
    return _lower(lambda state, x: nnx.merge(graph, state)(x), arrays, mode, mesh)


def _import_example(name):
    """The examples' flags have the same names, so each must be gone before the next import."""
    module = importlib.import_module(f"flax_examples.{name}")
    for flag in flags.FLAGS.get_flags_for_module(module.__name__)[:]:
        if flag.name in flags.FLAGS and flags.FLAGS[flag.name] is flag:
            delattr(flags.FLAGS, flag.name)
    return module


def lower_stereo(mesh):
    stereo = _import_example("stereo")
    graph, params = nnx.split(nnx.eval_shape(lambda: stereo.Network(True, nnx.Rngs(0))))
    adam = stereo.optimizer(1500)
    state = _replicated(mesh, (params, jax.eval_shape(adam.init, params)))
    size = (stereo.BATCH, stereo.HEIGHT, stereo.WIDTH)
    batch = stereo.Pairs(*(batched(mesh, (*size, width), jnp.float32) for width in (3, 1, 3, 1)))
    return stereo.training_step(graph, adam).lower(*state, batch)


def _resnet18_weights():
    """Ones, with the names and shapes of timm's checkpoint."""
    shapes = {"fc.weight": (1000, 512), "fc.bias": (1000,)}

    def add(conv, norm, outputs, inputs, size):
        shapes[f"{conv}.weight"] = (outputs, inputs, size, size)
        for field in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm}.{field}"] = (outputs,)

    add("conv1", "bn1", inputs := 64, 3, 7)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            add(f"{block}.conv1", f"{block}.bn1", width, inputs, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            if inputs != width:
                add(f"{block}.downsample.0", f"{block}.downsample.1", width, inputs, 1)
            inputs = width
    return {name: np.ones(shape, np.float32) for name, shape in shapes.items()}


def lower_resnet(mesh):
    resnet = _import_example("resnet")

    def build():
        model = resnet.ResNet18(_resnet18_weights())
        resnet.make_deformable(model)
        return model, resnet.start_fine_tuning(model)

    graph, state = nnx.split(nnx.eval_shape(build))

    def step(state, images, labels):
        objects = nnx.merge(graph, state)
        return resnet.step(*objects, images, labels), nnx.state(objects)

    images, labels = batched(mesh, (4, 224, 224, 3), jnp.float32), batched(mesh, (4,), jnp.int32)
    return jax.jit(step).lower(_replicated(mesh, state), images, labels)


# Each with its number of deformable layers.
EXAMPLES = {"stereo": (lower_stereo, 1), "resnet": (lower_resnet, 12)}
