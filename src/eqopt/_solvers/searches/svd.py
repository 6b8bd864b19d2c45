"""The thin singular value decomposition, quick for a batch of small fits too."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int

from ..._math import Count, divide
from ..._math.linalg import factorisation
from ..._math.vector import Matrix, Vector

# LAPACK takes a batch one matrix at a time, at several times the cost of so few columns.
_MOST_BY_ROTATION = 6
_MOST_SWEEPS = 12


class SVD(NamedTuple):
    """`matrix = left.T * values @ right`. The values are in no particular order."""

    left: Float[Array, "k m"]
    values: Vector
    right: Float[Array, "k n"]


def svd(matrix: Matrix) -> SVD:
    """The matrix must be finite, since LAPACK can loop for ever otherwise. It has no derivative."""
    rows, columns = matrix.shape
    if columns > min(rows, _MOST_BY_ROTATION):
        return jax.tree.map(lambda batch: batch[0], factorisation(_by_lapack)(matrix[None]))
    return _of_few_columns(matrix)


def _by_lapack(matrix: Matrix) -> SVD:
    rows, columns = matrix.shape
    if rows < columns:  # LAPACK is quicker on a tall matrix
        right, values, left = _by_lapack(matrix.T)
        return SVD(left, values, right)
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return SVD(left.T, values, right)


_of_few_columns = custom_vmap(_by_lapack)


@_of_few_columns.def_vmap
def _of_a_batch(size: int, is_batched: list[bool], matrices: Array) -> tuple[SVD, SVD]:
    return jax.vmap(_by_rotation)(matrices), SVD(True, True, True)  # pyright: ignore[reportArgumentType]


def _by_rotation(matrix: Matrix) -> SVD:
    basis, triangle = _gram_schmidt(matrix.T)
    identity = jnp.eye(len(triangle), dtype=matrix.dtype)
    scaled, right = jnp.split(_rotated(jnp.hstack([triangle, identity])), 2, axis=1)
    values = jnp.linalg.norm(scaled, axis=1)
    return SVD(divide(scaled, values[:, None]) @ basis, values, right)


def _gram_schmidt(rows: Float[Array, "n m"]) -> tuple[Float[Array, "n m"], Float[Array, "n n"]]:
    """Orthonormal rows, and the weights with which they add up to `rows`."""
    basis = rows[:0]
    for row in rows:
        noise = jnp.finfo(row.dtype).eps ** 2 * (row @ row)
        if len(basis):
            row = row - (basis @ row) @ basis
            row = row - (basis @ row) @ basis  # this corrects the rounding of the first pass
        length = jnp.sqrt(jnp.where(row @ row > noise, row @ row, 0))
        basis = jnp.vstack([basis, row * divide(1, length)])
    return basis, jnp.tril(rows @ basis.T)


class _Sweeps(NamedTuple):
    rows: Float[Array, "n 2*n"]
    remaining: Count


def _rotated(rows: Float[Array, "n 2*n"]) -> Float[Array, "n 2*n"]:
    """Rotate pairs of rows until their left halves are orthogonal (Hestenes, 1958)."""
    pairs = np.array(list(itertools.combinations(range(len(rows)), 2)), np.int32).reshape(-1, 2)

    def sweep(sweeps: _Sweeps) -> _Sweeps:
        rows, were_skew = lax.scan(_rotate_pair, sweeps.rows, jnp.asarray(pairs))
        return _Sweeps(rows, jnp.where(jnp.any(were_skew), sweeps.remaining - 1, 0))

    first = _Sweeps(rows, jnp.int32(_MOST_SWEEPS))
    return lax.while_loop(lambda sweeps: sweeps.remaining > 0, sweep, first).rows


def _rotate_pair(rows: Array, pair: Int[Array, "2"]) -> tuple[Array, Bool[Array, ""]]:
    n = len(rows)
    p, q = rows[pair[0]], rows[pair[1]]
    pp = jnp.sum(p[:n] * p[:n])
    qq = jnp.sum(q[:n] * q[:n])
    pq = jnp.sum(p[:n] * q[:n])
    is_skew = abs(pq) > 4 * jnp.finfo(rows.dtype).eps * jnp.sqrt(pp) * jnp.sqrt(qq)

    gap = (qq - pp) / 2
    tan = jnp.where(is_skew, pq / (gap + jnp.copysign(jnp.hypot(gap, pq), gap)), 0)
    cos = lax.rsqrt(1 + tan**2)

    index = np.arange(n, dtype=np.int32)[:, None]
    rows = jnp.where(index == pair[0], (cos * (p - tan * q))[None], rows)
    rows = jnp.where(index == pair[1], (cos * (q + tan * p))[None], rows)
    return rows, is_skew
