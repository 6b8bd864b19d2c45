"""The one language for picking parameters: globs, classes, roles, functions and masks."""

import contextlib
import dataclasses
import difflib
import enum
import fnmatch
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np

from .._math import is_array, show, some
from .axes import Role
from .parameter import Parameter
from .paths import Flat, Site, Use

Selector: TypeAlias = str | type | Role | Callable[[Any], Any] | Collection[Any] | eqx.Module | None
"""A name or a glob, a module class, a `Role`, a function as for `eqx.tree_at`, a tree of booleans
shaped like the model or a function that returns one, or a tuple of these, which is their union.
`None` picks nothing."""

_FORMS = (
    "Use a name ('head'), a glob ('*.bias'), a module class, an eqopt.Role, "
    "a function (lambda m: m.head), a tree of booleans shaped like the model, or a tuple of them."
)


@dataclasses.dataclass(frozen=True)
class Selection:
    """A selector after `init`: a collection of names, so that it pickles and compares equal.

    Attributes:
        names: The parameters that it picked.
        among: Those that it had to pick from.
        by_role: Whether it went by a `Role`. Later releases know the roles of more arrays.
        may_be_empty: Whether it was made by an `IfAny`.
    """

    names: frozenset[str]
    among: frozenset[str]
    by_role: bool = False
    may_be_empty: bool = False

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.names))

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<{len(self)} parameters>"


class Tied(enum.Enum):
    """A selector for the tables that a trace showed to be output layers too."""

    TABLES = enum.auto()

    def __repr__(self) -> str:
        return "<tied tables>"


@dataclasses.dataclass(frozen=True)
class IfAny:
    """A selector of a recipe that serves many models, so that its group may have no parameter."""

    selector: Any

    def __repr__(self) -> str:
        return show(self.selector)


@dataclasses.dataclass(frozen=True)
class _Mask:
    """A tree of booleans, made hashable."""

    flags: tuple[tuple[tuple[str, ...], bool], ...]
    union: tuple = ()  # its other reading, if it is a sequence of such trees

    def __repr__(self) -> str:
        return "<a tree of booleans>"


def as_selector(value: Any, label: str = "") -> Any:
    """Check a selector's form, and make it hashable."""
    if isinstance(value, str | type | Role | Tied | IfAny | Selection | _Mask | None):
        return value
    leaves = jax.tree.leaves(value)
    if leaves and leaves[0] is not value and all(map(_is_boolean, leaves)):
        is_union = isinstance(value, tuple | list) and not any(map(_is_boolean, value))
        flags = tuple((site.keys, bool(flag)) for site, flag in Flat(value))
        return _Mask(flags, tuple(map(as_selector, value)) if is_union else ())
    if isinstance(value, tuple | list):
        return tuple(as_selector(x, label) for x in value)
    if isinstance(value, Collection) and not isinstance(value, Mapping) and not is_array(value):
        return tuple(sorted(map(as_selector, value), key=show))
    if callable(value) and not isinstance(value, eqx.Module):
        return value
    where = f"{label}: " if label else ""
    raise TypeError(f"{where}this {type(value).__name__} is not a selector. {_FORMS}")


def as_pairs(value: Any, label: str) -> list[tuple[Any, Any]]:
    """A dict with selectors for keys, or a sequence of such pairs."""
    pairs = list(value.items()) if isinstance(value, Mapping) else [] if value is None else value
    is_sequence = isinstance(pairs, tuple | list)
    if not is_sequence or not all(isinstance(x, tuple | list) and len(x) == 2 for x in pairs):
        raise TypeError(
            f"{label} must be a dict with selectors for keys, or a sequence of (selector, value) "
            f"pairs, not {show(value)}."
        )
    return [(as_selector(selector, label), x) for selector, x in pairs]


