"""Compare two sets of named arrays, and say briefly how they differ."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._math import dtype_of, is_array, is_complex, is_inexact, is_numeric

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
) -> list[str]:
    """One line for each name that differs. Expected values need only a shape and a dtype."""
    wrong = []
    for name, wanted in expected.items():
        if difference := _difference(wanted, found.get(name), dtypes_fit):
            wrong.append(f"{name}: {difference}")
    extra = []
    for name, array in found.items():
        if name not in expected:
            extra.append(f"{name}: expected nothing, found shape {np.shape(array)}")
    # Messages show only the first lines. Alternating shows a renamed array under both names.
    alternating = itertools.chain.from_iterable(itertools.zip_longest(wrong, extra))
    return [line for line in alternating if line is not None]


def _difference(wanted: Any, found: Any, dtypes_fit: DtypeRule) -> str | None:
    shape = tuple(wanted.shape)
    if found is None:
        return f"expected shape {shape}, found nothing"
    if not is_numeric(found):
        return f"expected shape {shape}, found a {type(found).__name__}"
    if np.shape(found) != shape:
        return f"expected shape {shape}, found {np.shape(found)}"
    if not dtypes_fit(wanted, found):
        dtype = found.dtype if is_array(found) else dtype_of(found)
        return f"expected dtype {wanted.dtype}, found {dtype}"
    return None
