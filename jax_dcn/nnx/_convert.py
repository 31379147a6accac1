"""Replaces the plain convolutions of an NNX model."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from jax_dcn._layers.conv.upgrade import kernel_gain
from jax_dcn.nnx._conv import DeformConv
from jax_dcn.nnx._layer import Layer

Path = tuple[str | int, ...]


def make_deformable(
    model: nnx.Module, where: Callable[[Path, nnx.Conv], bool], *, rngs: nnx.Rngs, **options: Any
) -> list[Path]:
    """Replaces some of a model's convolutions, in place, by `DeformConv.from_conv` of each.

    The model keeps its output until it is trained. Shared layers and shared weights stay shared,
    and shardings carry over. If any convolution cannot be replaced, none is.

    Args:
        model: The model. The convolutions inside its deformable layers are left alone.
        where: Takes the path of an `nnx.Conv`, such as `("blocks", 0, "conv1")`, and the layer, and
            says whether to replace it. A shared layer is replaced if any of its paths is chosen.
        rngs: The random keys of the initialisers.
        **options: Further arguments of each `DeformConv`, such as `offset_groups`.

    Returns:
        The paths at which a layer was replaced.

    Raises:
        ValueError: If `where` chooses no convolution.

    Examples:
        >>> from flax import nnx
        >>> from jax_dcn.nnx import make_deformable
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Conv(2, 4, 1, rngs=rngs), nnx.Conv(4, 4, 3, rngs=rngs))
        >>> make_deformable(model, lambda path, conv: conv.kernel_size == (3,), rngs=rngs)
        [('layers', 1)]
    """
    if not isinstance(model, nnx.Module) or isinstance(model, nnx.Conv):
        raise TypeError(
            f"model is a {type(model).__name__}; expected an nnx.Module that holds convolutions. "
            "For a single convolution, use DeformConv.from_conv."
        )
    if not callable(where):
        raise TypeError(f"where is {where!r}; expected a function of a path and an nnx.Conv.")
    places = list(_places(model, ()))
    convs = [(path, node) for path, _, node in places if isinstance(node, nnx.Conv)]
    chosen = {id(conv): (path, conv) for path, conv in convs if where(path, conv)}
    if not chosen:
        first = f" The first has the path {convs[0][0]}." if convs else ""
        raise ValueError(f"where chose none of the model's {len(convs)} nnx.Conv layers.{first}")

    holders = collections.defaultdict(set)
    for _, owner, node in places:
        holders[id(node)].add(id(owner))
    tied = {node for node, owners in holders.items() if len(owners) > 1}
    layers = {key: _upgraded(*found, tied, rngs, options) for key, found in chosen.items()}

    for owner in {id(owner): owner for _, owner, node in places if id(node) in layers}.values():
        for name, value in vars(owner).items():
            nodes, tree = jax.tree.flatten(value, is_leaf=_is_node)
            if any(id(node) in layers for node in nodes):
                replaced = [layers.get(id(node), node) for node in nodes]
                vars(owner)[name] = jax.tree.unflatten(tree, replaced)
    return [path for path, conv in convs if id(conv) in layers]


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _places(
    owner: nnx.Pytree, path: Path, ancestors: tuple[int, ...] = ()
) -> Iterator[tuple[Path, nnx.Pytree, Any]]:
    """The path and the holder of every module and variable. NNX lists a shared one only once."""
    ancestors = (*ancestors, id(owner))
    for name, value in vars(owner).items():
        key = int(name) if isinstance(owner, nnx.List) and str(name).isdigit() else name
        for keys, node in jax.tree.leaves_with_path(value, is_leaf=_is_node):
            if _is_node(node) and id(node) not in ancestors:
                place = (*path, key, *map(_plain_key, keys))
                yield place, owner, node
                if isinstance(node, nnx.Pytree) and not isinstance(node, Layer):
                    yield from _places(node, place, ancestors)


def _plain_key(key: Any) -> Any:
    return next(getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field))


def _upgraded(
    path: Path, conv: nnx.Conv, tied: set[int], rngs: nnx.Rngs, options: dict[str, Any]
) -> DeformConv:
    try:
        layer = DeformConv.from_conv(conv, rngs=rngs, **options)
    except (TypeError, ValueError) as error:
        error.add_note(f"The convolution has the path {path}. Mend it, or leave it out in where.")
        raise
    if id(conv.kernel) in tied and kernel_gain(layer) != 1:
        raise ValueError(
            f"The kernel at {path} is shared with another layer, so it cannot be scaled to make up "
            f"for modulation={layer.modulation!r}. Use modulation='2sigmoid'."
        )
    for name in ("kernel", "bias"):
        if id(getattr(conv, name)) in tied:
            setattr(layer, name, getattr(conv, name))
    return layer
