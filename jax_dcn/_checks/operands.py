"""Checks the arrays that users pass, and says what the likely mistake was."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dcn._static.grid import Window
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import is_static

_FLOATS = tuple(map(jnp.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
_TO_CHANNELS_LAST = "move the channels last with jnp.moveaxis(x, 1, -1), or use jax_dcn.compat"


def as_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray | np.generic):
        # JAX refuses the other byte order, in which FITS and many medical files are read.
        if not value.dtype.isnative:
            value = value.astype(value.dtype.newbyteorder("="))
        if value.dtype.kind in "iu" and value.size:
            _check_integers_fit(name, value)
    return jnp.asarray(value)


def _check_integers_fit(name: str, value: Any) -> None:
    """Without x64, JAX would keep the low 32 bits of each integer, with no warning."""
    held = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
    for extreme in map(int, (value.min(), value.max()) if held.dtype != value.dtype else ()):
        if not held.min <= extreme <= held.max:
            raise ValueError(
                f"{name} has the value {extreme}, which {held.dtype} cannot hold. JAX keeps "
                f"{value.dtype} only with x64: call jax.config.update('jax_enable_x64', True)."
            )


def _array(name: str, value: Any) -> jax.Array:
    if not (hasattr(value, "dtype") or hasattr(value, "__jax_array__")):
        raise TypeError(f"{name} is {type(value).__name__}; expected a JAX or NumPy array.")
    return as_array(name, value)


def image(value: Any, interpolation: Any, name: str = "x") -> jax.Array:
    """An array of floats or, for nearest sampling, of integers or booleans too."""
    array = _array(name, value)
    if array.dtype.kind not in "biu":
        return float_array(name, array)
    if not isinstance(interpolation, str) or interpolation != "nearest":
        raise TypeError(
            f"{name} has dtype {array.dtype}, which only nearest sampling takes. Ask for that, or "
            f"convert it with {name}.astype(jnp.float32)."
        )
    return array


def integer_array(name: str, value: Any) -> jax.Array:
    array = _array(name, value)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {array.dtype}; expected integers.")
    return array


def float_array(name: str, value: Any) -> jax.Array:
    array = _array(name, value)
    if array.dtype not in _FLOATS:
        cure = f"Convert it with {name}.astype(jnp.float32)."
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            cure = "Treat the real and imaginary parts as separate channels."
        raise TypeError(
            f"{name} has dtype {array.dtype}; expected float16, bfloat16, float32 or float64. "
            + cure
        )
    return array


def take(x: jax.Array, index: Any, axis: int) -> jax.Array:
    """`jnp.take`, which would refuse a symbolic size that might be zero, such as `w // 2`."""
    if (missing := jax.core.max_dim(x.shape[axis], 1) - x.shape[axis]) != 0:
        x = jnp.pad(x, [(0, missing if other == axis else 0) for other in range(x.ndim)])
    return jnp.take(x, index, axis, mode="clip")


def promoted_dtype(*arrays: jax.Array) -> np.dtype:
    """By JAX's standard promotion, even where the user has chosen the strict one."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def spatial_shape(x: jax.Array, rank: int) -> tuple[int, ...]:
    if x.ndim < rank + 1:
        raise ValueError(
            f"x has shape {x.shape}; a {rank}D operator expects (*batch, *space, C) with {rank} "
            "spatial axes. Add a channel axis with x[..., None] if there is none."
        )
    require_static("x", x, x.shape[-1:], "channels")
    return x.shape[-rank - 1 : -1]


def require_static(name: str, array: jax.Array, sizes: tuple[int, ...], what: str) -> None:
    if not is_static(*sizes):
        raise ValueError(
            f"{name} has shape {array.shape}, but its {what} cannot be symbolic. Only batch axes, "
            "image sizes and counts of queries can."
        )


def taps_of(kernel: jax.Array) -> tuple[int, ...]:
    if not 3 <= kernel.ndim <= 5 or 0 in kernel.shape[:-2]:
        raise ValueError(
            f"kernel has shape {kernel.shape}; expected (*taps, C / feature_group_count, F) with "
            "1, 2 or 3 axes of taps, none of them empty."
        )
    require_static("kernel", kernel, kernel.shape, "axes")
    return kernel.shape[:-2]


def check_kernel(x: jax.Array, kernel: jax.Array, groups: int) -> None:
    rank, channels = kernel.ndim - 2, x.shape[-1]
    expected = kernel.shape[-2] * groups
    if channels != expected:
        leading = x.shape[-rank - 1]
        cures = []
        if leading in (expected, kernel.shape[1] * groups):
            cures.append(f"x looks channels-first: {_TO_CHANNELS_LAST}.")
        if kernel.shape[1] * groups in (channels, leading) and leading != expected:
            cures.append(_oihw_cure(rank))
        if not cures and channels % groups:
            raise ValueError(
                f"feature_group_count is {groups}, which does not divide the {channels} channels "
                f"of x {x.shape}. Choose a number of feature groups that does."
            )
        if not cures and kernel.shape[-2] and channels % kernel.shape[-2] == 0:
            cures.append(f"Did you mean feature_group_count={channels // kernel.shape[-2]}?")
        raise ValueError(
            f"x has shape {x.shape}, so {channels} channels, but kernel has shape {kernel.shape}, "
            f"which with feature_group_count={groups} expects {expected}. The layouts are "
            f"(*batch, *space, C) and (*taps, C / feature_group_count, F). {' '.join(cures)}"
        )
    if kernel.shape[-1] % groups:
        raise ValueError(
            f"feature_group_count is {groups}, which does not divide the {kernel.shape[-1]} output "
            f"features of kernel {kernel.shape}. Choose a number of feature groups that does."
        )


