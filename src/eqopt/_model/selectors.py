"""The one language for picking parameters: globs, classes, roles, functions and masks."""

import contextlib
import dataclasses
import difflib
import fnmatch
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import numpy as np

from .._math import is_array, show, some
from .axes import Role
from .paths import Flat, Site, Use

Selector: TypeAlias = str | type | Role | Callable[[Any], Any] | Collection[Any] | eqx.Module | None
"""A glob on names, a module class, a `Role`, a function as for `eqx.tree_at`, a tree of
booleans shaped like the model, or a tuple of them, which is their union. `None` picks nothing."""

_FORMS = (
    "Use a glob ('head.*'), a module class, an eqopt.Role, a function (lambda m: m.head), "
    "a tree of booleans shaped like the model, or a tuple of them."
)
_FLAX_NAMES = {
    Role.MATRIX: "kernel",
    Role.EMBEDDING: "embedding",
    Role.BIAS: "bias",
    Role.NORM: "scale",
}


@dataclasses.dataclass(frozen=True)
class Selection:
    """A selector after `init`: a collection of names, so that it pickles and compares equal."""

    names: frozenset[str]
    among: frozenset[str]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.names))

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<{len(self)} parameters>"


@dataclasses.dataclass(frozen=True)
class _Mask:
    """A tree of booleans, made hashable."""

    flags: tuple[tuple[tuple[str, ...], bool], ...]
    union: tuple = ()  # its other reading, if it is a sequence of such trees

    def __repr__(self) -> str:
        return "<a tree of booleans>"


def as_selector(value: Any, label: str = "") -> Any:
    """Check a selector's form, and make it hashable."""
    if isinstance(value, str | type | Role | Selection | _Mask | None):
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
    where = f"{label}: " * bool(label)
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


class Candidate(NamedTuple):
    site: Site
    role: Role


class Catalogue:
    """A model's floating-point arrays, for selectors to pick from."""

    def __init__(self, model: Flat, candidates: dict[str, Candidate]):
        self.model = model
        self.candidates = candidates

    def restricted_to(self, names: Iterable[str]) -> "Catalogue":
        return Catalogue(self.model, {name: self.candidates[name] for name in names})

    def select(self, selector: Selector, label: str, required: bool = False) -> Selection:
        """Resolve `selector`; `label` is what the user calls it."""
        names = self._match(as_selector(selector, label), label)
        if required and not names:
            raise self._no_match(selector, label)
        return Selection(frozenset(names), frozenset(self.candidates))

    def _no_match(self, selector: Selector, label: str) -> ValueError:
        names = difflib.get_close_matches(show(selector), self.candidates, n=4, cutoff=0)
        return ValueError(
            f"{label}: {show(selector)} matches no parameter. "
            f"The nearest names are: {', '.join(names) or 'none'}."
        )

    def _match(self, selector: Any, label: str) -> set[str]:
        items = self.candidates.items()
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
                return self._with_role(selector, label)
            case type():
                return {n for n, c in items if _lies_in(c.site, selector)}
            case str():
                names = {n for n, c in items if _fits(c.site, selector)}
            case _:
                names = self._call(selector, label)
        if not names:
            raise self._no_match(selector, label)
        return names

    def _with_role(self, role: Role, label: str) -> set[str]:
        own = {name: c for name, c in self.candidates.items() if c.site.use is Use.PARAMETER}
        names = {name for name, c in own.items() if c.role is role}
        lookalikes = (
            n
            for n, c in own.items()
            if c.role is Role.OTHER and c.site.keys[-1:] == (_FLAX_NAMES.get(role),)
        )
        if not names and (missed := next(lookalikes, None)):
            warnings.warn(
                f"{label}: {role!r} matches nothing, not even {missed}, since roles come from "
                f"Equinox layers. Pick such arrays by name, as in '*{_FLAX_NAMES[role]}', or "
                "declare them with init(model, roles=...).",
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

    def _masked(self, mask: _Mask, label: str) -> set[str]:
        """A flag may stand for a whole subtree, as in `eqx.partition`."""
        flags = dict(mask.flags)

        def prefixes(site: Site) -> list[tuple[str, ...]]:
            return [site.keys[:depth] for depth in range(len(site.keys) + 1)]

        places = {keys for site in self.model.structure.sites for keys in prefixes(site)}
        sites = {n: c.site for n, c in self.candidates.items() if c.site.use is not Use.STATE}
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

    def _call(self, function: Callable[[Any], Any], label: str) -> set[str]:
        marked = self.model.rebuild(
            {site.path: _Marker(site.name, np.shape(leaf)) for site, leaf in self.model}
        )
        try:
            picked = function(marked)
        except Exception as error:
            raise TypeError(
                f"{label}: {show(function)} could not pick from the model ({error}). {_FORMS}"
            ) from error
        if not all(isinstance(leaf, _Marker) for leaf in jax.tree.leaves(picked)):
            raise TypeError(
                f"{label}: a function must return parts of the model, as for "
                f"eqx.tree_at (lambda m: m.head), not a mask or new values. {_FORMS}"
            )
        return {
            marker.name
            for site, marker in Flat(picked)
            if marker.name in self.candidates and not _comes_along(site)
        }


@dataclasses.dataclass(frozen=True)
class _Marker:
    """Stands for one leaf while a selector function runs."""

    name: str
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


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
        return glob.endswith(site.keys[-1]) if site.box else "state" in glob.split(".")
    fields = [key for key in site.keys[: site.holder] if not key.isdigit()]
    return not fields or fields[-1] in glob or glob.endswith(site.keys[-1])
