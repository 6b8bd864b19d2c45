"""Short forms of values, for reprs and messages."""

from collections.abc import Iterable

import jax
from jax.core import Tracer

from .arrays import is_array, is_real

_MOST_SHOWN = 4


def show(value: object) -> str:
    """A number as a number, an array as its dtype and shape, and a function by its name."""
    if is_array(value):
        has_values = not isinstance(value, Tracer | jax.ShapeDtypeStruct)
        if has_values and value.shape == () and is_real(value):
            return f"{float(value):.7g}"
        return f"{value.dtype}{list(value.shape)}"
    if type(value) is tuple:
        items = ", ".join(map(show, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    return getattr(value, "__name__", None) or repr(value)


def described(value: object) -> str:
    """Describe, for an error message, what was given in place of an optimizer or a transform."""
    if isinstance(value, type):
        return f"{value.__name__} (the class)"
    if isinstance(value, tuple) and hasattr(value, "init") and hasattr(value, "update"):
        return "an optax transformation (eqopt.FromOptax(tx) makes an optimizer of one)"
    return type(value).__name__


def counted(number: int, noun: str) -> str:
    """As in `1 array` and `2 arrays`."""
    return f"{number} {noun}" if number == 1 else f"{number:,} {noun}s"


def some(names: Iterable[str]) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    text = ", ".join(names[:_MOST_SHOWN])
    if len(names) > _MOST_SHOWN:
        text += f" and {len(names) - _MOST_SHOWN} more"
    return text


def raise_if_any(
    headline: str, problems: Iterable[str], fix: str, error: type[Exception] = TypeError
) -> None:
    """If there are problems, raise an error that lists the first few and says how to fix them."""
    problems = list(problems)
    if not problems:
        return
    lines = problems[:_MOST_SHOWN]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"... and {len(problems) - _MOST_SHOWN} more")
    listing = "".join(f"  {line}\n" for line in lines)
    raise error(f"{headline}:\n{listing}{fix}")
