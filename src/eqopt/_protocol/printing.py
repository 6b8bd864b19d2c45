"""Print optimizers and schedules as the calls that would construct them, within 100 columns."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import wadler_lindig as wl

from .._math import counted, show
from .._model.selectors import Selection
from .fields import arguments

WIDTH = 100
_INDENT = 4
_SPACE_OR_NEWLINE = wl.BreakDoc(" ")


class _Item(NamedTuple):
    """One thing between commas. A nested one holds an optimizer or a schedule."""

    doc: wl.AbstractDoc
    is_nested: bool = False

    def after(self, label: str) -> "_Item":
        return self._replace(doc=wl.TextDoc(label) + self.doc)


def shown_arguments(module: Any) -> list[tuple[str, Any]]:
    """The name and value of each public argument of the constructor."""
    names = [field.name for field in arguments(module) if not field.name.startswith("_")]
    return [(name, getattr(module, name)) for name in names]


def call_doc(
    module: Any, named_values: Iterable[tuple[str | None, Any]], trained: Collection[str] = ()
) -> wl.AbstractDoc:
    """`Class(name=value, ...)`, for a `__pdoc__`. A value without a name is positional.

    `trained` names the parameters that an initialised optimizer updates. Of those that one of its
    selectors picked, only these are shown.
    """
    items = []
    for name, value in named_values:
        item = _item(value, trained)
        items.append(item if name is None else item.after(f"{name}="))
    return _bracketed(f"{type(module).__name__}(", items, ")").doc


def printed(module: Any) -> str:
    # The printer does not count the comma that may follow a closing bracket.
    return wl.pformat(module, width=WIDTH - 1)


def _item(value: Any, trained: Collection[str]) -> _Item:
    if isinstance(value, wl.AbstractDoc):
        return _Item(value)
    if hasattr(type(value), "_eqopt_kind"):
        return _Item(value.__pdoc__(), is_nested=True)
    if isinstance(value, Selection):
        return _Item(wl.TextDoc(_picked([name for name in value if name in trained])))
    if type(value) is tuple and len(value) > 1:
        return _bracketed("(", [_item(x, trained) for x in value], ")")
    if type(value) is dict:
        items = [_item(x, trained).after(f"{key!r}: ") for key, x in value.items()]
        return _bracketed("{", items, "}")
    return _Item(wl.TextDoc(" ".join(show(value).split())))


def _picked(names: Sequence[str]) -> str:
    """The names if there is room for them, and otherwise how many there are."""
    listed = ", ".join(names)
    if names and len(listed) <= WIDTH // 3:
        return f"<{listed}>"
    return f"<{counted(len(names), 'parameter')}>"


def _bracketed(begin: str, items: Sequence[_Item], end: str) -> _Item:
    """If it must break, each nested item gets its own line, and the others share lines."""
    lines = []
    for is_nested, run in itertools.groupby(items, lambda item: item.is_nested):
        docs = [item.doc for item in run]
        if is_nested:
            lines.extend(docs)
        else:
            lines.append(_filled(docs))
    doc = wl.bracketed(wl.TextDoc(begin), lines, wl.comma, wl.TextDoc(end), indent=_INDENT)
    return _Item(doc, any(item.is_nested for item in items))


def _filled(docs: Sequence[wl.AbstractDoc]) -> wl.AbstractDoc:
    """Join with commas, breaking the line only before something that would not fit on it."""
    pieces = [docs[0]]
    for doc in docs[1:]:
        pieces += [wl.TextDoc(","), (_SPACE_OR_NEWLINE + doc).group()]
    return wl.ConcatDoc(*pieces)
