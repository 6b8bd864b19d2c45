"""What `init` learns about a model: its parameters, and which of them train."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from . import layers
from .annotations import Named
from .arrays import dtype_of, is_half, is_inexact_array, is_numeric, is_python_float
from .hyper import show
from .leaf import Axes, Role
from .paths import Flat, Site, Structure
from .selectors import Candidate, Catalogue, as_selector
from .storage import Storage


class Param(NamedTuple):
    """The fixed facts about one parameter."""

    path: str
    dtype: np.dtype  # as the model holds it
    role: Role
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.axes.shape


class Placement(NamedTuple):
    """How the parameters are sharded, in terms that name no device and so can pickle."""

    mesh_shape: tuple[tuple[str, int], ...]
    specs: dict[str, tuple]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model as one optimizer sees it. This is static data, compared on every jit call."""

    params: dict[str, Param]  # in the model's order
    trainable: dict[str, Param]
    constants: frozenset[str]  # the paths of modules' Python floats
    storage: Storage
    placement: Placement | None = None

    def __hash__(self) -> int:
        return hash((len(self.params), len(self.trainable)))

    @functools.cached_property
    def frozen(self) -> dict[str, Param]:
        return {name: param for name, param in self.params.items() if name not in self.trainable}

    @functools.cached_property
    def compensated(self) -> list[str]:
        """The parameters that need a remainder beside them."""
        if self.storage.rounding != "compensated":
            return []
        return [name for name, param in self.trainable.items() if is_half(param.dtype)]

    @functools.cached_property
    def _names_by_path(self) -> dict[str, str]:
        return {param.path: name for name, param in self.params.items()}

    def restricted_to(self, names: Collection[str]) -> "Layout":
        """The layout of a group, to which all other parameters are frozen."""
        own = {name: param for name, param in self.trainable.items() if name in names}
        return dataclasses.replace(self, trainable=own)

    def pick(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: named[name] for name in self.trainable}

    def read(self, tree: Flat) -> Named:
        """The leaves of `tree` that are parameters, or would be had `init` seen them."""
        found = {}
        for site, leaf in tree:
            name = self._names_by_path.get(site.path)
            if name is not None and is_numeric(leaf):
                found[name] = leaf
            elif name is None and _is_floating(leaf, tree) and not self._passes_through(site):
                found[site.path if site.name in self.params else site.name] = leaf
        return found

    def write(self, tree: Flat, named: Named) -> Any:
        return tree.rebuild({self.trainable[name].path: x for name, x in named.items()})

    def as_tree(self, structure: Structure, named: Named) -> Any:
        """`named` in the shape of the model, with None elsewhere, for a user's function."""
        by_path = {self.params[name].path: x for name, x in named.items()}
        return structure.treedef.unflatten([by_path.get(site.path) for site in structure.sites])

    def _passes_through(self, site: Site) -> bool:
        return site.passes_through or site.path in self.constants


def survey(model: Flat, trainable: Any, frozen: Any, storage: Storage) -> tuple[Layout, Catalogue]:
    """Find a model's parameters and split them by the two selectors."""
    found: dict[str, Param] = {}
    candidates: dict[str, Candidate] = {}
    for site, leaf in model:
        if _is_floating(leaf, model) and not site.is_buffer:
            found[site.name] = _describe(site, leaf)
            candidates[site.name] = Candidate(site, found[site.name].role)
    catalogue = Catalogue(model, candidates)

    own = {name for name, c in candidates.items() if c.site.holder is None}
    chosen = own
    if trainable is not None:
        chosen = catalogue.select(as_selector(trainable), "trainable").names
        if own and not chosen:
            raise ValueError(f"trainable: {show(trainable)} matches no parameter.")
    params = {name: p for name, p in found.items() if name in own or name in chosen}
    catalogue = catalogue.restricted_to(params)
    chosen = chosen - catalogue.select(as_selector(frozen), "frozen").names

    if not params:
        _explain_absence(model)
    catalogue.trainable = frozenset(chosen)

    constants = frozenset(
        site.path
        for site, leaf in model
        if is_python_float(leaf) and not site.passes_through and site.name not in params
    )
    return Layout(params, params, constants, storage).restricted_to(chosen), catalogue


def _explain_absence(model: Flat) -> None:
    """An empty tree is fine, but not one whose parameters are out of sight."""
    for site, leaf in model:
        if site.holder == 0:
            raise TypeError(
                "An optimizer has no parameters of its own. Use its state, or name the "
                "values to train: init(opt, trainable='learning_rate')."
            )
        fields = None if is_numeric(leaf) else getattr(leaf, "__dict__", None)
        if any(map(is_inexact_array, jax.tree.leaves(fields))):
            raise TypeError(
                f"{type(leaf).__name__} is not a PyTree, so its arrays cannot be trained. "
                "Make it an eqx.Module, or register it with jax.tree_util."
            )


def _is_floating(leaf: Any, tree: Flat) -> bool:
    bare_float = is_python_float(leaf) and not tree.structure.has_modules
    return bare_float or is_inexact_array(leaf)


def _describe(site: Site, leaf: Any) -> Param:
    owner, field = (site.ancestors[-1], site.keys[-1]) if site.keys else (None, "")
    role, axes = layers.describe(owner, field, tuple(np.shape(leaf)))
    return Param(site.path, np.dtype(dtype_of(leaf)), role, axes)
