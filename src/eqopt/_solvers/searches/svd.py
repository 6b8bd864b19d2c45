"""The thin singular value decomposition, with a fast path for a batch of small fits."""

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

# LAPACK factorises a batch one matrix at a time. For matrices with few columns, Jacobi's method
# on the whole batch at once is several times as fast.
_MAX_JACOBI_COLUMNS = 6
_MAX_SWEEPS = 12


class SVD(NamedTuple):
    """`matrix = left.T * values @ right`. The values are in no particular order."""

    left: Float[Array, "k m"]
    values: Vector
    right: Float[Array, "k n"]


def svd(matrix: Matrix) -> SVD:
    """The matrix must be finite, or LAPACK can loop for ever. Do not differentiate the result."""
    rows, columns = matrix.shape
    if columns > min(rows, _MAX_JACOBI_COLUMNS):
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
    return jax.vmap(_by_jacobi)(matrices), SVD(True, True, True)  # pyright: ignore[reportArgumentType]


def _by_jacobi(matrix: Matrix) -> SVD:
    """One-sided Jacobi on the triangle of a QR factorisation."""
    basis, triangle = _gram_schmidt(matrix.T)
    # The same rotations, applied to an identity matrix, give the right singular vectors.
    identity = jnp.eye(len(triangle), dtype=matrix.dtype)
    scaled, right = jnp.split(_orthogonalised(jnp.hstack([triangle, identity])), 2, axis=1)
    values = jnp.linalg.norm(scaled, axis=1)
    return SVD(divide(scaled, values[:, None]) @ basis, values, right)


def _gram_schmidt(rows: Float[Array, "n m"]) -> tuple[Float[Array, "n m"], Float[Array, "n n"]]:
    """An orthonormal `basis` and a lower `triangle`, such that `rows = triangle @ basis`."""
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


def _orthogonalised(rows: Float[Array, "n 2*n"]) -> Float[Array, "n 2*n"]:
    """Rotate pairs of rows until their left halves are orthogonal (Hestenes, 1958)."""
    pairs = np.array(list(itertools.combinations(range(len(rows)), 2)), np.int32).reshape(-1, 2)

    def sweep(sweeps: _Sweeps) -> _Sweeps:
        rows, were_rotated = lax.scan(_rotate_pair, sweeps.rows, jnp.asarray(pairs))
        return _Sweeps(rows, jnp.where(jnp.any(were_rotated), sweeps.remaining - 1, 0))

    first = _Sweeps(rows, jnp.int32(_MAX_SWEEPS))
    return lax.while_loop(lambda sweeps: sweeps.remaining > 0, sweep, first).rows


def _rotate_pair(rows: Array, pair: Int[Array, "2"]) -> tuple[Array, Bool[Array, ""]]:
    n = len(rows)
    p, q = rows[pair[0]], rows[pair[1]]
    pp = jnp.sum(p[:n] * p[:n])
    qq = jnp.sum(q[:n] * q[:n])
    pq = jnp.sum(p[:n] * q[:n])
    needs_rotation = abs(pq) > 4 * jnp.finfo(rows.dtype).eps * jnp.sqrt(pp) * jnp.sqrt(qq)

    gap = (qq - pp) / 2
    tan = jnp.where(needs_rotation, pq / (gap + jnp.copysign(jnp.hypot(gap, pq), gap)), 0)
    cos = lax.rsqrt(1 + tan**2)

    index = np.arange(n, dtype=np.int32)[:, None]
    rows = jnp.where(index == pair[0], (cos * (p - tan * q))[None], rows)
    rows = jnp.where(index == pair[1], (cos * (q + tan * p))[None], rows)
    return rows, needs_rotation
