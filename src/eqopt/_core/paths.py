"""Flatten a user's tree once, and know where each of its leaves sits."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.tree_util as jtu

from .hyper import Tunable


class Site(NamedTuple):
    """The place of one leaf."""

    name: str  # layers.0.weight
    path: str  # .layers[0].weight, which also tells a dict key from an attribute
    keys: tuple[str, ...]
    ancestors: tuple[Any, ...]  # from the root down; ancestors[i] holds keys[i]
    holder: int | None  # the depth of the outermost eqopt object above it
    is_buffer: bool  # never a parameter, whatever its dtype

    @property
    def passes_through(self) -> bool:
        return self.is_buffer or self.holder is not None


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """All that follows from a tree's structure alone."""

    treedef: Any
    sites: tuple[Site, ...]
    positions: dict[str, int]  # by path
    has_modules: bool


class Flat:
    """A tree taken apart."""

    def __init__(self, tree: Any):
        self.leaves, self._treedef = jax.tree.flatten(tree)
        self.structure = _structure(self._treedef)

    def __iter__(self) -> Iterator[tuple[Site, Any]]:
        return zip(self.structure.sites, self.leaves, strict=True)

    def rebuild(self, changes: Mapping[str, Any]) -> Any:
        """The tree, with the leaves at the given paths replaced."""
        leaves = list(self.leaves)
        for path, leaf in changes.items():
            leaves[self.structure.positions[path]] = leaf
        return self._treedef.unflatten(leaves)


def dotted(path: jtu.KeyPath) -> str:
    return jtu.keystr(path, simple=True, separator=".")


def unique_names(paths: list[jtu.KeyPath], root: str) -> list[str]:
    """Dotted names; those that would collide (`{"a.b": _, "a": {"b": _}}`) are spelt out."""
    names = [dotted(path) if path else root for path in paths]
    uses = collections.Counter(names)
    return [
        name if uses[name] == 1 else jtu.keystr(path)
        for name, path in zip(names, paths, strict=True)
    ]


@functools.lru_cache(maxsize=256)
def _structure(treedef: Any) -> Structure:
    skeleton = treedef.unflatten([object() for _ in range(treedef.num_leaves)])
    found = list(_walk(skeleton, (), ()))
    names = unique_names([path for path, _ in found], root="params")
    sites = tuple(_site(name, *place) for name, place in zip(names, found, strict=True))
    return Structure(
        treedef,
        sites,
        positions={site.path: position for position, site in enumerate(sites)},
        has_modules=any(map(_is_module, jax.tree.leaves(skeleton, _is_module))),
    )


def _walk(node: Any, path: tuple, ancestors: tuple) -> Iterator[tuple[tuple, tuple]]:
    for key, child in jtu.tree_leaves_with_path(node, lambda x: x is not node):
        if key and _is_flax_box(node):
            yield from _walk(child, path, ancestors)
        elif key:
            yield from _walk(child, path + key, (*ancestors, node))
        else:
            yield path, ancestors


def _site(name: str, path: tuple, ancestors: tuple) -> Site:
    holders = (i for i, node in enumerate(ancestors) if isinstance(node, Tunable))
    is_state = any(isinstance(node, eqx.nn.StateIndex | eqx.nn.State) for node in ancestors)
    keys = tuple(dotted((key,)) for key in path)
    return Site(
        name,
        path=jtu.keystr(path),
        keys=keys,
        ancestors=ancestors,
        holder=next(holders, None),
        is_buffer=is_state or (keys[-1:] == ("p",) and isinstance(ancestors[-1], eqx.nn.Dropout)),
    )


def _is_flax_box(node: Any) -> bool:
    """Flax NNX wraps each array in a `Variable` for `init`, but not for `update`."""
    return any(
        c.__name__ == "Variable" and c.__module__.startswith("flax.") for c in type(node).__mro__
    )


def _is_module(node: Any) -> bool:
    return isinstance(node, eqx.Module)
