"""Print optimizers and schedules as the calls that would construct them, within 100 columns."""

from collections.abc import Iterable, Sequence
from typing import Any

import wadler_lindig as wl

from .._math import show
from .fields import arguments

WIDTH = 100


def shown_arguments(module: Any) -> list[tuple[str, Any]]:
    """The name and value of each public argument of the constructor."""
    names = [field.name for field in arguments(module) if not field.name.startswith("_")]
    return [(name, getattr(module, name)) for name in names]


def call_doc(module: Any, items: Iterable[tuple[str | None, Any]]) -> wl.AbstractDoc:
    """`Class(name=value, ...)`, for a `__pdoc__`. An item without a name is positional."""
    docs = [_doc(x) if name is None else wl.TextDoc(f"{name}=") + _doc(x) for name, x in items]
    return _bracketed(f"{type(module).__name__}(", docs, ")")


def printed(module: Any) -> str:
    return wl.pformat(module, width=WIDTH)


def _doc(value: Any) -> wl.AbstractDoc:
    if isinstance(value, wl.AbstractDoc):
        return value
    if hasattr(type(value), "_eqopt_kind"):
        return value.__pdoc__()
    if type(value) is tuple and len(value) > 1:
        return _bracketed("(", list(map(_doc, value)), ")")
    if type(value) is dict:
        docs = [wl.TextDoc(f"{key!r}: ") + _doc(x) for key, x in value.items()]
        return _bracketed("{", docs, "}")
    return wl.TextDoc(" ".join(show(value).split()))


def _bracketed(begin: str, docs: Sequence[wl.AbstractDoc], end: str) -> wl.AbstractDoc:
    return wl.bracketed(wl.TextDoc(begin), docs, wl.comma, wl.TextDoc(end), indent=4)