class Catalogue:
    """A model's floating-point arrays, for selectors to pick from."""

    def __init__(self, model: Flat, candidates: dict[str, Parameter]):
        self.model = model
        self.candidates = candidates
        self._sites = {site.name: site for site in model.structure.sites if site.name in candidates}

    def select(self, selector: Selector, label: str, required: bool = False) -> Selection:
        """Resolve `selector`. `label` is what the user calls it, for messages."""
        if isinstance(selector, IfAny):
            return dataclasses.replace(self.select(selector.selector, label), may_be_empty=True)
        checked = as_selector(selector, label)
        names = self._match(checked, label)
        roles = _roles_in(checked)
        if not names:
            self._check_roles_are_known(roles, label)
        if required and not names:
            raise self._no_match(selector, label)
        among = frozenset(self.candidates)
        if isinstance(checked, Selection):
            return dataclasses.replace(checked, names=frozenset(names), among=among)
        return Selection(frozenset(names), among, by_role=bool(roles))

    def _check_roles_are_known(self, roles: list[Role], label: str) -> None:
        """A role may match nothing, unless an undeclared array could be what the user meant."""
        for role in roles:
            if role is Role.HEAD:
                self._check_there_is_no_head(label)
            suspects = [name for name, x in self._parameters().items() if x.could_be(role)]
            if suspects:
                raise ValueError(
                    f"{label}: {role!r} matches nothing, but {some(suspects)} could have that "
                    "role, and no layer says. Let init read the roles from the model, "
                    "init(model, trace=lambda m: loss_fn(m, batch)), or declare them, as in "
                    f"init(model, roles={{{suspects[0]!r}: {role!r}}}). Role.OTHER says that an "
                    "array has none of the usual roles."
                )

    def _check_there_is_no_head(self, label: str) -> None:
        """No layer knows that it is the last, so any matrix could be, unless a table is."""
        parameters = self._parameters()
        matrices = [name for name, x in parameters.items() if x.role is Role.MATRIX]
        if matrices and not any(x.is_tied for x in parameters.values()):
            raise ValueError(
                f"{label}: nothing tells which of {some(matrices)} is the output layer, Role.HEAD. "
                "Let init find it, init(model, trace=lambda m: loss_fn(m, batch)), or declare it, "
                "init(model, roles={name: Role.HEAD}). The preset also takes it as head=, which "
                "is None if the embedding serves as the output layer."
            )

    def _parameters(self) -> dict[str, Parameter]:
        """The candidates, less the settings and state that a model holds."""
        items = self.candidates.items()
        return {name: x for name, x in items if self._sites[name].use is Use.PARAMETER}

    def _no_match(self, selector: Selector, label: str) -> ValueError:
        names = difflib.get_close_matches(show(selector), self.candidates, n=4, cutoff=0)
        return ValueError(
            f"{label}: {show(selector)} matches no parameter. "
            f"The nearest names are: {', '.join(names) or 'none'}."
        )

    def _match(self, selector: Any, label: str) -> set[str]:
        sites = self._sites.items()
        match selector:
            case None:
                return set()
            case tuple():
                return set().union(*(self._match(part, label) for part in selector))
            case Selection():
                return self._reuse(selector, label)
            case _Mask():
                return self._masked(selector, label)
            case Role():
                return {name for name, x in self._parameters().items() if x.role is selector}
            case Tied():
                return {name for name, x in self._parameters().items() if x.is_tied}
            case type():
                return {name for name, site in sites if _lies_in(site, selector)}
            case str():
                names = self._named(selector) or self._named(f"{selector}.*")
            case _:
                picked = self._call(selector, label)
                if isinstance(picked, _Mask):
                    return self._masked(picked, label)
                names = picked
        if not names:
            raise self._no_match(selector, label)
        return names

    def _named(self, glob: str) -> set[str]:
        return {name for name, site in self._sites.items() if _fits(site, glob)}

    def _reuse(self, selection: Selection, label: str) -> set[str]:
        if unseen := sorted(self.candidates.keys() - selection.among):
            raise ValueError(
                f"{label} was resolved by an earlier init, which did not see {unseen[0]}. "
                "Call init on the template, the optimizer as it was constructed."
            )
        return self.candidates.keys() & selection.names

    def _masked(self, mask: _Mask, label: str) -> set[str]:
        """A flag may stand for a whole subtree, as in `eqx.partition`."""
        flags = dict(mask.flags)

        def prefixes(site: Site) -> list[tuple[str, ...]]:
            return [site.keys[:depth] for depth in range(len(site.keys) + 1)]

        places = {keys for site in self.model.structure.sites for keys in prefixes(site)}
        sites = {name: site for name, site in self._sites.items() if site.use is not Use.STATE}
        found = {n: [flags[k] for k in prefixes(site) if k in flags] for n, site in sites.items()}
        unfit = [".".join(keys) for keys, flag in flags.items() if flag and keys not in places]
        unfit += [n for n, site in sites.items() if not found[n] and site.use is Use.PARAMETER]
        if unfit and mask.union:
            with contextlib.suppress(TypeError):
                return self._match(mask.union, label)
        if unfit:
            raise TypeError(
                f"{label}: the tree of booleans is not shaped like the model, at {some(unfit)}."
            )
        return {name for name, flag in found.items() if any(flag)}

    def _call(self, function: Callable[[Any], Any], label: str) -> set[str] | _Mask:
        """The names in the parts of the model that a function returns, or else its mask."""
        markers = {site.path: _Marker(site.name, np.shape(leaf)) for site, leaf in self.model}
        # A function that makes a mask may need real arrays, and so fail on the markers.
        with contextlib.suppress(Exception):
            picked = function(self.model.rebuild(markers))
            if all(isinstance(leaf, _Marker) for leaf in jax.tree.leaves(picked)):
                names = {marker.name for site, marker in Flat(picked) if not _comes_along(site)}
                return names & self.candidates.keys()

        others = [site.path for site, _ in self.model if site.name not in self.candidates]
        try:
            flags = function(self.model.rebuild(dict.fromkeys(others)))
        except Exception as error:
            raise TypeError(
                f"{label}: {show(function)} could not pick from the model ({error}). {_FORMS}"
            ) from error
        leaves = jax.tree.leaves(flags)
        if not leaves or leaves[0] is flags or not all(map(_is_boolean, leaves)):
            raise TypeError(
                f"{label}: a function must return parts of the model, as for eqx.tree_at "
                f"(lambda m: m.head), or a tree of booleans, not new values. {_FORMS}"
            )
        return as_selector(flags, label)


