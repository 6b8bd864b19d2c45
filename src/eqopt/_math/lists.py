"""Python lists that stand for arrays."""

import numbers

from .arrays import is_array


def is_list_of_numbers(x: object, *, allow_scalar_arrays: bool = False) -> bool:
    """Whether `x` is a list of numbers, or of such lists, with no empty list in it."""

    def is_allowed(item: object) -> bool:
        if isinstance(item, list):
            return bool(item) and all(map(is_allowed, item))
        if isinstance(item, numbers.Number):
            return True
        return allow_scalar_arrays and is_array(item) and item.ndim == 0

    return isinstance(x, list) and is_allowed(x)
