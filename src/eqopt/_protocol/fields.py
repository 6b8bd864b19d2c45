"""Declare options, selectors and tracked state, and list the fields of a module."""

import dataclasses
import functools
from typing import Any, Literal

import equinox as eqx
import numpy as np

from .._math import Tree
from .._model.selectors import as_selector


def tracked(start: Any, *, key: str | None = None, init: Literal[False] = False) -> Any:
    """Declare a field for state that belongs to no parameter, such as a counter.

    Checkpoints and `carry` keep it. A field with a public name must be a scalar, and `metrics()`
    shows it. One whose name begins with an underscore may be any tree of arrays, and is not shown.

    Args:
        start: Its value after `init`. With `None`, the `start` hook sets the value.
        key: Its name in checkpoints, by default the field's name without the underscore.
        init: Leave this out. It tells type checkers that the constructor does not take the field.
    """
    blank = None  # Equinox warns about floats in fields that a constructor does not take
    if isinstance(start, int):
        dtype = bool if isinstance(start, bool) else np.int32
        start = blank = np.array(start, dtype)
    metadata = {"start": start, "key": key}
    return eqx.field(init=init, repr=False, default_factory=lambda: blank, metadata=metadata)


def option(default: Any, *, at_least: int | None = None) -> Any:
    """Declare a static field, which may decide shapes, slots or Python branches.

    Unlike a hyperparameter, an option cannot be scheduled or replaced. Its value is checked against
    the field's annotation.

    Args:
        default: Its value when none is given.
        at_least: An inclusive lower bound, for an integer.
    """
    return eqx.field(
        static=True, default=default, converter=comparable, metadata={"at_least": at_least}
    )


def selector(*, labelled: bool = False) -> Any:
    """Declare a field that holds a selector, or `None`. `init` finds the parameters that it picks.

    In `step_leaf`, `leaf.selected("field")` says whether it picked the current parameter. A field
    that is called `no_decay` also sets `leaf.decays`.

    Args:
        labelled: The field holds `(label, selector)` pairs instead, and errors name the label.
    """

    def as_labelled(pairs: Any) -> tuple:
        return tuple((label, as_selector(x)) for label, x in pairs or ())

    metadata = {"selector": True, "labelled": labelled}
    converter = as_labelled if labelled else as_selector
    return eqx.field(static=True, default=None, converter=converter, metadata=metadata)


def arguments(module: Any) -> tuple[dataclasses.Field, ...]:
    """The fields that a module's constructor sets."""
    return _arguments(type(module))


def is_static(field: dataclasses.Field) -> bool:
    return field.metadata.get("static", False)


def is_selector(field: dataclasses.Field) -> bool:
    return "selector" in field.metadata


def is_labelled(field: dataclasses.Field) -> bool:
    """Whether it is a selector field that holds `(label, selector)` pairs."""
    return field.metadata.get("labelled", False)


def tracked_keys(module: Any) -> dict[str, str]:
    """A module's tracked fields, with their names in checkpoints."""
    fields = _tracked_fields(type(module))
    return {field.name: field.metadata["key"] or field.name.lstrip("_") for field in fields}


def tracked_starts(module: Any) -> dict[str, Any]:
    """A module's tracked fields, with the values that `init` gives them."""
    return {field.name: field.metadata["start"] for field in _tracked_fields(type(module))}


def label_of(module: object, field: str) -> str:
    """A field's name for messages, such as "Adam's b1"."""
    return f"{type(module).__name__}'s {field}"


def altered(module: Tree, /, **changes: object) -> Tree:
    """A copy with some fields changed. Unlike a constructor, it converts and checks nothing."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **changes)
    return copy


def comparable(value: Any) -> Any:
    """A static value in a form that compares by content, so that jit does not trace again."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is functools.partial:
        partial = _ComparablePartial(value.func, *value.args, **value.keywords)
        try:
            hash(partial)
        except TypeError:
            return value
        return partial
    return value


@functools.lru_cache(maxsize=1024)
def _arguments(cls: type) -> tuple[dataclasses.Field, ...]:
    return tuple(field for field in dataclasses.fields(cls) if field.init)


@functools.lru_cache(maxsize=1024)
def _tracked_fields(cls: type) -> tuple[dataclasses.Field, ...]:
    return tuple(field for field in dataclasses.fields(cls) if "start" in field.metadata)


class _ComparablePartial(functools.partial):
    """A partial that equals any other with the same function and arguments."""

    def _key(self) -> tuple:
        values = (*enumerate(self.args), *sorted(self.keywords.items()))
        return self.func, *((key, type(x), comparable(x)) for key, x in values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ComparablePartial) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())
