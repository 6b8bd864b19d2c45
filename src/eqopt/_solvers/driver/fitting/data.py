"""Read and check the data that `fit` is given.

Values that are not traced stay in NumPy, because each JAX operation on them would be compiled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ...._math import Count, Scalar, dtype_of, is_array, is_traced, show, working_dtype
from ...._math.lists import is_list_of_numbers
from ...._math.shapes import broadcasts_to


class Data(NamedTuple):
    x: PyTree
    y: Array
    sigma: Array | None  # it broadcasts to `y`


def read_data(x: PyTree, y: Any, sigma: Any) -> Data:
    y = _as_float_array(y, "y")
    if not is_traced(y) and np.isinf(y).any():
        raise ValueError("y has infinite values. Set them to NaN to leave those points out.")
    if sigma is not None:
        sigma = _as_float_array(sigma, "sigma")
        _check_sigma(sigma, y)
    return Data(read_inputs(x), y, sigma)


class Targets(NamedTuple):
    """The data in the form that the residuals `(prediction - y) / divisor` need.

    Attributes:
        y: The data, with 0 for each point that is left out.
        is_kept: Which points are fitted.
        divisor: `sigma` if it was given, and otherwise `y_scale`.
        omitted: The number of points that are left out.
        y_scale: The size of the data, or `None` if `sigma` was given.
    """

    y: Array
    is_kept: Array
    divisor: Array
    omitted: Count
    y_scale: Scalar | None


def as_targets(data: Data, is_robust: bool) -> Targets:
    xp: Any = jnp if is_traced((data.y, data.sigma)) else np
    is_kept = ~xp.isnan(data.y)
    y = xp.where(is_kept, data.y, 0).astype(working_dtype(dtype_of(data.y)))
    omitted = xp.sum(~is_kept, dtype=np.int32)
    if data.sigma is not None:
        is_valid = (data.sigma > 0) & (data.sigma < np.inf)
        sigma = xp.where(is_valid, data.sigma, np.nan).astype(y.real.dtype)
        divisor = xp.where(is_kept, xp.broadcast_to(sigma, y.shape), 1)
        return Targets(y, is_kept, divisor, omitted, y_scale=None)
    # The squares of data in physical units may be beyond the range of float32, so the residuals
    # are scaled. That is not possible with a robust loss, whose minimum depends on their scale.
    y_scale = xp.max(abs(y))
    y_scale = xp.where((y_scale > 0) & (not is_robust), y_scale, 1)
    if xp is jnp:
        y_scale = jax.lax.stop_gradient(y_scale)
    return Targets(y, is_kept, y_scale, omitted, y_scale)


def numbers_per_point(y: Array) -> int:
    return 2 if jnp.iscomplexobj(y) else 1


def read_inputs(x: PyTree) -> PyTree:
    """`x`, with its lists of numbers and its pandas columns as arrays."""

    def converted(leaf: Any) -> Any:
        if hasattr(leaf, "columns") and hasattr(leaf, "to_numpy"):
            return {name: converted(leaf[name]) for name in leaf.columns}
        if _is_one_array(leaf):
            return jnp.asarray(leaf) if is_traced(leaf) else np.asarray(leaf)
        if hasattr(leaf, "__array__") and not is_array(leaf):
            return np.asarray(leaf)
        return leaf

    return jax.tree.map(converted, x, is_leaf=_is_one_array)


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
    """JAX's integers do not count, because float32 would hold fewer digits than they do."""
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0 and leaf.dtype.kind in "iu"


def _overflows(leaf: Any) -> bool:
    return _is_integer_array(leaf) and bool(np.any(leaf.astype(dtype_of(leaf)) != leaf))


def _as_floats(x: PyTree, is_wanted: Callable[[Any], bool]) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.astype(float) if is_wanted(leaf) else leaf, x)


def without_missing_inputs(x: PyTree, y: Array) -> PyTree:
    """`x` with each NaN replaced by another of its values, or `x` itself if there is no need.

    A point whose `y` is missing may lack its `x` too. That NaN would spread into the derivatives,
    even though the point is left out.
    """
    if not is_traced(y) and not np.isnan(y).any():
        return x
    if not any(map(_may_hold_nan, jax.tree.leaves(x))):
        return x

    def filled(leaf: Any) -> Any:
        if not _may_hold_nan(leaf):
            return leaf
        xp = jnp if is_traced(leaf) else np
        is_nan = xp.isnan(leaf)
        first_valid = leaf.ravel()[xp.argmin(is_nan.ravel())]
        return xp.where(is_nan, first_valid, leaf)

    return jax.tree.map(filled, x)


def _may_hold_nan(leaf: Any) -> bool:
    if not is_array(leaf) or not leaf.size or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return False
    return is_traced(leaf) or bool(np.isnan(leaf).any())


def _is_one_array(x: Any) -> bool:
    """A list of equally long lists is one array, but a tuple of lists is several inputs."""
    if type(x) in (tuple, range):
        is_flat = not any(isinstance(item, list) for item in x)
        return is_flat and is_list_of_numbers(list(x))
    # Passing a list of numbers through jit turns each of them into an array.
    return is_list_of_numbers(x, allow_scalar_arrays=True) and _is_rectangular(x)


def _is_rectangular(items: list) -> bool:
    if not any(isinstance(item, list) for item in items):
        return True
    structures = {jax.tree.structure(item) for item in items}
    return len(structures) == 1 and _is_rectangular(items[0])


def _as_float_array(values: Any, label: str) -> Any:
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
        raise TypeError("sigma must be real. For a complex y, it applies to both parts.")
    if not broadcasts_to(sigma.shape, y.shape):
        raise ValueError(
            f"sigma has the shape {sigma.shape}, but y has {y.shape}. Give one standard deviation "
            "for all points, or one for each."
        )
    if is_traced(sigma):
        return
    # A point that is left out needs no sigma. If y is traced, any NaN in sigma may belong to one.
    may_be_left_out = np.isnan(sigma if is_traced(y) else y)
    is_bad = ~((sigma > 0) & (sigma < np.inf)) & ~may_be_left_out
    if is_bad.any():
        example = np.broadcast_to(sigma, is_bad.shape)[is_bad][0]
        raise ValueError(
            f"sigma must be positive and finite, but it holds {example}. To leave a point out, "
            "set its y to NaN."
        )
