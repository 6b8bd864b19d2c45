"""The thin singular value decomposition, quick for a batch of small fits too."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._math import divide
from ..._math.linalg import safe_svd
from ..._math.vector import Matrix, Vector

# LAPACK takes a batch one matrix at a time, at several times the cost of so few columns.
_MOST_BY_ROTATION = 6
_MOST_SWEEPS = 12


def svd(matrix: Matrix) -> tuple[Float[Array, "k m"], Vector, Float[Array, "k n"]]:
    """The left vectors as rows, the values in any order, and the right vectors as rows."""
    m, n = matrix.shape
    if n > min(m, _MOST_BY_ROTATION):
        left, values, right = safe_svd(matrix, full_matrices=False)
        return left.T, values, right
    basis, triangle = _gram_schmidt(matrix.T)
    scaled, right = jnp.split(
        _rotated(jnp.hstack([triangle, jnp.eye(n, dtype=matrix.dtype)])), 2, 1
    )
    values = jnp.linalg.norm(scaled, axis=1)
    return divide(scaled, values[:, None]) @ basis, values, right


def _gram_schmidt(rows: Float[Array, "n m"]) -> tuple[Float[Array, "n m"], Float[Array, "n n"]]:
    """Orthonormal rows, and the weights with which they add up to `rows`."""
    basis = rows[:0]
    for row in rows:
        noise = jnp.finfo(row.dtype).eps ** 2 * (row @ row)
        for _ in range(2 if len(basis) else 0):  # the second time corrects the first's rounding
            row = row - (basis @ row) @ basis
        length = jnp.sqrt(jnp.where(row @ row > noise, row @ row, 0))
        basis = jnp.vstack([basis, row * divide(1, length)])
    return basis, jnp.tril(rows @ basis.T)


def _rotated(rows: Float[Array, "n 2*n"]) -> Float[Array, "n 2*n"]:
    """Rotate pairs of rows until their left halves are orthogonal (Hestenes, 1958)."""
    n, eps = len(rows), jnp.finfo(rows.dtype).eps

    def rotate(rows: Array, pair: Array) -> tuple[Array, Array]:
        p, q = rows[pair[0]], rows[pair[1]]
        pp, qq, pq = (jnp.sum(a[:n] * b[:n]) for a, b in ((p, p), (q, q), (p, q)))
        is_skew = abs(pq) > 4 * eps * jnp.sqrt(pp) * jnp.sqrt(qq)
        gap = (qq - pp) / 2
        tan = jnp.where(is_skew, pq / (gap + jnp.copysign(jnp.hypot(gap, pq), gap)), 0)
        cos, index = lax.rsqrt(1 + tan**2), np.arange(n, dtype=np.int32)[:, None]
        rows = jnp.where(index == pair[0], (cos * (p - tan * q))[None], rows)
        return jnp.where(index == pair[1], (cos * (q + tan * p))[None], rows), is_skew

    def sweep(carry: tuple) -> tuple:
        rows, was_skew = lax.scan(rotate, carry[0], jnp.asarray(pairs))
        return rows, jnp.where(jnp.any(was_skew), carry[1] - 1, 0)

    pairs = np.array(list(itertools.combinations(range(n), 2)), np.int32).reshape(-1, 2)
    return lax.while_loop(lambda carry: carry[1] > 0, sweep, (rows, jnp.int32(_MOST_SWEEPS)))[0]
