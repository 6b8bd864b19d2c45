"""What `init` learns about a model: its parameters, and which of them train."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from .._math import Named, Tree, dtype_of, is_inexact_array, is_numeric, is_python_float, show
from .axes import Axes, Role, declared_axes
from .doubts import explain_absence
from .layers import Owner
from .paths import Flat, Site, Structure, Use
from .selectors import Candidate, Catalogue, Selector, as_pairs

# A declared role brings the axes of the Equinox layer that has it. A matrix keeps its own.
_RANKS = {Role.EMBEDDING: 2, Role.BIAS: 1, Role.NORM: 1}


class Param(NamedTuple):
    """The fixed facts about one parameter."""

    path: str
    dtype: np.dtype  # as the model holds it
    role: Role
    axes: Axes
    frozen: bool = False  # for the whole optimizer, not just for one group
    domain: Any = None  # the values that it may take, if it is another optimizer's hyperparameter

    @property
    def shape(self) -> tuple[int, ...]:
        return self.axes.shape


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model as one part sees it. This is static data, compared on every jit call."""

    params: dict[str, Param]  # in the model's order
    trainable: dict[str, Param]
    constants: frozenset[str]  # the paths of modules' Python floats
    passive: frozenset[str]  # the names of arrays that are state, and so pass through

    def __hash__(self) -> int:
        return hash((len(self.params), len(self.trainable)))

    @functools.cached_property
    def frozen(self) -> dict[str, Param]:
        return {name: param for name, param in self.params.items() if name not in self.trainable}

    @functools.cached_property
    def _names_by_path(self) -> dict[str, str]:
        return {param.path: name for name, param in self.params.items()}

    def restricted_to(self, names: Collection[str]) -> "Layout":
        """The layout of a group, to which all other parameters are frozen."""
        own = {name: param for name, param in self.trainable.items() if name in names}
        return dataclasses.replace(self, trainable=own)

    def pick(self, named: Mapping[str, Tree]) -> dict[str, Tree]:
        return {name: named[name] for name in self.trainable}

    def read(self, tree: Flat) -> Named:
        """The leaves of `tree` that are parameters, or would be had `init` seen them."""
        found = {}
        for site, leaf in tree:
            name = self._name_at(site)
            if name is not None and is_numeric(leaf):
                found[name] = leaf
            elif name is None and _is_floating(leaf, tree) and not self._passes_through(site):
                found[site.path if site.name in self.params else site.name] = leaf
        return found

    def write(self, tree: Flat, named: Mapping[str, object]) -> PyTree:
        places = ((site.path, self._name_at(site)) for site in tree.structure.sites)
        return tree.rebuild({path: named[name] for path, name in places if name in named})

    def as_tree(self, structure: Structure, named: Mapping[str, object]) -> PyTree:
        """`named` in the shape of the model, with None elsewhere, for a user's function."""
        return structure.treedef.unflatten([named.get(self._name_at(x)) for x in structure.sites])

    def _name_at(self, site: Site) -> Any:
        # The gradient of a Flax module has keys where the module has attributes.
        is_flax = site.box is not None and site.name in self.params
        return site.name if is_flax else self._names_by_path.get(site.path)

    def _passes_through(self, site: Site) -> bool:
        is_known = site.path in self.constants or site.name in self.passive
        return is_known or site.use is not Use.PARAMETER


def survey(
    model: Flat,
    trainable: Selector = None,
    frozen: Selector = None,
    axes: object = None,
    roles: object = None,
) -> tuple[Layout, Catalogue]:
    """Find a model's parameters, apply what the user declares, and split them."""
    floating = [(site, x) for site, x in model if _is_floating(x, model)]
    arrays = {site.name: (site, x) for site, x in floating if site.use is not Use.BUFFER}
    sites = {name: site for name, (site, _) in arrays.items()}

    def catalogue_of(params: dict[str, Param]) -> Catalogue:
        return Catalogue(model, {n: Candidate(sites[n], x.role) for n, x in params.items()})

    found = _described(arrays)
    found = _declared(found, catalogue_of(found), axes, roles)
    chosen = own = {name for name, site in sites.items() if site.use is Use.PARAMETER}
    if trainable is not None:
        chosen = catalogue_of(found).select(trainable, "trainable", required=bool(own)).names
    found = {name: param for name, param in found.items() if name in own or name in chosen}
    if not found:
        explain_absence(model)
    catalogue = catalogue_of(found)
    chosen = chosen - catalogue.select(frozen, "frozen").names

    params = {name: param._replace(frozen=name not in chosen) for name, param in found.items()}
    constants = frozenset(
        site.path
        for site, leaf in model
        if is_python_float(leaf) and site.use is Use.PARAMETER and site.name not in params
    )
    passive = frozenset(n for n, site in sites.items() if site.use is Use.STATE and n not in params)
    return Layout(params, params, constants, passive).restricted_to(chosen), catalogue


def _described(arrays: dict[str, tuple[Site, Any]]) -> dict[str, Param]:
    """The parameters as their layers describe them."""

    def stacked_as_neighbour(site: Site, shape: tuple[int, ...]) -> Owner:
        known = [(s, np.shape(x)) for s, x in arrays.values() if s.owner.rank is not None]
        if not known:
            return site.owner._replace(rank=0)
        other, other_shape = max(known, key=lambda x: _shared_depth(x[0], site))
        depth = len(other.owner.axes(other_shape).stack)
        is_alike = shape[:depth] == other_shape[:depth]
        return site.owner._replace(rank=len(shape) - depth * is_alike)

    params = {}
    for name, (site, leaf) in arrays.items():
        shape = tuple(np.shape(leaf))
        owner = stacked_as_neighbour(site, shape) if site.owner.follows_neighbours else site.owner
        dtype = np.dtype(dtype_of(leaf))
        params[name] = Param(site.path, dtype, owner.role, owner.axes(shape), domain=site.domain)
    return params


def _declared(
    params: dict[str, Param], catalogue: Catalogue, axes: object, roles: object
) -> dict[str, Param]:
    def matches(pairs: object, label: str, read: Callable[[Any, str], Tree]) -> dict[str, Tree]:
        given = {}
        for selector, value in as_pairs(pairs, label):
            for name in catalogue.select(selector, label, required=True):
                if read(given.setdefault(name, value), name) != read(value, name):
                    raise ValueError(f"{label}: {name} is both {given[name]!r} and {value!r}.")
        return {name: read(value, name) for name, value in given.items()}

    new_axes = matches(axes, "axes", lambda x, name: declared_axes(x, name, params[name].shape))
    params = params | {n: params[n]._replace(role=Role.MATRIX, axes=x) for n, x in new_axes.items()}
    for name, role in matches(roles, "roles", _checked_role).items():
        param = params[name]
        if role in _RANKS and param.role is Role.OTHER:
            param = param._replace(axes=Owner(role, _RANKS[role]).axes(param.shape))
        params[name] = param._replace(role=role)
    return params


def _checked_role(role: object, name: str) -> Role:
    if not isinstance(role, Role):
        raise TypeError(f"roles: {name} needs an eqopt.Role, not {show(role)}.")
    return role


def _is_floating(leaf: object, tree: Flat) -> bool:
    bare_float = is_python_float(leaf) and not tree.structure.has_modules
    return bare_float or is_inexact_array(leaf)


def _shared_depth(a: Site, b: Site) -> int:
    return sum(a.keys[:depth] == b.keys[:depth] for depth in range(1, len(a.keys)))
