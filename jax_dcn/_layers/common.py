"""The checks and helpers that all layers share."""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_dcn._checks import arguments as _arguments
from jax_dcn._layers.options import Function, Options
from jax_dcn._static.grid import Grid
from jax_dcn._static.sizes import wide_dtype
from jax_dcn._static.spec import ZERO_BORDERS

# A tree of parameters, with the same names in NNX and Linen.
Params = dict[str, Any]
# Keyword arguments for a layer's constructor.
Arguments = dict[str, Any]
# Offsets, and the mask if the layer has one.
Prediction = tuple[jax.Array, jax.Array | None]
# A function that records arrays by keyword, or None if the caller captures no intermediates.
Sow = Callable[..., None] | None

_Options = TypeVar("_Options", bound=Options)
_ARRAYS = (np.ndarray, jax.Array)


def require_flax(module: str) -> None:
    if importlib.util.find_spec("flax") is None:
        raise ModuleNotFoundError(
            f'{module} needs Flax. Install the extra: pip install ".[flax]"', name="flax"
        )


def options_among(kind: type[_Options], arguments: Arguments) -> _Options:
    """The options of the layer that `arguments` would make, without Flax's own, such as `rngs`."""
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in arguments.items() if name in names})


def operator_options(layer: Options) -> Arguments:
    """The options that a layer passes on to any operator."""
    names = ("implementation", "workspace_bytes", "reproducible")
    return {name: getattr(layer, name) for name in names}


def check_operator_options(layer: Options, border: _arguments.Border, grid: Grid) -> None:
    """Checks what the operator would check, but when the layer is made."""
    options = _arguments.Options(border=border, **operator_options(layer))
    _arguments.make_spec("conv", grid, options, precision=layer.precision)


def check_exportable(border: _arguments.Border) -> None:
    if not set([border] if isinstance(border, str) else border) <= set(ZERO_BORDERS):
        raise ValueError(
            f"border is {border!r}, but the PyTorch modules read zeros outside the image, "
            "so they would compute something else with these weights."
        )


def check_divides(name: str, groups: int, channels: int, what: str) -> None:
    if channels % _arguments.integer(name, groups):
        raise ValueError(
            f"{name} is {groups}, which does not divide the {channels} {what}. "
            "Choose a number of groups that does."
        )


def check_finite(name: str, value: float) -> None:
    if not _arguments.is_finite_number(value):
        raise ValueError(f"{name} is {value!r}; expected a finite number.")


def sublayer_arguments(layer: Options, **own: Any) -> Arguments:
    """The arguments of a dense layer or a convolution inside `layer`."""
    return {"param_dtype": layer.param_dtype, "precision": layer.precision, **own}


def promoted(layer: Options, array: jax.Array) -> jax.Array:
    """Casts `array` to the dtype that a Flax layer with these options would compute in."""
    return array.astype(layer.dtype or jnp.promote_types(array.dtype, layer.param_dtype))


def widened(layer: Options, array: jax.Array) -> jax.Array:
    """Casts to float32 or better, since bfloat16 rounds an offset of 20 pixels to eighths."""
    return array.astype(wide_dtype(jnp.dtype(layer.dtype or array.dtype), array.dtype))


def in_mixed_precision(sublayer: Function, source: jax.Array) -> jax.Array:
    """Calls a Flax layer that mixes dtypes by our design, which strict promotion would refuse."""
    with jax.numpy_dtype_promotion("standard"):
        return sublayer(source)


def check_channels(name: str, array: jax.Array, channels: int, rank: int) -> None:
    if array.shape[-1] != channels:
        first = array.shape[-rank - 1] == channels
        raise ValueError(
            f"{name} has shape {array.shape}; this layer expects (*batch, *space, {channels})."
            + f" It looks channels-first: use jnp.moveaxis({name}, 1, -1)." * first
        )


def sequences_as_tuples(layer: Options) -> Arguments:
    """The options of `layer` that are sequences, as tuples at any depth: `jit` hashes them."""

    def as_tuple(value: Any) -> Any:
        return tuple(map(as_tuple, value)) if is_sequence(value) else value

    def is_sequence(value: Any) -> bool:
        return isinstance(value, list | tuple) or (isinstance(value, _ARRAYS) and value.ndim > 0)

    values = {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}
    values.pop("mask", None)  # A kernel's mask may be large, and is about to be refused.
    return {name: as_tuple(value) for name, value in values.items() if is_sequence(value)}


def refuse_options(method: str, options: Arguments, names: tuple[str, ...], aim: str) -> None:
    for name in names:
        if name in options:
            raise TypeError(f"{method} does not take {name}: it could not {aim}.")
