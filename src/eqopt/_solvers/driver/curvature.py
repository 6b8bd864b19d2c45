"""Linear algebra on a Hessian, with results that do not depend on the parameters' units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..._math import Count, Flag, Scalar, divide
from ..._math.derivatives import VectorFunction, row_norms
from ..._math.linalg import factorisation
from ..._math.vector import Matrix, Vector, matrix_of

_RUIZ_ITERATIONS = 8  # each takes about the square root of the ratios between the row norms
_PROBES = 4  # random products for each estimate of the row norms
_MAX_CG_ITERATIONS = 100


def equilibrating_units(product: VectorFunction, like: Vector) -> Vector:
    """Units in which each row of a symmetric matrix has a norm near 1, or 0 for a row of zeros.

    This is Ruiz's iteration, with the norms estimated from a few random products.
    """

    def refine(index: Count, units: Vector) -> Vector:
        norms = units * row_norms(lambda v: product(units * v), like, _PROBES, seed=index)
        return divide(units, jnp.sqrt(norms))

    return lax.fori_loop(0, _RUIZ_ITERATIONS, refine, jnp.ones_like(like))


def _equilibrating_units_of(matrix: Matrix) -> Vector:
    """The same for a stored matrix, with the largest entry of each row in place of its norm."""

    def refine(_: Count, units: Vector) -> Vector:
        peaks = units * jnp.max(abs(matrix) * units[None], axis=1)
        return divide(units, jnp.sqrt(peaks))

    # For a positive definite matrix the diagonal is enough. With constraints it has zeros.
    diagonal = abs(jnp.diag(matrix))
    return lax.fori_loop(
        0, 2 * _RUIZ_ITERATIONS, refine, jnp.where(diagonal > 0, diagonal, 1) ** -0.5
    )


class Diagonalised(NamedTuple):
    """Directions `W` in which a symmetric matrix is diagonal: `W.T @ matrix @ W = diag(values)`.

    Attributes:
        units: The units in which the matrix has entries of about 1, or 0 for a row of zeros.
        directions: `W`, by columns.
        values: The diagonal, which is near 1 or -1 unless the matrix is nearly singular.
        noise: The rounding error of `values`.
    """

    units: Vector
    directions: Matrix
    values: Vector
    noise: float


def diagonalised(product: VectorFunction, like: Vector) -> Diagonalised:
    """Diagonalise a symmetric matrix that is given by its products, in two passes.

    A Hessian has the square of the Jacobian's condition number, so the first pass loses the small
    eigenvalues to rounding. It does find their directions. Products along those are accurate, so
    the second pass recovers the eigenvalues.
    """
    eps = jnp.finfo(like.dtype).eps
    matrix = matrix_of(product, like)
    units = _equilibrating_units_of(matrix)
    values, vectors = _eigh(units[:, None] * matrix * units[None])
    sizes = jnp.maximum(abs(values), eps * jnp.maximum(jnp.max(abs(values)), 1))
    first = units[:, None] * vectors / jnp.sqrt(sizes)[None]

    values, vectors = _eigh(first.T @ matrix_of(lambda v: product(first @ v), like))
    return Diagonalised(units, first @ vectors, values, float(16 * eps * like.size**0.5))


def _eigh(matrix: Matrix) -> tuple[Vector, Matrix]:
    is_finite = jnp.all(jnp.isfinite(matrix))
    eigh = factorisation(lambda matrix: tuple(jnp.linalg.eigh(matrix)))
    (values,), (vectors,) = eigh(jnp.where(is_finite, matrix, 0)[None])
    return jnp.where(is_finite, values, jnp.nan), vectors


def newton_by_eigenvalues(product: VectorFunction, gradient: Vector, level: Scalar) -> Vector:
    """Newton's step for a matrix with entries near 1, turned downhill where it is concave.

    At a saddle, it goes along the concave direction until the model has fallen by `level`.
    """
    eps = jnp.finfo(gradient.dtype).eps
    values, vectors = _eigh(matrix_of(product, gradient))
    largest = jnp.maximum(jnp.max(abs(values)), 1)
    slopes = gradient @ vectors
    lengths = -slopes / jnp.maximum(abs(values), eps * largest)
    escape = jnp.sqrt(divide(2 * level, abs(values))) * jnp.where(slopes > 0, -1, 1)
    is_concave = values < -(eps ** (1 / 3)) * largest
    return vectors @ jnp.where(is_concave, escape, lengths)


class _Iterate(NamedTuple):
    move: Vector
    gradient: Vector  # of the model, after the move
    direction: Vector
    number: Count
    keep_going: Flag


def newton_by_products(product: VectorFunction, gradient: Vector) -> Vector:
    """Approximate Newton's step by conjugate gradients, stopping at any negative curvature."""
    eps = jnp.finfo(gradient.dtype).eps
    unit = jnp.max(abs(gradient))  # so that squares neither overflow nor underflow
    gradient = divide(gradient, unit)

    def iterate(last: _Iterate) -> _Iterate:
        gradient_change = product(last.direction)
        curvature = last.direction @ gradient_change
        floor = eps * (last.direction @ last.direction)
        slope = last.gradient @ last.gradient
        length = divide(slope, jnp.maximum(abs(curvature), floor))
        new = last.gradient + length * gradient_change
        direction = divide(new @ new, slope) * last.direction - new
        number = last.number + 1
        is_unsolved = new @ new > eps**1.5
        keep_going = (curvature > floor) & is_unsolved & (number < _MAX_CG_ITERATIONS)
        return _Iterate(last.move + length * last.direction, new, direction, number, keep_going)

    first = _Iterate(jnp.zeros_like(gradient), gradient, -gradient, jnp.int32(0), unit > 0)
    return unit * lax.while_loop(lambda last: last.keep_going, iterate, first).move
