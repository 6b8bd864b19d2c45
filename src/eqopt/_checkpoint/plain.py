"""Load everything that is not an optimizer: arrays, Python numbers, strings and lists of those."""

import itertools
from typing import Any

import jax
import numpy as np

from .._math import as_weak_as, copied_like, dtype_of, is_array, is_numeric, placed_like
from .._model.mismatch import differences
from .restore import overflows
from .trees import Place, is_plain_list, is_text


def loaded_values(
    places: dict[str, Place], saved: dict[str, Any], has_strings: bool
) -> tuple[dict[str, Any], list[str]]:
    """The file's value for each place, and a line for each way in which the two do not fit.

    Args:
        places: The places of `like` that hold no optimizer.
        saved: Everything that the file holds besides optimizers.
        has_strings: False for a format that saved no strings. Those of `like` are then kept.
    """
    saved, values, problems = dict(saved), {}, []
    for name, place in places.items():
        if is_plain_list(place.value):
            items = _take_list(saved, name, place, has_strings)
            if items is not None:
                values[name] = items
            elif place.value:
                problems.append(f"{name}: expected a list, found nothing")
    _spread_lists(saved)

    for name, place in places.items():
        if is_text(place.value) and has_strings:
            values[name] = saved.pop(name, None)
            if not is_text(values[name]):
                problems.append(f"{name}: expected a string, but the file has none")

    numbers = {name: place.value for name, place in places.items() if is_numeric(place.value)}
    problems += _misfits(numbers, saved)
    if not problems:
        values |= {name: _like(old, saved[name]) for name, old in numbers.items()}
    return values, problems


def _take_list(saved: dict[str, Any], name: str, like: Place, has_strings: bool) -> list | None:
    """Remove a list from `saved`, where it is one value or, if it held arrays, one per item."""
    if isinstance(saved.get(name), list):
        return saved.pop(name)
    items = []
    for index in itertools.count():
        key = f"{name}.{index}" if like.path else str(index)
        is_unsaved_text = not has_strings and index < len(like.value) and is_text(like.value[index])
        if is_unsaved_text:
            items.append(like.value[index])
        elif key in saved and np.shape(saved[key]) == ():
            item = saved.pop(key)
            items.append(_as_python(item))
        else:
            break
    return items or None


def _as_python(scalar: Any) -> Any:
    """A saved scalar as a Python number. A string or a PRNG key stays as it is."""
    return scalar.item() if isinstance(scalar, np.ndarray) else scalar


def _spread_lists(saved: dict[str, Any]) -> None:
    """Give each item of the remaining lists a key, for a `like` that holds arrays there."""
    for name in [name for name, value in saved.items() if isinstance(value, list)]:
        prefix = "" if name == "root" else f"{name}."
        for index, item in enumerate(saved.pop(name)):
            saved[f"{prefix}{index}"] = item


def _misfits(numbers: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    expected = {name: _outline(x) for name, x in numbers.items()}
    found = {name: _outline(x) for name, x in saved.items()}
    on_device = {
        name: x for name, x in numbers.items() if isinstance(x, jax.Array | jax.ShapeDtypeStruct)
    }
    return differences(expected, found, _dtypes_fit) or overflows(on_device, saved)


def _outline(x: Any) -> Any:
    if is_array(x) or not is_numeric(x):
        return x
    return np.asarray(0 if type(x) is int else x)  # a Python integer may be of any size


def _dtypes_fit(like: Any, saved: Any) -> bool:
    # A step turns Python numbers and NumPy arrays into JAX's canonical dtypes.
    may_change = like.shape == () or isinstance(like, np.ndarray)
    return saved.dtype == like.dtype or (may_change and dtype_of(saved) == dtype_of(like))


def _like(old: Any, saved: Any) -> Any:
    """`saved` as the same kind of object as `old`, and on the same devices."""
    if not is_array(old):
        return _as_python(saved)
    if not is_array(saved):
        saved = np.asarray(saved)
    if isinstance(old, np.ndarray):
        return saved
    if isinstance(old, np.generic):
        return saved[()]
    return placed_like(as_weak_as(old, copied_like(saved, old)), old)
