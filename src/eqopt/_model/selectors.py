"""The forms of selector by which a user picks parameters. `catalogue.py` applies them."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax

from .._math import is_array, show
from .axes import Role
from .parameter import Parameter
from .paths import Flat

FORMS = (
    "Use a name ('head'), a glob ('*.bias'), a module class, an eqopt.Role, "
    "a function (lambda m: m.head), a tree of booleans shaped like the model, or a tuple of them."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Where:
    """A selector that picks parameters by what `init` found out about them.

    Args:
        condition: A function that takes a `Parameter`, and returns whether to pick it.

    Example:
        ```python
        vectors = eqopt.Where(lambda parameter: len(parameter.shape) == 1)
        opt = eqopt.AdamW(1e-3, no_decay=vectors).init(model)
        ```
    """

    condition: Callable[[Parameter], bool]

    def __post_init__(self):
        if not callable(self.condition):
            raise TypeError(f"Where needs a function of a Parameter, not {show(self.condition)}.")

    def __repr__(self) -> str:
        return f"Where({show(self.condition)})"


@dataclasses.dataclass(frozen=True, repr=False)
class IfAny:
    """A selector that may pick nothing, for a recipe that has to serve many models.

    It is otherwise an error if a name, a function, a `Where` or a group picks nothing.
    A `Role` that matches nothing is still an error if an undeclared array could have that role.

    Args:
        selector: Any selector.

    Example:
        ```python
        tables = eqopt.IfAny(eqopt.Role.EMBEDDING), eqopt.LazyAdam(1e-2)
        opt = eqopt.Groups(tables=tables, rest=eqopt.AdamW(1e-3)).init(model)
        ```
    """

    selector: "Selector"

    def __post_init__(self):
        object.__setattr__(self, "selector", as_selector(self.selector, "IfAny"))

    def __repr__(self) -> str:
        return f"IfAny({show(self.selector)})"


Selector: TypeAlias = (
    str | type | Role | Where | IfAny | Callable[[Any], Any] | Collection[Any] | eqx.Module | None
)
"""A way to pick some of a model's parameters.

It is a name or a glob, a module class, a `Role`, a function as for `eqx.tree_at`, a tree of
booleans shaped like the model or a function that returns one, a `Where` or an `IfAny`. A tuple of
selectors picks what any of them picks, and `None` picks nothing.
"""


@dataclasses.dataclass(frozen=True)
class Selection:
    """The names that a selector picked. Unlike a function, it can be pickled and compared.

    Attributes:
        names: The parameters that it picked.
        among: The parameters that it had to pick from.
        by_role: Whether the selector included a `Role`.
        may_be_empty: Whether the selector was an `IfAny`, or a tuple of them.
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


class _Flag(NamedTuple):
    keys: tuple[str, ...]
    is_set: bool


@dataclasses.dataclass(frozen=True)
class Mask:
    """A tree of booleans, in a form that can be hashed.

    Attributes:
        flags: Each boolean, with the keys that lead to it.
        union: A tuple of trees may be one mask for a model that is a tuple, or the union of several
            masks. This holds the second reading, if there is one.
    """

    flags: tuple[_Flag, ...]
    union: tuple = ()

    def __repr__(self) -> str:
        return "<a tree of booleans>"


def as_selector(value: Any, label: str = "") -> Any:
    """Check that a value is a selector, and make it hashable. Errors begin with `label`."""
    if isinstance(value, str | type | Role | Where | IfAny | Selection | Mask | None):
        return value
    if is_tree_of_booleans(value):
        flags = tuple(_Flag(site.keys, bool(flag)) for site, flag in Flat(value))
        if isinstance(value, tuple | list) and not any(map(_is_boolean, value)):
            return Mask(flags, union=tuple(map(as_selector, value)))
        return Mask(flags)
    if isinstance(value, tuple | list):
        return tuple(as_selector(x, label) for x in value)
    if isinstance(value, Collection) and not isinstance(value, Mapping) and not is_array(value):
        return tuple(sorted(map(as_selector, value), key=show))
    if callable(value) and not isinstance(value, eqx.Module):
        return value
    where = f"{label}: " if label else ""
    raise TypeError(f"{where}this {type(value).__name__} is not a selector. {FORMS}")


def as_pairs(value: Any, label: str) -> list[tuple[Any, Any]]:
    """Read a dict with selectors for keys, or a sequence of `(selector, value)` pairs."""
    if value is None:
        return []
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    is_sequence = isinstance(pairs, tuple | list)
    if not is_sequence or not all(isinstance(x, tuple | list) and len(x) == 2 for x in pairs):
        raise TypeError(
            f"{label} must be a dict with selectors for keys, or a sequence of (selector, value) "
            f"pairs, not {show(value)}."
        )
    return [(as_selector(selector, label), x) for selector, x in pairs]


def is_tree_of_booleans(value: object) -> bool:
    """Whether all the leaves of a tree are booleans. A lone boolean does not count as a tree."""
    leaves = jax.tree.leaves(value)
    return bool(leaves) and leaves[0] is not value and all(map(_is_boolean, leaves))


def _is_boolean(leaf: object) -> bool:
    if is_array(leaf):
        return leaf.shape == () and leaf.dtype == bool
    return isinstance(leaf, bool)
