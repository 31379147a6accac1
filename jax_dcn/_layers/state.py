"""Reads and writes the arrays of one PyTorch module, without importing torch."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from jax_dcn._layers.common import Arguments, Params
from jax_dcn._layers.sublayers import Sublayers


class SafetensorsFile(Protocol):
    def keys(self) -> Iterable[str]: ...

    def get_tensor(self, name: str, /) -> Any: ...


State = Mapping[str, Any] | SafetensorsFile
Written = dict[str, np.ndarray]
# Names or shell patterns, for the keys that `from_torch` leaves out.
Ignore = str | Iterable[str]

_TORCH_FROM_NUMPY = (np.float16, np.float32, np.float64)
# What to do about a key that no layer reads, by a pattern in its name.
_CURES = {
    r"lora_|base_layer": "Merge the adapters into the weights first, as PEFT's merge_and_unload() "
    "does.",
    r"(weight|bias)_(orig|mask|g|u|v)$|parametrizations": "Make the pruning or the "
    "reparametrisation permanent first, as torch's prune.remove() and "
    "parametrize.remove_parametrizations() do.",
    r"(weight|input)[_.].*scale|zero_point": "Dequantise first: multiply each weight by its scale.",
    r"^norm\.": "This layer has no norm after it: load that into a Flax norm of your own.",
}


class Loaded(NamedTuple):
    """A checkpoint as a layer: its constructor's arguments, and its variables in Flax's layout."""

    arguments: Arguments
    params: Params
    batch_stats: Params | None = None


def key(prefix: str, name: str) -> str:
    """`name` under `prefix`. A name that starts with "_" is a sibling of the module."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r}; expected the module's name, or '' for the root.")
    stem = prefix.removesuffix(".")
    return stem + name if name.startswith("_") or not stem else f"{stem}.{name}"


def _opened(state: Any) -> tuple[Iterable[Any], Callable[[str], Any]]:
    """The keys of `state`, and a function that fetches one value."""
    if hasattr(state, "get_tensor"):
        return state.keys(), state.get_tensor
    if hasattr(state, "keys"):
        return state.keys(), state.__getitem__
    cure = ""
    if isinstance(state, str | bytes | os.PathLike):
        cure = " Open the file first: torch.load(path), or safetensors.safe_open(path, 'np')."
    elif hasattr(state, "state_dict"):
        cure = " Pass its state_dict()."
    raise TypeError(
        f"state is a {type(state).__name__}; expected a mapping of names to arrays, or an open "
        f"safetensors file.{cure}"
    )