@dataclasses.dataclass(frozen=True)
class _Marker:
    """Stands for one leaf while a selector function runs."""

    name: str
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _roles_in(selector: object) -> list[Role]:
    if isinstance(selector, tuple):
        return [role for item in selector for role in _roles_in(item)]
    return [selector] if isinstance(selector, Role) else []


def _is_boolean(leaf: object) -> bool:
    return isinstance(leaf, bool) or (is_array(leaf) and (leaf.shape, leaf.dtype) == ((), bool))


def _comes_along(site: Site) -> bool:
    """To pick a layer is not to pick an optimizer that it holds, nor anything's state."""
    if site.use is Use.STATE:
        return site.box is None or not set(site.ancestors) <= {tuple, list}
    return any(issubclass(cls, eqx.Module) for cls in site.ancestors[: site.holder or 0])


def _lies_in(site: Site, cls: type) -> bool:
    if site.box and issubclass(site.box, cls):
        return True
    ancestors = site.ancestors[site.holder :]
    return site.use is not Use.STATE and any(issubclass(x, cls) for x in ancestors)


def _fits(site: Site, glob: str) -> bool:
    if site.name != glob and not fnmatch.fnmatchcase(site.name, glob):
        return False
    if site.use is Use.PARAMETER or site.name == glob:
        return True
    # "*" and "*.weight" must not train what passes through: the glob has to mention it.
    if site.use is Use.STATE:
        is_flax = site.box is not None or site.holder is None
        return glob.endswith(site.keys[-1]) if is_flax else "state" in glob.split(".")
    fields = [key for key in site.keys[: site.holder] if not key.isdigit()]
    return not fields or fields[-1] in glob or glob.endswith(site.keys[-1])
