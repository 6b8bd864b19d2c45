"""Refuse float64 data that would change too much when JAX rounds them to float32."""

from typing import Any, NoReturn, TypeGuard

import jax
import numpy as np
from jaxtyping import PyTree

from ...._math import dtype_of, is_traced
from .data import Data

_MAX_ROUNDING_ERROR = 1e-3  # as a fraction of the range of the values


def check_precision(data: Data, constants: list) -> None:
    """Raise if rounding would spoil the fit. `constants` are the arrays that the model reads."""
    if _will_be_rounded(data.y):
        kept = ~np.isnan(data.y)
        if _loses_detail(data.y):
            _refuse("tell the values of y apart")
        if data.sigma is not None and not is_traced(data.sigma):
            sigma = np.broadcast_to(data.sigma, data.y.shape)[kept]
            if np.mean(_rounding_error(data.y[kept]) / sigma) > 0.5:
                _refuse("hold y to within sigma")
    for leaf in _leaves_to_be_rounded(data.x):
        # A model that first subtracts an offset does so in NumPy, and loses nothing.
        if _loses_detail(leaf) and any(_is_copy(constant, leaf) for constant in constants):
            _refuse("tell the values of x apart")


def _leaves_to_be_rounded(x: PyTree) -> list[np.ndarray]:
    arrays = [leaf for leaf in jax.tree.leaves(x) if isinstance(leaf, np.ndarray)]
    floats = [leaf.astype(float) if leaf.dtype.kind in "iu" else leaf for leaf in arrays]
    return list(filter(_will_be_rounded, floats))


def _will_be_rounded(values: Any) -> TypeGuard[np.ndarray]:
    is_float = isinstance(values, np.ndarray) and values.dtype.kind in "fc"
    return is_float and dtype_of(values) != values.dtype


def _as_jax_stores_it(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype_of(values))
    return np.where(abs(rounded) < np.finfo(rounded.dtype).tiny, 0, rounded)  # as XLA does


def _rounding_error(values: np.ndarray) -> np.ndarray:
    return abs(_as_jax_stores_it(values) - values)


def _loses_detail(values: np.ndarray) -> bool:
    """Whether the rounding error is large beside the differences between the values."""
    values = values[np.isfinite(values)]
    if not values.size:
        return False
    size, extent = np.max(abs(values)), np.max(abs(values - values[0]))
    is_constant = extent <= 1e-14 * size
    return np.max(_rounding_error(values)) > _MAX_ROUNDING_ERROR * (size if is_constant else extent)


def _is_copy(constant: Any, values: np.ndarray) -> bool:
    """Whether the model passes `values` to JAX unchanged, as this constant."""
    if is_traced(constant) or np.size(constant) != values.size:
        return False
    if not np.issubdtype(dtype_of(constant), np.inexact):
        return False
    return np.array_equal(
        _as_jax_stores_it(np.ravel(constant)), _as_jax_stores_it(values.ravel()), equal_nan=True
    )


def _refuse(task: str) -> NoReturn:
    raise ValueError(
        f"JAX is working in float32, which cannot {task}. Call "
        'jax.config.update("jax_enable_x64", True) first, or shift or rescale the data.'
    )
