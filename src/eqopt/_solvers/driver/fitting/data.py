"""Read and check the data that `fit` is given. Known values stay in NumPy, which is quick."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ...._math import dtype_of, is_array, is_traced, show
from ...._math.shapes import broadcasts_to


class Data(NamedTuple):
    x: PyTree
    y: Array
    sigma: Array | None  # it broadcasts to `y`


def read_data(x: PyTree, y: Any, sigma: Any) -> Data:
    y = _numbers(y, "y")
    if not is_traced(y) and np.isinf(y).any():
        raise ValueError("y has infinite values. Set them to NaN to leave those points out.")
    if sigma is not None:
        sigma = _numbers(sigma, "sigma")
        _check_sigma(sigma, y)
    return Data(read_inputs(x), y, sigma)


def read_inputs(x: PyTree) -> PyTree:
    """`x`, with its lists of numbers and its pandas columns as arrays."""

    def converted(leaf: Any) -> Any:
        if hasattr(leaf, "columns") and hasattr(leaf, "to_numpy"):
            return {name: converted(leaf[name]) for name in leaf.columns}
        if _is_list_of_numbers(leaf):
            return jnp.asarray(leaf) if is_traced(leaf) else np.asarray(leaf)
        if hasattr(leaf, "__array__") and not is_array(leaf):
            return np.asarray(leaf)
        return leaf

    return jax.tree.map(converted, x, is_leaf=_is_list_of_numbers)


def predicted(f: Callable[[PyTree, PyTree], Any], params: PyTree, x: PyTree) -> Any:
    """`f(params, x)`. Integers overflow silently, as in `year**3`, so they go in as floats."""
    integers = list(filter(_is_integer_array, jax.tree.leaves(x)))
    if not integers:
        return f(params, x)
    try:
        return f(params, _as_floats(x, _is_integer_array))
    except (TypeError, ValueError, IndexError):  # it needs integers, as an index does
        return f(params, _as_floats(x, _overflows))


def _is_integer_array(leaf: Any) -> bool:
    """NumPy's only. In JAX, float32 would hold fewer digits than the integers do."""
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0 and leaf.dtype.kind in "iu"


def _overflows(leaf: Any) -> bool:
    return _is_integer_array(leaf) and bool(np.any(leaf.astype(dtype_of(leaf)) != leaf))


def _as_floats(x: PyTree, is_wanted: Callable[[Any], bool]) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.astype(float) if is_wanted(leaf) else leaf, x)


def without_missing_inputs(x: PyTree, y: Array) -> PyTree:
    """A point that is left out may lack its `x` too, which would put NaN into derivatives.

    It returns `x` itself if that is known to lack nothing.
    """
    if not is_traced(y) and not np.isnan(y).any():
        return x
    if not any(map(_may_have_gaps, jax.tree.leaves(x))):
        return x

    def filled(leaf: Any) -> Any:
        if not _may_have_gaps(leaf):
            return leaf
        xp = jnp if is_traced(leaf) else np
        is_gap = xp.isnan(leaf)
        stand_in = leaf.ravel()[xp.argmin(is_gap.ravel())]
        return xp.where(is_gap, stand_in, leaf)

    return jax.tree.map(filled, x)


def _may_have_gaps(leaf: Any) -> bool:
    if not is_array(leaf) or not leaf.size or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return False
    return is_traced(leaf) or bool(np.isnan(leaf).any())


def _is_list_of_numbers(x: Any) -> bool:
    """A tuple of lists is several inputs, but a list of lists is one array."""
    if isinstance(x, range):
        return True
    if type(x) not in (list, tuple) or not x:
        return False
    if type(x) is list and all(type(row) is list and len(row) == len(x[0]) for row in x):
        return all(map(_is_list_of_numbers, x))
    if type(x) is list and all(is_array(item) and item.ndim == 0 for item in x):
        return True
    return all(isinstance(item, numbers.Number) for item in x)


def _numbers(values: Any, label: str) -> Any:
    if is_traced(values):
        array = jnp.asarray(values)
    elif np.ma.isMaskedArray(values):
        array = np.where(np.ma.getmaskarray(values), np.nan, values.data)
    else:
        array = np.asarray(values)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{label} must be an array of numbers, not {show(values)}.") from error


def _check_sigma(sigma: Any, y: Any) -> None:
    if jnp.iscomplexobj(sigma):
        raise TypeError("sigma must be real. For a complex y, it is the error of each part.")
    if not broadcasts_to(sigma.shape, y.shape):
        raise ValueError(
            f"sigma has the shape {sigma.shape}, but y has {y.shape}. Give one standard deviation "
            "for all points, or one for each."
        )
    if is_traced(sigma):
        return
    may_be_left_out = np.isnan(sigma if is_traced(y) else y)
    is_bad = ~((sigma > 0) & (sigma < np.inf)) & ~may_be_left_out
    if is_bad.any():
        example = np.broadcast_to(sigma, is_bad.shape)[is_bad][0]
        raise ValueError(
            f"sigma must be positive and finite, but it holds {example}. To leave a point out, "
            "set its y to NaN."
        )
