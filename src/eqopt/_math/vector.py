"""Convert between a tree of arrays and one real vector, for dense linear algebra."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from .arrays import is_complex, widest_real_dtype
from .types import Tree

Vector: TypeAlias = Float[Array, " n"]
Matrix: TypeAlias = Float[Array, "m n"]

LARGEST_MATRIX = 10**8  # entries
_COLUMNS_AT_ONCE = 32  # each takes the memory of one evaluation


def as_vector(tree: PyTree, dtype: Any = None) -> Vector:
    """Concatenate all entries. A complex array gives its real parts, then its imaginary ones."""
    leaves = [_unsharded(jnp.asarray(x)) for x in jax.tree.leaves(tree)]
    dtype = dtype or widest_real_dtype(x.dtype for x in leaves)
    parts = []
    for x in leaves:
        parts += [x.real, x.imag] if is_complex(x.dtype) else [x]
    return jnp.concatenate([x.ravel().astype(dtype) for x in parts] or [jnp.zeros(0, dtype)])


def _unsharded(x: Array) -> Array:
    """Replicate an array that is split over Explicit mesh axes, so that it can be concatenated."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def as_tree(vector: Vector, like: Tree) -> Tree:
    """Undo `as_vector`."""

    def take(x: Array) -> Array:
        nonlocal vector
        if is_complex(x.dtype):
            return lax.complex(take(x.real), take(x.imag))
        part, vector = vector[: x.size], vector[x.size :]
        part = part.reshape(x.shape).astype(x.dtype)
        sharding = jax.typeof(x).sharding
        return jax.reshard(part, sharding) if any(sharding.spec) else part

    return jax.tree.map(take, like)


def matrix_of(linear: Callable[[Vector], Vector], like: Vector) -> Matrix:
    """The matrix of a linear function of vectors such as `like`."""

    def column(i: Array) -> Vector:
        return linear((index == i).astype(like.dtype))

    index = jnp.arange(like.size)
    if like.size <= _COLUMNS_AT_ONCE:
        return jax.vmap(linear)(jnp.asarray(np.eye(like.size), like.dtype)).T
    # Pad to batches of equal size, since `lax.map` would compile a shorter last one separately.
    batches = math.ceil(like.size / _COLUMNS_AT_ONCE)
    batch_size = math.ceil(like.size / batches)
    padded = jnp.arange(batches * batch_size).reshape(batches, batch_size)
    return lax.map(jax.vmap(column), padded).reshape(padded.size, -1)[: like.size].T


def length(vector: Vector) -> Float[Array, ""]:
    """The L2 norm, without overflow. It is quicker to compile than `norm`."""
    size = jnp.sum(abs(vector))
    return size * jnp.sqrt(jnp.sum((vector / jnp.where(size > 0, size, 1)) ** 2))


def column_norms(matrix: Matrix) -> Vector:
    """The L2 norms, without overflow. That of a column with an inf or a NaN is NaN."""
    sizes = jnp.sum(abs(matrix), axis=0)
    scaled = matrix * (1 / jnp.where(sizes > 0, sizes, 1))[None]
    return sizes * jnp.sqrt(jnp.sum(scaled**2, axis=0))
