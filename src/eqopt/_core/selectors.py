"""The one language for picking parameters: globs, classes, roles and functions."""

import dataclasses
import difflib
import fnmatch
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import numpy as np

from .hyper import show
from .leaf import Role
from .paths import Flat, Site

Selector: TypeAlias = str | type | Role | Callable[[Any], Any] | tuple | list | None
"""A glob on names, a module class, a `Role`, a function as for `eqx.tree_at`, or a
tuple of them, which is their union. `None` is no selector."""

_FLAX_NAMES = {
    Role.MATRIX: "kernel",
    Role.EMBEDDING: "embedding",
    Role.BIAS: "bias",
    Role.NORM: "scale",
}


@dataclasses.dataclass(frozen=True)
class Selection:
    """A selector after `init`: names only, so that it pickles and compares equal."""

    names: frozenset[str]
    among: frozenset[str]

    def __repr__(self) -> str:
        return f"<{len(self.names)} parameters>"


def selector() -> Any:
    """Declare a field that holds a selector, or `None`, until `init` resolves it."""
    return eqx.field(static=True, default=None, converter=as_selector, metadata={"selector": True})


def as_selector(value: Any) -> Any:
    """Check a selector's form, and make it hashable."""
    if isinstance(value, tuple | list):
        return tuple(map(as_selector, value))
    is_function = callable(value) and not isinstance(value, eqx.Module)
    if is_function or isinstance(value, str | Role | Selection | None):
        return value
    raise TypeError(
        f"A {type(value).__name__} is not a selector. Use a glob ('head.*'), a module "
        "class, an eqopt.Role, a function (lambda m: m.head) or a tuple of them."
    )


class Candidate(NamedTuple):
    site: Site
    role: Role


class Catalogue:
    """A model's floating-point arrays, for selectors to pick from."""

    def __init__(self, model: Flat, candidates: dict[str, Candidate]):
        self.model = model
        self.candidates = candidates
        self.trainable = frozenset(candidates)

    def restricted_to(self, names: Iterable[str]) -> "Catalogue":
        return Catalogue(self.model, {name: self.candidates[name] for name in names})

    def select(self, selector: Any, label: str) -> Selection:
        """Resolve `selector`; `label` is what the user calls it."""
        return Selection(frozenset(self._match(selector, label)), frozenset(self.candidates))

    def nearest(self, text: str) -> str:
        names = difflib.get_close_matches(text, self.candidates, n=4, cutoff=0)
        return f"The nearest names are: {', '.join(names) or 'none'}."

    def _match(self, selector: Any, label: str) -> set[str]:
        items = self.candidates.items()
        match selector:
            case None:
                return set()
            case tuple():
                return set().union(*(self._match(part, label) for part in selector))
            case Selection():
                return self._reuse(selector, label)
            case Role():
                return self._with_role(selector, label)
            case type():
                return {n for n, c in items if _lies_in(c.site, selector)}
            case str():
                names = {n for n, c in items if _fits(c.site, selector)}
            case _:
                names = self._call(selector, label)
        if not names:
            raise ValueError(
                f"{label}: {show(selector)} matches no parameter. " + self.nearest(show(selector))
            )
        return names

    def _with_role(self, role: Role, label: str) -> set[str]:
        own = {name: c for name, c in self.candidates.items() if c.site.holder is None}
        names = {name for name, c in own.items() if c.role is role}
        lookalikes = (
            n
            for n, c in own.items()
            if c.role is Role.OTHER and c.site.keys[-1:] == (_FLAX_NAMES.get(role),)
        )
        if not names and (missed := next(lookalikes, None)):
            warnings.warn(
                f"{label}: {role!r} matches nothing, not even {missed}, since roles come from "
                f"Equinox layers. Pick such arrays by name, as in '*{_FLAX_NAMES[role]}'.",
                stacklevel=2,
            )
        return names

    def _reuse(self, selection: Selection, label: str) -> set[str]:
        if unseen := sorted(self.candidates.keys() - selection.among):
            raise ValueError(
                f"{label} was resolved by an earlier init, which did not see {unseen[0]}. "
                "Call init on the template, the optimizer as it was constructed."
            )
        return self.candidates.keys() & selection.names

    def _call(self, function: Callable[[Any], Any], label: str) -> set[str]:
        marked = self.model.rebuild(
            {site.path: _Marker(site.name, np.shape(leaf)) for site, leaf in self.model}
        )
        picked = function(marked)
        if not all(isinstance(leaf, _Marker) for leaf in jax.tree.leaves(picked)):
            raise TypeError(
                f"{label}: a function must return parts of the model, as for "
                "eqx.tree_at (lambda m: m.head), not a mask or new values."
            )
        # Picking a layer does not pick an optimizer that it holds.
        return {
            marker.name
            for site, marker in Flat(picked)
            if marker.name in self.candidates and not _is_held_by_layer(site)
        }


@dataclasses.dataclass(frozen=True)
class _Marker:
    """Stands for one leaf while a selector function runs."""

    name: str
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _is_held_by_layer(site: Site) -> bool:
    above = site.ancestors[: site.holder or 0]
    return any(isinstance(node, eqx.Module) for node in above)


def _lies_in(site: Site, cls: type) -> bool:
    return any(isinstance(node, cls) for node in site.ancestors[site.holder :])


def _fits(site: Site, glob: str) -> bool:
    if site.name != glob and not fnmatch.fnmatchcase(site.name, glob):
        return False
    if not site.holder:
        return True
    # "*" and "*.weight" must not train the moments of an optimizer that the model
    # holds: the glob has to mention that optimizer, or the hyperparameter.
    fields = [key for key in site.keys[: site.holder] if not key.isdigit()]
    is_state = "state" in site.keys[site.holder :]
    mentions_holder = not fields or fields[-1] in glob
    return mentions_holder or (not is_state and glob.endswith(site.keys[-1]))
