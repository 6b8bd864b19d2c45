"""What a checkpoint says about an optimizer besides its arrays."""

import re
import zlib
from collections.abc import Iterator, Set
from typing import Any

from .._engine.entries import setting_entries
from .._engine.fields import arguments
from .._engine.part import Part
from .._engine.stack import parts
from .._engine.tunable import Tunable, held, kind_of
from .._model.selectors import Selection


def describe(outermost: Part, also: Set[str] = frozenset()) -> dict[str, Any]:
    """`also` is added to every set of parameters."""
    stack = dict(parts(outermost))
    return {
        "classes": {prefix: type(part).__name__ for prefix, part in stack.items()},
        "options": dict(x for prefix, part in stack.items() for x in _options(part, prefix, also)),
        "parameters": {k: _checksum(x._layout.trainable.keys() | also) for k, x in stack.items()},
        "hyperparameters": list(setting_entries(outermost)),
    }


def disagreements(
    saved: dict[str, Any], current: dict[str, Part], section: str, version: int
) -> Iterator[str]:
    """How a file's optimizers differ from the current ones, in one section of `describe`."""

    def texts(descriptions: dict[str, Any]) -> dict[str, str]:
        items = ((name, *x) for name, d in descriptions.items() for x in d[section].items())
        return {f"{name}/{key}".rstrip("/"): text for name, key, text in items}

    theirs, ours = texts(saved), texts({name: describe(x) for name, x in current.items()})
    # The release that wrote format 1 took the arrays that now pass through for parameters.
    old = {name: x for name, x in current.items() if version == 1 and x._layout.passive}
    widest = texts({name: describe(x, x._layout.passive) for name, x in old.items()})
    # An option that the file lacks is newer than it, or is that of a replaced schedule.
    for key in theirs if section == "options" else theirs | ours:
        found, least, most = (side.get(key, "none") for side in (theirs, ours, widest))
        is_between = _size(least) < _size(found) < _size(most)
        if found != least and not (key in widest and (found == most or is_between)):
            yield f"{key}: the file has {found}, `like` has {least}"


def _options(module: Tunable | Part, prefix: str, also: Set[str]) -> Iterator[tuple[str, str]]:
    """Static fields, and the classes of schedules and projections."""
    for field in arguments(module):
        key, value = prefix + field.name, getattr(module, field.name)
        if field.name.startswith("_"):
            continue
        if field.metadata.get("static"):
            yield key, _text(value, also)
            continue
        items = (
            {f"{key}.{i}": x for i, x in enumerate(value)}
            if isinstance(value, tuple)
            else {key: value}
        )
        for key, item in items.items():
            if kind_of(item) == "setting" or field.name in held(module):
                yield key, type(item).__name__
                yield from _options(item, f"{key}.", also)


def _text(value: Any, also: Set[str]) -> str:
    """The same in every process and release, so a function is only "a function"."""
    if isinstance(value, Selection):
        return _checksum(value.names | also)
    if isinstance(value, tuple):
        return f"({', '.join(_text(x, also) for x in value)})"
    if isinstance(value, str | int | float | None):
        return repr(value)
    return "a function" if callable(value) else "an object"


def _checksum(names: Set[str]) -> str:
    checksum = zlib.crc32("\n".join(sorted(names)).encode())
    return f"{len(names)} parameters (checksum {checksum:08x})"


def _size(text: str) -> int:
    """How many parameters the checksums in a text stand for."""
    return sum(map(int, re.findall(r"([0-9]{1,9}) parameters", text)))
