"""Flatten a user's tree once, and know where each of its leaves sits."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.tree_util as jtu
from jaxtyping import PyTree

from . import layers

_FLAX_STATISTICS = {"BatchStat", "Cache", "Intermediate", "RngState"}


class Use(enum.Enum):
    """What a leaf is for, as far as its place tells. Only the first trains unasked."""

    PARAMETER = enum.auto()
    SETTING = enum.auto()  # a hyperparameter of an optimizer or schedule that the model holds
    STATE = enum.auto()  # such an optimizer's state, or a statistic of a Flax module
    BUFFER = enum.auto()  # never trains


class Site(NamedTuple):
    """The place of one leaf."""

    name: str  # layers.0.weight
    path: str  # .layers[0].weight, which also tells a dict key from an attribute
    keys: tuple[str, ...]
    ancestors: tuple[type, ...]  # from the root down; ancestors[i] holds keys[i]
    holder: int | None  # the depth of the outermost eqopt object above it
    box: type | None  # the Flax variable around it
    use: Use
    owner: layers.Owner
    domain: Any  # the values that it may take, if it is a hyperparameter


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """All that follows from a tree's structure alone."""

    treedef: Any
    sites: tuple[Site, ...]
    positions: dict[str, int]  # by path
    has_modules: bool


class Flat:
    """A tree taken apart."""

    def __init__(self, tree: PyTree):
        self.leaves, self._treedef = jax.tree.flatten(tree)
        # Walk the tree itself: some classes cannot be built around placeholders.
        if not (cell := _cell(self._treedef)):
            cell.append(_structure(tree, self._treedef))
        self.structure: Structure = cell[0]

    def __iter__(self) -> Iterator[tuple[Site, Any]]:
        return zip(self.structure.sites, self.leaves, strict=True)

    def rebuild(self, changes: Mapping[str, object]) -> PyTree:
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
def _cell(treedef: object) -> list[Structure]:
    return []


def _structure(tree: PyTree, treedef: object) -> Structure:
    found = list(_walk(tree, (), (), None))
    names = unique_names([path for path, *_ in found], root="params")
    sites = tuple(_site(name, *place) for name, place in zip(names, found, strict=True))
    return Structure(
        treedef,
        sites,
        positions={site.path: position for position, site in enumerate(sites)},
        has_modules=any(map(_is_module, jax.tree.leaves(tree, _is_module))),
    )


def _walk(node: object, path: tuple, ancestors: tuple, box: type | None) -> Iterator[tuple]:
    for key, child in jtu.tree_leaves_with_path(node, lambda x: x is not node):
        if not key:
            yield path, ancestors, box
        elif "Variable" in _flax_classes(type(node)):
            # Flax NNX wraps each array in a `Variable` for `init`, but not for `update`.
            yield from _walk(child, path, ancestors, type(node))
        else:
            yield from _walk(child, path + key, (*ancestors, node), box)


def _site(name: str, path: tuple, ancestors: tuple, box: type | None) -> Site:
    keys, types = tuple(dotted((key,)) for key in path), tuple(map(type, ancestors))
    # By a mark, since the engine's classes belong to a later room.
    ours = [depth for depth, cls in enumerate(types) if hasattr(cls, "_eqopt_kind")]
    fields = [ancestors[depth].__dataclass_fields__.get(keys[depth]) for depth in ours]
    layer, key = (ancestors[-1], keys[-1]) if keys else (None, "")

    is_state = any(isinstance(node, eqx.nn.StateIndex | eqx.nn.State) for node in ancestors)
    if is_state or (isinstance(layer, eqx.nn.Dropout) and key == "p"):
        use = Use.BUFFER
    elif any(f and not f.init for f in fields) or (box and _flax_classes(box) & _FLAX_STATISTICS):
        use = Use.STATE
    else:
        use = Use.SETTING if ours else Use.PARAMETER
    domain = fields[-1].metadata.get("domain") if fields and fields[-1] else None
    holder, owner = ours[0] if ours else None, layers.owner(layer, key)
    return Site(name, jtu.keystr(path), keys, types, holder, box, use, owner, domain)


def _flax_classes(cls: type) -> set[str]:
    return {base.__name__ for base in cls.__mro__ if base.__module__.startswith("flax.")}


def _is_module(node: object) -> bool:
    return isinstance(node, eqx.Module)