def _oihw_cure(rank: int) -> str:
    order = (*range(2, rank + 2), 1, 0)
    return f"kernel looks like PyTorch's OIHW layout: pass kernel.transpose{order}."


def check_bias(bias: jax.Array, features: int) -> None:
    if bias.shape != (features,):
        raise ValueError(
            f"bias has shape {bias.shape}; expected ({features},), a value for each output "
            "feature (the kernel's last axis)."
        )


def _flat_cure(name: str, channels: int, window: Window) -> str | None:
    """The error's advice for an array whose G, K and D axes are still one axis of `channels`."""
    taps, rank = window.tap_count, window.rank
    if name == "mask":
        fits = channels % taps == 0
        return f"It looks flat: pass mask.reshape(*mask.shape[:-1], -1, {taps})." if fits else None
    cures = []
    if channels % (rank * taps) == 0:
        cures.append(
            f"If these are flat offsets of {rank}*G*K channels, pass "
            f"offsets.reshape(*offsets.shape[:-1], -1, {taps}, {rank})."
        )
    if channels % ((rank + 1) * taps) == 0:
        cures.append(
            f"If this is a predictor's unsplit output of {rank + 1}*G*K channels, split it: the "
            f"first {channels // (rank + 1) * rank} are offsets, and the rest mask logits."
        )
    return " ".join(cures) or None


def _field_cure(name: str, shape: tuple[int, ...], x: jax.Array, window: Window) -> str:
    rank, taps = window.rank, window.tap_count
    batch_rank = x.ndim - rank - 1
    batch, out, tail = shape[:batch_rank], shape[batch_rank:][:rank], shape[batch_rank + rank :]
    full_rank = x.ndim + (2 if name == "offsets" else 1)
    if len(shape) == x.ndim:
        if out == window.out and (cure := _flat_cure(name, shape[-1], window)):
            return cure
        if shape[-rank:] == window.out:
            return "It looks channels-first: jax_dcn.compat has converters for that layout."
    if len(shape) != full_rank:
        return (
            f"It needs {full_rank} axes: keep every batch axis of x, and the G and K axes, even "
            "where they have size 1."
        )
    if not window.gives(out):
        if out == x.shape[-rank:] != window.space:
            return f"x {x.shape} looks channels-first: {_TO_CHANNELS_LAST}."
        size = "the input's size" if out == window.space else f"a map of size {out}"
        return (
            f"It has {size}, but needs an entry for each output position: strides "
            f"{window.strides}, padding {window.padding} and a {window.taps} kernel turn "
            f"{window.space} into {window.out}. Predict it with the same strides and padding."
        )
    if not batches_fit(batch, x.shape[:batch_rank]):
        return (
            f"Its batch shape {batch} is not that of x, {x.shape[:batch_rank]}. Each batch axis "
            "must match, or have size 1 to be shared."
        )
    if tail[1] not in (1, taps):
        return (
            f"A {window.taps} kernel has K = {taps} taps, not {tail[1]}. Check the order of G "
            "and K, and that the kernel's taps are its first axes (an OIHW kernel's are its last)."
        )
    return f"The last axis holds one component for each of the {rank} spatial axes."


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) == len(to) and all(a in (1, b) for a, b in zip(shape, to, strict=True))


def batches_fit(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether each batch axis matches, or is shared by one of the two arrays."""
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and all(a == b or 1 in (a, b) for a, b in pairs)


def _groups_of(name: str, field: jax.Array, x: jax.Array, window: Window) -> int:
    """Checks the shape of the offsets or the mask, and returns its G."""
    rank, batch = window.rank, x.shape[: -window.rank - 1]
    components = (rank,) if name == "offsets" else ()
    shape, at = field.shape, len(batch) + rank
    require_static(name, field, shape[at:], "groups and taps")
    if not (
        len(shape) == at + 2 + len(components)
        and batches_fit(shape[: len(batch)], batch)
        and window.gives(shape[len(batch) : at])
        and shape[at + 1] in (1, window.tap_count)
        and shape[at + 2 :] == components
    ):
        expected = ", ".join(map(str, (*batch, *window.out, "G", window.tap_count, *components)))
        layout = f"(*batch, *out, G, K{', D' if components else ''})"
        raise ValueError(
            f"{name} has shape {shape}; expected {layout} = ({expected}). "
            + _field_cure(name, shape, x, window)
        )
    if shape[at] == 0 or x.shape[-1] % shape[at]:
        raise ValueError(
            f"{name} has shape {shape}, so {shape[at]} offset groups, which do not divide the "
            f"{x.shape[-1]} channels of x {x.shape}. Choose a number of offset groups that does."
        )
    return shape[at]


def fields(x: jax.Array, offsets: Any, mask: Any, window: Window) -> Arrays:
    """The offsets and the mask, if there is one, checked."""
    given = {"offsets": offsets} if mask is None else {"offsets": offsets, "mask": mask}
    given = {name: float_array(name, field) for name, field in given.items()}
    counts = [_groups_of(name, field, x, window) for name, field in given.items()]
    if min(counts) not in (1, max(counts)):
        raise ValueError(
            f"offsets has {counts[0]} offset groups, but mask has {counts[1]}. "
            "They must match, or one must have a single group to be shared."
        )
    return given