def _as_numpy(value: Any) -> np.ndarray:
    """Copies a value into NumPy. Without a copy, JAX could share memory that its owner changes."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # Exact. torch cannot hand bfloat16 or float8 to NumPy.
        value = value.numpy()
    return np.array(value)


class Checkpoint:
    """The part of a state that lies under one prefix. Arrays are fetched when they are read."""

    def __init__(self, state: State, prefix: str, ignore: Ignore = ()) -> None:
        keys, self._fetch = _opened(state)
        self._state, self.prefix = state, prefix
        is_several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
        patterns: list[Any] = list(ignore) if is_several else [ignore]
        if not all(isinstance(p, str) for p in patterns):
            raise TypeError(
                f"ignore is {ignore!r}; expected names or patterns, such as ['norm.*']."
            )
        # A pattern is either a whole key or relative to the prefix, and may name a whole submodule.
        patterns = [form + end for p in patterns for form in (p, self.key(p)) for end in ("", ".*")]
        self._keys = dict.fromkeys(
            name
            for name in keys
            if isinstance(name, str) and not any(fnmatch.fnmatchcase(name, p) for p in patterns)
        )

    def key(self, name: str) -> str:
        return key(self.prefix, name)

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self._keys

    def names(self) -> list[str]:
        """Every name under the prefix."""
        start = self.key("")
        return [name.removeprefix(start) for name in self._keys if name.startswith(start)]

    def unread(self, names: Sequence[str]) -> list[str]:
        """The keys outside `names`, of this module and of any sibling module in `names`."""
        siblings = [name.partition(".")[0] + "." for name in names if name.startswith("_")]
        starts, read = tuple(map(self.key, ("", *siblings))), set(map(self.key, names))
        return [name for name in self._keys if name.startswith(starts) and name not in read]

    def expect(
        self, owner: str, names: Sequence[str], optional: Sequence[str] = (), cure: str = ""
    ) -> None:
        """Raises unless the module has all of `names`, and no other key but the `optional` ones.

        Every loader passes the keys that it reads, so no other key is silently dropped.
        """
        missing = [self.key(name) for name in names if name not in self]
        unread = self.unread([*names, *optional])
        relative = [name.removeprefix(self.key("")) for name in unread]
        cures = [text for p, text in _CURES.items() if any(re.search(p, n) for n in relative)]
        lacks = f"state lacks {missing}, which {owner} needs. " if missing else ""
        # If none of the layer's keys is present, the state is probably a whole model's.
        if missing and (not unread or len(missing) == len(names)):
            raise ValueError(lacks + " ".join([cure or self._whereabouts(names), *cures]))
        if unread:
            advice = "".join(f"{text} " for text in (cure, *cures) if text)
            raise ValueError(
                f"{lacks}state has {unread}, which {owner} does not read, so the layer could "
                f"compute something else than the original. {advice}To leave keys out on purpose, "
                f"pass ignore={relative}."
            )

    def _whereabouts(self, names: Sequence[str]) -> str:
        stems = (name.removesuffix(names[0]).removesuffix(".") for name in self._keys)
        prefixes = [stem for stem in stems if all(key(stem, name) in self._keys for name in names)]
        if prefixes:
            return f"Check prefix={self.prefix!r}; state has them under {prefixes[:6]}."
        if isinstance(self._state, dict):
            nested = [f"state[{k!r}]" for k, v in self._state.items() if isinstance(v, Mapping)]
            if nested:
                return f"state is nested: pass the one of {', '.join(nested[:6])} with the weights."
        near = [self.key(name) for name in self.names()] or [*self._keys]
        return f"Check prefix={self.prefix!r}; state has keys such as {near[:6]}."

    def array(self, name: str) -> np.ndarray:
        """A floating-point array that shares no memory with the state."""
        try:
            array = _as_numpy(self._fetch(self.key(name)))
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise ValueError(
                f"{self.key(name)} cannot be read as an array ({error}). Pass a dense tensor that "
                "holds its values: not a meta, sparse, quantised or traced one."
            ) from error
        if not jnp.issubdtype(array.dtype, jnp.floating):
            cure = "Pass a tensor or an array."
            if jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool:
                cure = "Convert it to real numbers first; if it is quantised, apply its scale."
            raise ValueError(
                f"{self.key(name)} has dtype {array.dtype}; expected floating point. {cure}"
            )
        return array

    def module(self, stem: str, *axes: int) -> Params:
        """`<stem>weight` and, if there is one, `<stem>bias`, with Flax's names and layout.

        The weight may have any of the numbers of `axes`: 1 for a norm, 2 for a linear layer.
        """
        weight = self.array(stem + "weight")
        if weight.ndim not in axes or not weight.size:
            raise ValueError(
                f"{self.key(stem + 'weight')} has shape {weight.shape}; expected "
                f"{' or '.join(map(str, axes))} axes, none of them empty, in PyTorch's layout."
            )
        if weight.ndim == 1:
            params = {"scale": weight}
        else:
            params = {"kernel": np.moveaxis(weight, (0, 1), (-1, -2))}
        if stem + "bias" in self:
            params["bias"] = self.array(stem + "bias")
            if params["bias"].shape != weight.shape[:1]:
                raise ValueError(
                    f"{self.key(stem + 'bias')} has shape {params['bias'].shape}, but its weight "
                    f"has {weight.shape}; expected PyTorch's layout, with the output features "
                    "first."
                )
        return params

    def check_shapes(
        self, params: Params, stems: Mapping[str, str], sublayers: Sublayers, layer: str, cure: str
    ) -> None:
        """Raises unless the modules that were read from `stems` have the shapes of `sublayers`."""
        for name, sublayer in sublayers.items():
            leaf = "scale" if "scale" in params[name] else "kernel"
            found, expected = map(torch_shape, (params[name][leaf].shape, sublayer.shapes[leaf]))
            if found != expected:
                raise ValueError(
                    f"{self.key(stems[name] + 'weight')} has shape {found}, but a layer with "
                    f"{layer} expects {expected}. {cure}"
                )


def torch_shape(kernel_shape: tuple[int, ...]) -> tuple[int, ...]:
    """PyTorch's (out, in, *taps), from Flax's (*taps, in, out)."""
    return (*kernel_shape[:-3:-1], *kernel_shape[:-2])


def weights_and_biases(stems: Iterable[str]) -> list[str]:
    return [stem + end for stem in stems for end in ("weight", "bias")]


def write_array(value: Any) -> np.ndarray:
    """A contiguous, writable copy that `torch.from_numpy` and safetensors take."""
    dtype = value.dtype if value.dtype in _TORCH_FROM_NUMPY else np.float32
    return np.array(np.asarray(value), dtype, order="C")


def write_module(prefix: str, stem: str, params: Mapping[str, Any]) -> Written:
    """The reverse of `Checkpoint.module`."""
    if "scale" in params:
        arrays = {"weight": params["scale"]}
    else:
        arrays = {"weight": np.moveaxis(np.asarray(params["kernel"]), (-1, -2), (0, 1))}
    if params.get("bias") is not None:
        arrays["bias"] = params["bias"]
    return {key(prefix, stem + name): write_array(array) for name, array in arrays.items()}


def write_modules(prefix: str, stems: Mapping[str, str], params: Mapping[str, Any]) -> Written:
    """Writes each entry of `params` under its stem."""
    modules = (write_module(prefix, stems[name], module) for name, module in params.items())
    return {name: array for module in modules for name, array in module.items()}


def _paths(tree: Mapping[str, Any], start: str = "") -> list[str]:
    return [
        path
        for name, value in tree.items()
        for path in (
            _paths(value, f"{start}{name}/") if isinstance(value, Mapping) else [f"{start}{name}"]
        )
    ]


def expect_params(params: Mapping[str, Any], sublayers: Sublayers, own: Sequence[str] = ()) -> None:
    """Raises unless `params` has the layer's `own` parameters and its sublayers', and no more."""
    expected = [*own, *_paths({name: sublayer.shapes for name, sublayer in sublayers.items()})]
    found = _paths(params)
    if missing := [path for path in expected if path not in found]:
        raise ValueError(
            f"params lacks {missing}; it has the keys {sorted(params)}. Pass the layer's own entry "
            "of variables['params']."
        )
    if extra := [path for path in found if path not in expected]:
        raise ValueError(
            f"The parameters {extra} are not those of the plain layer, and would be lost. If they "
            "are adapters, merge them into the weights first."
        )


def check_reads_back(read: Callable[[], Loaded], layer: Any, names: Sequence[str]) -> None:
    """Raises if `from_torch` would silently load a written state as a different layer."""
    try:
        arguments = read().arguments
    except ValueError:
        return  # `from_torch` will raise this error too, and name what it needs to be told.
    if wrong := {n: arguments[n] for n in names if arguments[n] != getattr(layer, n)}:
        own = {name: getattr(layer, name) for name in wrong}
        raise ValueError(
            f"This layer has {own}, but its shapes are also those of one with {wrong}, which "
            f"from_torch would load. To write it, pass allow_ambiguous=True, and give {own} to "
            "from_torch."
        )


def only_reading(
    readings: list[Arguments],
    given: Arguments,
    found: str,
    rule: str,
    is_usual: Callable[[Arguments], bool] = lambda _: True,
) -> Arguments:
    """The one set of arguments that fits both the shapes and what the caller gave.

    Where several do, those that are not usual are set aside.
    """
    fits = [r for r in readings if all(given.get(name, r[name]) == r[name] for name in r)]
    fits = [*filter(is_usual, fits)] or fits
    if len(fits) == 1:
        return fits[0]
    if fits:
        names = " and ".join(fits[0])
        raise ValueError(f"{found}, which fits each of {fits}. Pass {names} to choose.")
    cure = f" It would fit {readings}." if readings else ""
    raise ValueError(f"{found}; expected {rule}.{cure}")


def divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]
