"""Compare two sets of named arrays, and say briefly how they differ."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .._math import dtype_of, is_array, is_complex, is_inexact, is_numeric

_SHOWN = 4

DtypeRule = Callable[[Any, Any], bool]


def same_dtype(expected: Any, found: Any) -> bool:
    return dtype_of(found) == expected.dtype


def same_kind(expected: Any, found: Any) -> bool:
    """Floats of any width will do for each other, and so will complex numbers."""
    if not is_inexact(found):
        return same_dtype(expected, found)
    return is_complex(dtype_of(found)) == is_complex(expected.dtype)


def differences(
    expected: Mapping[str, Any], found: Mapping[str, Any], dtypes_fit: DtypeRule = same_dtype
) -> Iterator[str]:
    """One line per offending name. Expected values need only a shape and a dtype."""
    lines = {}
    for name, want in expected.items():
        got: Any = found.get(name)
        if not is_numeric(got):
            what = "nothing" if got is None else f"a {type(got).__name__}"
            lines[name] = f"expected shape {tuple(want.shape)}, found {what}"
        elif np.shape(got) != tuple(want.shape):
            lines[name] = f"expected shape {tuple(want.shape)}, found {np.shape(got)}"
        elif not dtypes_fit(want, got):
            dtype = got.dtype if is_array(got) else dtype_of(got)
            lines[name] = f"expected dtype {want.dtype}, found {dtype}"
    extras = {
        name: f"expected nothing, found shape {np.shape(got)}"
        for name, got in found.items()
        if name not in expected
    }
    # Alternate, so that a renamed array shows under both of its names.
    queues = [list(lines.items()), list(extras.items())]
    for i in range(max(map(len, queues))):
        yield from (": ".join(queue[i]) for queue in queues if i < len(queue))


def complain(
    headline: str, lines: Iterable[str], mend: str, error: type[TypeError] = TypeError
) -> None:
    """Raise a `TypeError` with the first few lines, if there are any."""
    if lines := list(lines):
        more = [f"... and {len(lines) - _SHOWN} more"] * (len(lines) > _SHOWN)
        body = "".join(f"  {line}\n" for line in lines[:_SHOWN] + more)
        raise error(f"{headline}:\n{body}{mend}")
