"""Test what kind of array a leaf is, and cast, copy and place arrays."""

import functools
import numbers
from typing import Any, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import AbstractMesh, NamedSharding
from jaxtyping import Array

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def is_array(x: object) -> TypeGuard[Any]:
    """True for JAX and NumPy arrays and for their abstract stand-ins."""
    return isinstance(x, _ARRAY_TYPES)


def is_numeric(x: Any) -> bool:
    return isinstance(x, (*_ARRAY_TYPES, int, float, complex))


def is_inexact_array(x: Any) -> bool:
    return is_array(x) and _is_inexact(x.dtype)


def is_python_float(x: Any) -> bool:
    return isinstance(x, float | complex) and not is_array(x)


def is_inexact(x: Any) -> bool:
    return is_inexact_array(x) or is_python_float(x)


def is_whole(x: object) -> bool:
    """True for arrays of integers or booleans."""
    return is_array(x) and (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer))


def is_real(x: object) -> bool:
    if is_array(x):
        return jnp.issubdtype(x.dtype, jnp.number) and not is_complex(x.dtype)
    return isinstance(x, numbers.Real) and not isinstance(x, bool)


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(tree))


def is_compiling() -> bool:
    """Whether operations are being recorded, as under jit or `scan`, and not run at once."""
    return is_traced(jax.lax.neg(np.float32(0)))


def is_complex(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_half(dtype: Any) -> bool:
    """True for a floating-point dtype of fewer than 32 bits."""
    return np.dtype(dtype).itemsize < 4


def dtype_of(x: Any) -> Any:
    """The dtype that JAX gives `x`, without moving it to a device."""
    return jax.dtypes.canonicalize_dtype(
        x.dtype if is_array(x) else type(x), allow_extended_dtype=True
    )


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype that an update is computed in: float32 for half precision, or else `dtype`."""
    return np.dtype(np.float32 if is_half(dtype) else dtype)


def promoted(*values: Any) -> np.dtype:
    """The dtype that JAX's usual rules give, even where the user has asked for strict ones."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*values)


def real_dtype(dtype: Any) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


def widest_real_dtype(dtypes: Any) -> np.dtype:
    """The real dtype, at least float32, that loses nothing of any of `dtypes`."""
    double = any(real_dtype(dtype).itemsize > 4 for dtype in dtypes)
    return np.dtype(np.float64 if double else np.float32)


def cast(x: Any, dtype: Any) -> Array:
    """`x` as a strongly typed array of `dtype`. If it is one already, it is returned as it is."""
    is_ready = is_array(x) and x.dtype == dtype and not getattr(x, "weak_type", False)
    return x if is_ready else jnp.asarray(x).astype(dtype)


def widened(x: Any) -> Array:
    """`x` as a floating array of at least 32 bits."""
    x = jnp.asarray(x)
    return cast(x, working_dtype(x.dtype) if is_inexact(x) else dtype_of(0.0))


def conjugate(x: Array) -> Array:
    return jnp.conj(x) if is_complex(x.dtype) else x


def own_copy(x: Any) -> Array:
    """A strongly typed JAX array that shares its buffer with nothing."""
    return jnp.array(x, dtype=dtype_of(x), copy=True)


def placed_like(new: Any, old: Any) -> Any:
    """`new` on the devices of `old`, so that a jitted step sees no difference."""
    sharding = None if is_traced(new) else _committed_sharding(old)
    return new if sharding is None else jax.device_put(new, sharding)


def copied_like(new: Any, old: Any) -> Array:
    """The values of `new` in a buffer of their own, typed and placed like `old`."""
    new = cast(new, old.dtype) if isinstance(new, jax.Array) else np.asarray(new, old.dtype)
    sharding = None if is_traced(new) else _committed_sharding(old)
    return jnp.array(new) if sharding is None else jax.device_put(new, sharding, may_alias=False)


def as_weak_as(old: Any, new: Array) -> Array:
    """`new`, weakly typed if `old` is. A change of that type would make jit trace again."""
    if not getattr(old, "weak_type", False):
        return new
    # Indexed assignment is the one public operation whose result stays weak.
    return jnp.zeros_like(old).at[...].set(new)


def _committed_sharding(x: Any) -> Any:
    if is_traced(x) or not getattr(x, "committed", True):
        return None
    sharding = getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # eval_shape gives these; only the mesh in force can say which devices they mean.
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty or sharding.mesh.empty else NamedSharding(mesh, sharding.spec)
    return sharding


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def countable(tree: Any) -> Any:
    """Cast a tree of nothing but integers to floats, since the user must mean them as numbers."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, eqx.Module))
    if not all(is_whole(x) or type(x) is int for x in leaves):
        return tree
    return jax.tree.map(lambda x: jnp.asarray(x).astype(float), tree)
