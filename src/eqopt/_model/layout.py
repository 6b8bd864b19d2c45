"""Which leaves of a model are parameters, and how to take them out and put them back."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import PyTree

from .._math import Named, Tree, is_numeric
from .libraries import with_sharing
from .parameter import Parameter
from .paths import Flat, Site, Structure, Use
from .variables import with_state_shared_like


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The parameters of a model, and those among them that one optimizer updates.

    This is static data, which jit compares on each call.

    Attributes:
        parameters: All the model's parameters, by name and in the model's order.
        trainable: Those that this optimizer updates.
        constants: The paths of the Python floats that modules hold, which do not train.
        passive: The names of the arrays that are state, such as batch statistics.
        aliases: For a Flax `Variable` in several places, its first name under each later name.
        shared_state: Likewise for a variable that is no parameter, but by path.
    """

    parameters: dict[str, Parameter]
    trainable: dict[str, Parameter]
    constants: frozenset[str]
    passive: frozenset[str]
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    shared_state: dict[str, str] = dataclasses.field(default_factory=dict)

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
        for position, name in places.known + places.aliases:
            if is_numeric(tree.leaves[position]):
                found.setdefault(name, tree.leaves[position])
        for position, name in places.unknown:
            if tree.is_floating(tree.leaves[position]):
                found[name] = tree.leaves[position]
        return found

    def read_gradients(self, tree: Flat) -> Named:
        """As `read`, but sums the gradients that `jax.grad` gives each place of a shared array."""
        found = self.read(tree)
        for position, name in _places(self, tree.structure).repeats:
            if is_numeric(tree.leaves[position]):
                found[name] = found[name] + tree.leaves[position]
        return found

    def write(self, tree: Flat, named: Mapping[str, object]) -> PyTree:
        """`tree`, with these parameters replaced. Flax variables that were shared stay shared."""
        places, sites = _places(self, tree.structure), tree.structure.sites
        new = tree.treedef.unflatten(_written(tree, places.known + places.aliases, named))
        new = with_state_shared_like(tree, new)
        if not places.repeats:
            return new
        shared = {sites[at].path: self.parameters[name].path for at, name in places.repeats}
        return with_sharing(new, shared)

    def write_gradients(self, tree: Flat, named: Named) -> PyTree:
        """As `write`, so that `read_gradients` gives `named` again."""
        places = _places(self, tree.structure)
        leaves = _written(tree, places.known + places.aliases, named)
        for position, name in places.repeats:
            if name in named:
                leaves[position] = jnp.zeros_like(named[name])
        return tree.treedef.unflatten(leaves)

    def split_in(self, tree: Flat) -> list[str]:
        """The shared parameters for which `tree` holds a separate array in each place."""
        first = self.read(tree)
        repeats = _places(self, tree.structure).repeats
        return sorted({name for at, name in repeats if tree.leaves[at] is not first.get(name)})

    def paths_of(self, structure: Structure, names: Collection[str]) -> set[str]:
        """The paths of these parameters, including every place of one that is shared."""
        places = _places(self, structure)
        positions = [at for at, name in places.known + places.aliases if name in names]
        return {structure.sites[position].path for position in positions}

    def as_tree(self, structure: Structure, named: Mapping[str, object]) -> PyTree:
        """`named` in the shape of the model, with None elsewhere, for a user's function."""
        leaves: list[object] = [None] * len(structure.sites)
        for position, name in _places(self, structure).known:
            leaves[position] = named.get(name)
        return structure.treedef.unflatten(leaves)

    def _facts(self) -> tuple:
        # Dicts compare equal in any order, but the order decides how state is packed.
        ordered = list(self.parameters.items()), list(self.trainable)
        return ordered, self.constants, self.passive, self.aliases, self.shared_state


class _Places(NamedTuple):
    """Lists of `(position, name)` pairs, where the position is that of a leaf in a tree."""

    known: list[tuple[int, str]]  # where `init` saw a parameter
    unknown: list[tuple[int, str]]  # where a floating-point leaf would be a new parameter
    aliases: list[tuple[int, str]]  # the later places of shared parameters
    repeats: list[tuple[int, str]]  # the aliases whose parameter also has an earlier place here


def _written(tree: Flat, places: list[tuple[int, str]], named: Mapping[str, object]) -> list:
    leaves = list(tree.leaves)
    for position, name in places:
        if name in named:
            leaves[position] = named[name]
    return leaves


@functools.lru_cache(maxsize=256)
def _places(layout: Layout, structure: Structure) -> _Places:
    names_by_path = {x.path: name for name, x in layout.parameters.items()}
    places = _Places([], [], [], [])
    for position, site in enumerate(structure.sites):
        is_name_taken = site.name in layout.parameters
        if site.name in layout.aliases:
            places.aliases.append((position, layout.aliases[site.name]))
        elif site.box is not None and is_name_taken:
            # The gradient of a Flax module has keys where the module has attributes.
            places.known.append((position, site.name))
        elif site.path in names_by_path:
            places.known.append((position, names_by_path[site.path]))
        elif not _passes_through(layout, site):
            places.unknown.append((position, site.path if is_name_taken else site.name))
    seen = {name for _, name in places.known}
    for position, name in places.aliases:
        if name in seen:
            places.repeats.append((position, name))
        seen.add(name)
    return places


def _passes_through(layout: Layout, site: Site) -> bool:
    """Whether `step` returns this leaf as it is, even if it is a floating-point one."""
    if site.use is not Use.PARAMETER:
        return True
    return site.path in layout.constants or site.name in layout.passive
