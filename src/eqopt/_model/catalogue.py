"""Apply a selector to a model, to find the names of the parameters that it picks."""

import contextlib
import dataclasses
import difflib
import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._math import show, some
from .axes import Role
from .parameter import Parameter
from .paths import Flat, Site, Use
from .selectors import (
    FORMS,
    IfAny,
    Mask,
    Selection,
    Selector,
    Where,
    as_selector,
    is_tree_of_booleans,
)

_USE_A_TRACE = "init(model, trace=lambda m: loss_fn(m, batch))"


class Catalogue:
    """The floating-point arrays of a model, for selectors to pick from.

    A Flax `Variable` that is in several places is picked through any of them. `aliases` has its
    first name under each later name.
    """

    def __init__(self, model: Flat, candidates: dict[str, Parameter], aliases: Mapping[str, str]):
        self.model = model
        self.candidates = candidates
        self._aliases = aliases
        self._sites = {}
        for site in model.structure.sites:
            if aliases.get(site.name, site.name) in candidates:
                self._sites[site.name] = site

    def select(self, selector: Selector, label: str, required: bool = False) -> Selection:
        """The parameters that a selector picks.

        Args:
            selector: The selector, as the user wrote it.
            label: What the user calls it, such as `frozen`, for error messages.
            required: Whether even a class or a `Role` has to pick something.
        """
        checked = as_selector(selector, label)
        names = frozenset(self._aliases.get(name, name) for name in self._match(checked, label))
        roles = _roles_in(checked)
        may_be_empty = _may_be_empty(checked)
        if not names:
            self._check_roles_are_known(roles, label)
            if required and not may_be_empty:
                raise self._no_match(selector, label)
        among = frozenset(self.candidates)
        if isinstance(checked, Selection):
            return dataclasses.replace(checked, names=names, among=among)
        return Selection(names, among, by_role=bool(roles), may_be_empty=may_be_empty)

    def _match(self, selector: Any, label: str, may_be_empty: bool = False) -> set[str]:
        match selector:
            case None:
                return set()
            case tuple():
                return set().union(*(self._match(x, label, may_be_empty) for x in selector))
            case IfAny():
                return self._match(selector.selector, label, may_be_empty=True)
            case Selection():
                return self._reused(selector, label)
            case Mask():
                return self._masked(selector, label)
            case Role():
                return {name for name, x in self._parameters().items() if x.role is selector}
            case Where():
                names = {name for name, x in self._parameters().items() if selector.condition(x)}
            case type():
                return {name for name, site in self._sites.items() if _lies_in(site, selector)}
            case str():
                names = self._named(selector) or self._named(f"{selector}.*")
            case _:
                names = self._returned_by(selector)
                if names is None:
                    return self._masked(self._mask_from(selector, label), label)
        # A name or a function that picks nothing is most likely misspelt.
        if not names and not may_be_empty:
            raise self._no_match(selector, label)
        return names

    def _parameters(self) -> dict[str, Parameter]:
        """The candidates, without any state or hyperparameters that the model holds."""
        items = self.candidates.items()
        return {name: x for name, x in items if self._sites[name].use is Use.PARAMETER}

    def _named(self, glob: str) -> set[str]:
        if set(glob).isdisjoint("*?["):
            return self._sites.keys() & {glob}
        return {name for name, site in self._sites.items() if _fits(site, glob)}

    def _reused(self, selection: Selection, label: str) -> set[str]:
        if unseen := sorted(self.candidates.keys() - selection.among):
            raise ValueError(
                f"{label} was resolved by an earlier init, which did not see {unseen[0]}. "
                "Call init on the template, which is the optimizer as it was constructed."
            )
        return self.candidates.keys() & selection.names

    def _masked(self, mask: Mask, label: str) -> set[str]:
        """One boolean may stand for a whole subtree, as in `eqx.partition`."""
        flags = dict(mask.flags)
        subtrees = {keys for site in self.model.structure.sites for keys in _prefixes(site)}
        misfits = [".".join(keys) for keys, flag in flags.items() if flag and keys not in subtrees]
        picked = set()
        for name, site in self._sites.items():
            if site.use is Use.STATE:
                continue
            own = [flags[keys] for keys in _prefixes(site) if keys in flags]
            if any(own):
                picked.add(name)
            elif not own and site.use is Use.PARAMETER and name not in self._aliases:
                misfits.append(name)
        if not misfits:
            return picked
        if mask.union:
            with contextlib.suppress(TypeError):
                return self._match(mask.union, label)
        raise TypeError(
            f"{label}: the tree of booleans is not shaped like the model, at {some(misfits)}."
        )

    def _returned_by(self, function: Callable[[Any], Any]) -> set[str] | None:
        """The parameters that a function returns, or `None` if it returns anything else."""
        markers = {site.path: _Marker(site.name, np.shape(leaf)) for site, leaf in self.model}
        # A function that makes a mask may need real arrays, and so may fail on the markers.
        with contextlib.suppress(Exception):
            picked = function(self.model.rebuild(markers))
            if all(isinstance(leaf, _Marker) for leaf in jax.tree.leaves(picked)):
                names = {marker.name for site, marker in Flat(picked) if _is_meant(site)}
                return names & self._sites.keys()
        return None

    def _mask_from(self, function: Callable[[Any], Any], label: str) -> Mask:
        """The function is given the parameters alone, as a mask function is in optax."""
        others = [site.path for site, _ in self.model if site.name not in self.candidates]
        try:
            flags = function(self.model.rebuild(dict.fromkeys(others)))
        except Exception as error:
            raise TypeError(
                f"{label}: {show(function)} could not pick from the model ({error}). {FORMS}"
            ) from error
        if not is_tree_of_booleans(flags):
            raise TypeError(
                f"{label}: a function must return parts of the model, as for eqx.tree_at "
                f"(lambda m: m.head), or a tree of booleans, not new values. {FORMS}"
            )
        return as_selector(flags, label)

    def _check_roles_are_known(self, roles: list[Role], label: str) -> None:
        """A role may match nothing, unless an undeclared array could be what the user meant."""
        for role in roles:
            if role is Role.HEAD:
                self._check_no_matrix_could_be_the_head(label)
            suspects = [name for name, x in self._parameters().items() if _could_be(x, role)]
            if suspects:
                raise ValueError(
                    f"{label}: {role!r} matches nothing, but {some(suspects)} could have that "
                    "role, since eqopt does not know what such an array is. Let init read the "
                    f"roles from the computation, with {_USE_A_TRACE}, or declare them, as in "
                    f"init(model, roles={{{suspects[0]!r}: {role!r}}}). Declare Role.OTHER for an "
                    "array that has none of the usual roles."
                )

    def _check_no_matrix_could_be_the_head(self, label: str) -> None:
        """Any matrix could be the output layer, unless a tied embedding is known to be that."""
        parameters = self._parameters()
        matrices = [name for name, x in parameters.items() if x.role is Role.MATRIX]
        if matrices and not any(x.is_tied for x in parameters.values()):
            raise ValueError(
                f"{label}: eqopt cannot tell which of {some(matrices)} is the output layer, "
                f"Role.HEAD. Let init find it, with {_USE_A_TRACE}, or declare it, with "
                "init(model, roles={name: Role.HEAD}). The preset also takes its name as head=, "
                "or head=None if the embedding serves as the output layer."
            )

    def _no_match(self, selector: Selector, label: str) -> ValueError:
        names = difflib.get_close_matches(show(selector), self.candidates, n=4, cutoff=0)
        return ValueError(
            f"{label}: {show(selector)} matches no parameter. "
            f"The nearest names are: {', '.join(names) or 'none'}."
        )


