"""Reads and writes the arrays of one PyTorch module."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_dcn._layers.common import Arguments, Params

State = Mapping[str, Any]


def key(prefix: str, name: str) -> str:
    """`name` under `prefix`. A name that starts with "_" is a sibling of the module."""
    stem = prefix.removesuffix(".")
    return stem + name if name.startswith("_") or not stem else f"{stem}.{name}"


def require(state: State, prefix: str, names: list[str], owner: str, cure: str = "") -> None:
    missing = [key(prefix, name) for name in names if key(prefix, name) not in state]
    if missing:
        near = [name for name in state if name.startswith(prefix.removesuffix("."))]
        cure = cure or f"Check prefix={prefix!r}; state has keys such as {(near or [*state])[:6]}."
        raise ValueError(f"state lacks {missing}, which {owner} needs. {cure}")


def read_module(state: State, prefix: str, stem: str) -> Params:
    """The arrays `<stem>weight` and, if there is one, `<stem>bias`, in Flax's layout."""
    weight = np.asarray(state[key(prefix, stem + "weight")])
    if weight.ndim < 2:
        params = {"scale": weight}
    else:
        params = {"kernel": np.moveaxis(weight, (0, 1), (-1, -2))}
    if (bias_key := key(prefix, stem + "bias")) in state:
        params["bias"] = np.asarray(state[bias_key])
        if params["bias"].shape != weight.shape[:1]:
            raise ValueError(
                f"{bias_key} has shape {params['bias'].shape}, but its weight has {weight.shape}; "
                "expected PyTorch's layout, with the output features first."
            )
    return params


def write_module(prefix: str, stem: str, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The reverse of `read_module`. The arrays are contiguous copies, as safetensors needs."""
    arrays = {"weight": np.moveaxis(np.asarray(params["kernel"]), (-1, -2), (0, 1))}
    if params.get("bias") is not None:
        arrays["bias"] = params["bias"]
    return {key(prefix, stem + name): np.array(array, order="C") for name, array in arrays.items()}


def only_reading(readings: list[Arguments], given: Arguments, found: str, rule: str) -> Arguments:
    """The one set of arguments that fits both the shapes and what the caller gave."""
    fits = [r for r in readings if all(given.get(name, r[name]) == r[name] for name in r)]
    if len(fits) == 1:
        return fits[0]
    if fits:
        names = " and ".join(fits[0])
        raise ValueError(f"{found}, which fits each of {fits}. Pass {names} to choose.")
    cure = f" It would fit {readings}." if readings else ""
    raise ValueError(f"{found}; expected {rule}.{cure}")


def divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]
