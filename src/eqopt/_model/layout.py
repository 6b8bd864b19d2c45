"""Which leaves of a model are parameters, and how to take them out and put them back."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxtyping import PyTree

from .._math import Named, Tree, is_numeric
from .parameter import Parameter
from .paths import Flat, Site, Structure, Use


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """A model as one optimizer sees it. This is static data, which jit compares on each call.

    Attributes:
        parameters: All the model's parameters, by name and in the model's order.
        trainable: Those that this optimizer updates.
        constants: The paths of the Python floats that modules hold, which do not train.
        passive: The names of the arrays that are state, such as batch statistics.
    """

    parameters: dict[str, Parameter]
    trainable: dict[str, Parameter]
    constants: frozenset[str]
    passive: frozenset[str]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._facts() == other._facts())

    def __hash__(self) -> int:
        return hash((len(self.parameters), len(self.trainable)))

    @functools.cached_property
    def untrained(self) -> dict[str, Parameter]:
        """The parameters that are frozen, or that belong to another group."""
        return {name: x for name, x in self.parameters.items() if name not in self.trainable}

    def restricted_to(self, names: Collection[str]) -> "Layout":
        """The layout of a group, which trains only these parameters."""
        own = {name: x for name, x in self.trainable.items() if name in names}
        return dataclasses.replace(self, trainable=own)

    def pick(self, named: Mapping[str, Tree]) -> dict[str, Tree]:
        """The entries of the trainable parameters, in the model's order."""
        return {name: named[name] for name in self.trainable}

    def read(self, tree: Flat) -> Named:
        """The leaves of `tree` that are parameters, or would be if `init` had seen them."""
        places = _places(self, tree.structure)
        found = {}
        for position, name in places.known:
            if is_numeric(tree.leaves[position]):
                found[name] = tree.leaves[position]
        for position, name in places.unknown:
            if tree.is_floating(tree.leaves[position]):
                found[name] = tree.leaves[position]
        return found

    def write(self, tree: Flat, named: Mapping[str, object]) -> PyTree:
        """`tree`, with these parameters replaced."""
        leaves = list(tree.leaves)
        for position, name in _places(self, tree.structure).known:
            if name in named:
                leaves[position] = named[name]
        return tree.treedef.unflatten(leaves)

    def as_tree(self, structure: Structure, named: Mapping[str, object]) -> PyTree:
        """`named` in the shape of the model, with None elsewhere, for a user's function."""
        leaves: list[object] = [None] * len(structure.sites)
        for position, name in _places(self, structure).known:
            leaves[position] = named.get(name)
        return structure.treedef.unflatten(leaves)

    def _facts(self) -> tuple:
        # Dicts compare equal in any order, but the order decides how state is packed.
        return list(self.parameters.items()), list(self.trainable), self.constants, self.passive


class _Places(NamedTuple):
    """Positions among a tree's leaves, each with a name."""

    known: list[tuple[int, str]]  # where `init` saw a parameter
    unknown: list[tuple[int, str]]  # where a floating-point leaf would be a new parameter


@functools.lru_cache(maxsize=256)
def _places(layout: Layout, structure: Structure) -> _Places:
    names_by_path = {x.path: name for name, x in layout.parameters.items()}
    places = _Places([], [])
    for position, site in enumerate(structure.sites):
        is_name_taken = site.name in layout.parameters
        if site.box is not None and is_name_taken:
            # The gradient of a Flax module has keys where the module has attributes.
            places.known.append((position, site.name))
        elif site.path in names_by_path:
            places.known.append((position, names_by_path[site.path]))
        elif not _passes_through(layout, site):
            places.unknown.append((position, site.path if is_name_taken else site.name))
    return places


def _passes_through(layout: Layout, site: Site) -> bool:
    if site.use is not Use.PARAMETER:
        return True
    return site.path in layout.constants or site.name in layout.passive