@dataclasses.dataclass(frozen=True)
class _Marker:
    """Stands in for one leaf while a selector function runs."""

    name: str
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _roles_in(selector: object) -> list[Role]:
    match selector:
        case Role():
            return [selector]
        case IfAny():
            return _roles_in(selector.selector)
        case tuple():
            return [role for item in selector for role in _roles_in(item)]
    return []


def _may_be_empty(selector: object) -> bool:
    if isinstance(selector, tuple):
        return bool(selector) and all(map(_may_be_empty, selector))
    return isinstance(selector, IfAny)


def _could_be(parameter: Parameter, role: Role) -> bool:
    """Whether a parameter is undeclared, and has the rank of an array with this role."""
    if parameter.source is not None or role is Role.OTHER:
        return False
    rank = len(parameter.axes.layer)
    return rank == 1 if role in (Role.BIAS, Role.NORM) else rank > 1


def _prefixes(site: Site) -> list[tuple[str, ...]]:
    """The keys of each subtree that holds a leaf, from the root down to the leaf itself."""
    return [site.keys[:depth] for depth in range(len(site.keys) + 1)]


def _is_meant(site: Site) -> bool:
    """Whether a function that returned a subtree means to pick this leaf of it.

    To pick a layer is not to pick its state, nor the hyperparameters of an optimizer in it.
    """
    if site.use is Use.STATE:
        # A Flax variable counts only if the function returned that variable itself.
        return site.box is not None and set(site.ancestors) <= {tuple, list}
    above_the_optimizer = site.ancestors[: site.holder or 0]
    return not any(issubclass(cls, eqx.Module) for cls in above_the_optimizer)


def _lies_in(site: Site, cls: type) -> bool:
    """Whether a leaf belongs to an instance of a class. An optimizer's leaves belong only to it."""
    if site.box and issubclass(site.box, cls):
        return True
    ancestors = site.ancestors[site.holder :]
    return site.use is not Use.STATE and any(issubclass(x, cls) for x in ancestors)


def _fits(site: Site, glob: str) -> bool:
    """Whether a glob picks a leaf. It picks state or a hyperparameter only if it mentions it."""
    if site.name == glob:
        return True
    if not fnmatch.fnmatchcase(site.name, glob):
        return False
    if site.use is Use.PARAMETER:
        return True
    mentions_leaf = glob.endswith(site.keys[-1])
    if site.use is Use.STATE:
        is_flax = site.box is not None or site.holder is None
        return mentions_leaf if is_flax else "state" in glob.split(".")
    # For a hyperparameter, it is enough to mention the field that holds the optimizer.
    fields = [key for key in site.keys[: site.holder] if not key.isdigit()]
    return mentions_leaf or not fields or fields[-1] in glob
