"""The shape of the kernel of `DeformConv` and `DeformConvTranspose`."""

from jax_dcn._checks.arguments import integer
from jax_dcn._layers import window
from jax_dcn._layers.common import check_divides
from jax_dcn._layers.options import AnyConv, TransposeOptions


def _has_inputs_last(layer: AnyConv) -> bool:
    return isinstance(layer, TransposeOptions) and layer.transpose_kernel


def kernel_shape(layer: AnyConv, in_features: int, out_features: int) -> tuple[int, ...]:
    """Raises unless the layer's groups divide the features."""
    inputs = integer("in_features", in_features, 0), "input features"
    outputs = integer("the number of output features", out_features, 0), "output features"
    moved = outputs if isinstance(layer, TransposeOptions) else inputs
    check_divides("offset_groups", layer.offset_groups, *moved)
    for features in (inputs, outputs):
        check_divides("feature_group_count", layer.feature_group_count, *features)
    (rows, _), (columns, _) = (outputs, inputs) if _has_inputs_last(layer) else (inputs, outputs)
    return (*window.taps(layer), rows // layer.feature_group_count, columns)


def features_read(layer: AnyConv, shape: tuple[int, ...]) -> int:
    """The input features of a layer whose kernel has `shape`."""
    return shape[-1] if _has_inputs_last(layer) else shape[-2] * layer.feature_group_count
