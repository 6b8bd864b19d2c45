"""What a checkpoint says about an optimizer besides its arrays."""

import zlib
from collections.abc import Collection, Iterator
from typing import Any

from .._engine.entries import setting_entries
from .._engine.fields import arguments
from .._engine.part import Part
from .._engine.stack import parts
from .._engine.tunable import Tunable, held, kind_of
from .._model.selectors import Selection


def describe(outermost: Part) -> dict[str, Any]:
    return {
        "classes": {prefix: type(part).__name__ for prefix, part in parts(outermost)},
        "options": {
            key: text for prefix, part in parts(outermost) for key, text in _options(part, prefix)
        },
        "parameters": {
            prefix: _checksum(part._layout.trainable) for prefix, part in parts(outermost)
        },
        "hyperparameters": list(setting_entries(outermost)),
    }


def _options(module: Tunable | Part, prefix: str) -> Iterator[tuple[str, str]]:
    """Static fields, and the classes of schedules and projections."""
    for field in arguments(module):
        key, value = prefix + field.name, getattr(module, field.name)
        if field.name.startswith("_"):
            continue
        if field.metadata.get("static"):
            yield key, _text(value)
            continue
        items = (
            {f"{key}.{i}": x for i, x in enumerate(value)}
            if isinstance(value, tuple)
            else {key: value}
        )
        for key, item in items.items():
            if kind_of(item) == "setting" or field.name in held(module):
                yield key, type(item).__name__
                yield from _options(item, f"{key}.")


def _text(value: Any) -> str:
    """The same in every process and release, so a function is only "a function"."""
    if isinstance(value, Selection):
        return _checksum(value.names)
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, str | int | float | None):
        return repr(value)
    return "a function" if callable(value) else "an object"


def _checksum(names: Collection[str]) -> str:
    checksum = zlib.crc32("\n".join(sorted(names)).encode())
    return f"{len(names)} parameters (checksum {checksum:08x})"
