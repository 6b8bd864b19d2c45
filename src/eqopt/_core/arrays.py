"""Which leaves are arrays, and the precision that they are worked on in."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def is_array(x: Any) -> bool:
    """True for JAX and NumPy arrays and for their abstract stand-ins."""
    return isinstance(x, _ARRAY_TYPES)


def is_inexact_array(x: Any) -> bool:
    return is_array(x) and _is_inexact(x.dtype)


def is_python_float(x: Any) -> bool:
    return isinstance(x, float | complex) and not is_array(x)


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(tree))


def is_complex(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_half(dtype: Any) -> bool:
    return np.dtype(dtype).itemsize < 4


def dtype_of(x: Any) -> Any:
    """The dtype that JAX gives `x`, without moving it to a device."""
    return jax.dtypes.canonicalize_dtype(
        x.dtype if is_array(x) else type(x), allow_extended_dtype=True
    )


def working_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if is_half(dtype) else dtype)


def real_dtype(dtype: Any) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


def widest_real_dtype(dtypes: Any) -> np.dtype:
    """The real dtype, at least float32, that loses nothing of any of `dtypes`."""
    double = any(real_dtype(dtype).itemsize > 4 for dtype in dtypes)
    return np.dtype(np.float64 if double else np.float32)


def own_copy(x: Any) -> Array:
    """A strongly typed JAX array that shares its buffer with nothing."""
    return jnp.array(x, dtype=dtype_of(x), copy=True)


def placed_like(new: Any, old: Any) -> Any:
    """`new` on the devices of `old`, so that a jitted step sees no difference."""
    sharding = None if is_traced((new, old)) else getattr(old, "sharding", None)
    if sharding is None or not getattr(old, "committed", True):
        return new
    return jax.device_put(new, sharding)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)
