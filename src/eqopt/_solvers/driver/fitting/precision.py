"""Refuse float64 data that float32 would turn into other data."""

from typing import Any, NoReturn, TypeGuard

import jax
import numpy as np
from jaxtyping import PyTree

from ...._math import dtype_of, is_traced
from .data import Data

_COARSEST = 1e-3  # the rounding that is tolerated, as a fraction of the range of the values


def check_precision(data: Data, constants: list) -> None:
    """`constants` are the arrays that the traced model reads."""
    if _is_rounded(data.y):
        kept = ~np.isnan(data.y)
        if _is_blurred(data.y):
            _refuse("tell the values of y apart")
        if data.sigma is not None and not is_traced(data.sigma):
            sigma = np.broadcast_to(data.sigma, data.y.shape)[kept]
            if np.mean(_rounding(data.y[kept]) / sigma) > 0.5:
                _refuse("hold y to within sigma")
    for leaf in _rounded_leaves(data.x):
        # A model that first subtracts an offset does so in NumPy, and loses nothing.
        if _is_blurred(leaf) and any(_is_copy(constant, leaf) for constant in constants):
            _refuse("tell the values of x apart")


def _rounded_leaves(x: PyTree) -> list[np.ndarray]:
    arrays = [leaf for leaf in jax.tree.leaves(x) if isinstance(leaf, np.ndarray)]
    floats = [leaf.astype(float) if leaf.dtype.kind in "iu" else leaf for leaf in arrays]
    return list(filter(_is_rounded, floats))


def _is_rounded(values: Any) -> TypeGuard[np.ndarray]:
    is_float = isinstance(values, np.ndarray) and values.dtype.kind in "fc"
    return is_float and dtype_of(values) != values.dtype


def _narrowed(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrowed = values.astype(dtype_of(values))
    return np.where(abs(narrowed) < np.finfo(narrowed.dtype).tiny, 0, narrowed)  # as XLA does


def _rounding(values: np.ndarray) -> np.ndarray:
    return abs(_narrowed(values) - values)


def _is_blurred(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)]
    if not values.size:
        return False
    size, extent = np.max(abs(values)), np.max(abs(values - values[0]))
    is_constant = extent <= 1e-14 * size
    return np.max(_rounding(values)) > _COARSEST * (size if is_constant else extent)


def _is_copy(constant: Any, values: np.ndarray) -> bool:
    if is_traced(constant) or np.size(constant) != values.size:
        return False
    if not np.issubdtype(dtype_of(constant), np.inexact):
        return False
    return np.array_equal(_narrowed(np.ravel(constant)), _narrowed(values.ravel()), equal_nan=True)


def _refuse(task: str) -> NoReturn:
    raise ValueError(
        f"JAX is working in float32, which cannot {task}. Call "
        'jax.config.update("jax_enable_x64", True) first, or shift or rescale the data.'
    )
