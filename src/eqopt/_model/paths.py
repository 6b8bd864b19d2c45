"""Flatten a user's tree, and record where each of its leaves sits in it."""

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

from .._math import is_inexact_array, is_python_float
from . import layers, libraries


class Use(enum.Enum):
    """What a leaf is for, judging by its place in the tree. Only a parameter trains by default."""

    PARAMETER = enum.auto()
    SETTING = enum.auto()  # a hyperparameter of an optimizer or schedule that the model holds
    STATE = enum.auto()  # such an optimizer's state, or what a Flax module holds outside a `Param`
    BUFFER = enum.auto()  # it never trains, like an `eqx.nn.State` or the rate of a `Dropout`


class Site(NamedTuple):
    """The place of one leaf in a tree.

    Attributes:
        name: What the user calls it, such as `layers.0.weight`.
        path: Its path, such as `.layers[0].weight`, which also tells a dict key from an attribute.
        keys: The parts of its name.
        ancestors: The classes of the nodes above it, from the root down. `ancestors[i]` is the one
            that has `keys[i]`.
        holder: If it lies in an optimizer or a schedule, the depth of the outermost of those.
        box: The class of the Flax `Variable` around it, if there is one.
        use: What it is for.
        owner: What the layer that holds it shows about it.
        domain: If it is a hyperparameter, the values that it may take.
    """

    name: str
    path: str
    keys: tuple[str, ...]
    ancestors: tuple[type, ...]
    holder: int | None
    box: type | None
    use: Use
    owner: layers.Owner
    domain: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """Everything that follows from a tree's structure alone, so that it can be cached."""

    treedef: Any
    sites: tuple[Site, ...]
    positions: dict[str, int]  # the position of each leaf, by its path
    has_modules: bool
    has_numeric_keys: bool


class Flat:
    """A flattened tree. Iterating over it gives a `(site, leaf)` pair for each leaf."""

    def __init__(self, tree: PyTree):
        self.tree = tree
        self.leaves, self.treedef = jax.tree.flatten(tree)
        self.structure = _cached_structure(tree, self.treedef)

    def __iter__(self) -> Iterator[tuple[Site, Any]]:
        return zip(self.structure.sites, self.leaves, strict=True)

    def is_floating(self, leaf: object) -> bool:
        """Whether a leaf could train. A Python float can, unless the tree holds a module."""
        return is_inexact_array(leaf) or (not self.structure.has_modules and is_python_float(leaf))

    def rebuild(self, changes: Mapping[str, object]) -> PyTree:
        """The tree, with the leaves at the given paths replaced."""
        leaves = list(self.leaves)
        for path, leaf in changes.items():
            leaves[self.structure.positions[path]] = leaf
        return self.treedef.unflatten(leaves)


def dotted(path: jtu.KeyPath) -> str:
    return jtu.keystr(path, simple=True, separator=".")


def unique_names(paths: list[jtu.KeyPath], root: str) -> list[str]:
    """Dotted names. Those that would collide, as in `{"a.b": _, "a": {"b": _}}`, are spelt out."""
    names = [dotted(path) if path else root for path in paths]
    uses = collections.Counter(names)
    for index, path in enumerate(paths):
        if uses[names[index]] > 1:
            names[index] = jtu.keystr(path)
    return names


def _cached_structure(tree: PyTree, treedef: object) -> Structure:
    # The structure has to be read from a real tree, because some classes cannot be rebuilt around
    # placeholders. The cache therefore holds a dict for each treedef, which the first tree fills.
    known = _structures(treedef)
    if None not in known:
        known[None] = _structure(tree, treedef)
    if not known[None].has_numeric_keys:
        return known[None]
    # The keys 1, 1.0 and True make equal treedefs, but different names.
    spelling = str(treedef)
    if spelling not in known:
        known[spelling] = _structure(tree, treedef)
    return known[spelling]


@functools.lru_cache(maxsize=256)
def _structures(treedef: object) -> dict[str | None, Structure]:
    return {}


class _Place(NamedTuple):
    path: tuple
    ancestors: tuple  # the nodes above the leaf, from the root down
    box: type | None


def _structure(tree: PyTree, treedef: object) -> Structure:
    places = list(_places(tree, _Place((), (), None)))
    names = unique_names([place.path for place in places], root="params")
    sites = tuple(map(_site, names, places))
    dict_keys = [key for place in places for key in place.path if isinstance(key, jtu.DictKey)]
    return Structure(
        treedef,
        sites,
        positions={site.path: position for position, site in enumerate(sites)},
        has_modules=any(map(_is_module, jax.tree.leaves(tree, _is_module))),
        has_numeric_keys=any(isinstance(key.key, int | float) for key in dict_keys),
    )


def _places(node: object, place: _Place) -> Iterator[_Place]:
    """The place of each leaf under a node, found by flattening one level at a time."""
    for key, child in jtu.tree_leaves_with_path(node, lambda x: x is not node):
        if not key:
            yield place
        elif libraries.is_variable(node):
            # Flax NNX wraps each array in a `Variable` for `init`, but not for `update`.
            yield from _places(child, place._replace(box=type(node)))
        else:
            yield from _places(child, _Place(place.path + key, (*place.ancestors, node), place.box))


def _site(name: str, place: _Place) -> Site:
    keys = tuple(dotted((key,)) for key in place.path)
    classes = tuple(map(type, place.ancestors))
    layer, field = None, ""
    for node, key in zip(place.ancestors, keys, strict=True):
        if not libraries.only_wraps(type(node)):
            layer, field = node, key

    # eqopt's own classes are defined in a later layer, so they are recognised by an attribute.
    ours = [depth for depth, cls in enumerate(classes) if hasattr(cls, "_eqopt_kind")]
    our_fields = [classes[depth].__dataclass_fields__.get(keys[depth]) for depth in ours]
    holder = ours[0] if ours else None
    domain = None
    if our_fields and our_fields[-1] is not None:
        domain = our_fields[-1].metadata.get("domain")

    is_equinox_state = any(issubclass(cls, eqx.nn.StateIndex | eqx.nn.State) for cls in classes)
    is_dropout_rate = isinstance(layer, eqx.nn.Dropout) and field == "p"
    is_our_state = any(our_field and not our_field.init for our_field in our_fields)
    is_flax_state = libraries.is_flax_state(place.box, classes)
    if is_equinox_state or is_dropout_rate:
        use = Use.BUFFER
    elif is_our_state or is_flax_state:
        use = Use.STATE
    elif ours:
        use = Use.SETTING
    else:
        use = Use.PARAMETER
    path, owner = jtu.keystr(place.path), layers.owner(layer, field)
    return Site(name, path, keys, classes, holder, place.box, use, owner, domain)


def _is_module(node: object) -> bool:
    return isinstance(node, eqx.Module)
