"""Short forms of values, for reprs and messages."""

from collections.abc import Iterable

import jax
from jax.core import Tracer

from .arrays import is_array, is_real


def show(value: object) -> str:
    if is_array(value):
        known = not isinstance(value, Tracer | jax.ShapeDtypeStruct)
        if known and value.shape == () and is_real(value):
            return f"{float(value):.7g}"
        return f"{value.dtype}{list(value.shape)}"
    if type(value) is tuple:
        return f"({', '.join(map(show, value))}{',' * (len(value) == 1)})"
    return getattr(value, "__name__", None) or repr(value)


def some(names: Iterable[str]) -> str:
    """The first few names."""
    names = list(names)
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
