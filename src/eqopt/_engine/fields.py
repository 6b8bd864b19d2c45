"""The kinds of field besides hyperparameters, and how the engine lists a module's fields."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import equinox as eqx
import numpy as np

from .._math import Tree
from .._model.selectors import as_selector

if TYPE_CHECKING:
    from .hyper import Domain


def tracked(start: Any, *, key: str | None = None, init: Literal[False] = False) -> Any:
    """Declare a field of state that belongs to no parameter. It is saved and carried.

    A public field is a scalar, which `metrics()` shows under its name. One with a leading
    underscore may be any tree of arrays, and is no metric.

    Args:
        start: What `init` sets it to. `None` leaves that to the part's `start` hook.
        key: Its name in checkpoints, by default the field's without the underscore.
        init: Tells type checkers that constructors do not take it.
    """
    blank = None  # Equinox warns about floats in fields that a constructor does not take
    if isinstance(start, int):
        start = blank = np.array(start, bool if isinstance(start, bool) else np.int32)
    metadata = {"start": start, "key": key}
    return eqx.field(init=init, repr=False, default_factory=lambda: blank, metadata=metadata)


def option(default: Any, *, at_least: int | None = None) -> Any:
    """Declare a static field: one that decides shapes, slots or branches.

    Its value is checked against its annotation, and against `at_least` if it is a size.
    """
    return eqx.field(
        static=True, default=default, converter=comparable, metadata={"at_least": at_least}
    )


def selector(*, labelled: bool = False) -> Any:
    """Declare a field that holds a selector, or `None`. `init` turns it into a set of names.

    A formula asks `leaf.selected("field")`; `no_decay` also decides `leaf.decays`.

    Args:
        labelled: It holds `(label, selector)` pairs instead. Errors name the label.
    """

    def as_labelled(pairs: Any) -> tuple:
        return tuple((label, as_selector(x)) for label, x in pairs or ())

    metadata = {"selector": True, "labelled": labelled}
    converter = as_labelled if labelled else as_selector
    return eqx.field(static=True, default=None, converter=converter, metadata=metadata)


def arguments(module: Any) -> Iterator[dataclasses.Field]:
    """The fields that a module's constructor sets."""
    return (field for field in dataclasses.fields(module) if field.init)


def domains(module: Any) -> dict[str, "Domain"]:
    """A module's hyperparameters."""
    fields = dataclasses.fields(module)
    return {f.name: f.metadata["domain"] for f in fields if "domain" in f.metadata}


def tracked_keys(module: Any) -> dict[str, str]:
    """A module's tracked fields, with their names in checkpoints."""
    fields = (f for f in dataclasses.fields(module) if "start" in f.metadata)
    return {f.name: f.metadata["key"] or f.name.lstrip("_") for f in fields}


def label_of(module: object, field: str) -> str:
    return f"{type(module).__name__}'s {field}"


def altered(module: Tree, /, **changes: object) -> Tree:
    """A copy with some fields changed, neither converted nor checked."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **changes)
    return copy


def comparable(value: Any) -> Any:
    """A static value in a form that is equal wherever it means the same, as jit needs."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is functools.partial:
        partial = _Partial(value.func, *value.args, **value.keywords)
        try:
            hash(partial)
        except TypeError:
            return value
        return partial
    return value


class _Partial(functools.partial):
    def _key(self) -> tuple:
        values = (*enumerate(self.args), *sorted(self.keywords.items()))
        return self.func, *((key, type(x), comparable(x)) for key, x in values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Partial) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())
