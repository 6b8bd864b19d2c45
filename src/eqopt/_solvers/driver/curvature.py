"""Linear algebra on a Hessian, which gives the same result in any units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..._math import Count, Flag, Scalar, divide
from ..._math.derivatives import VectorFunction, row_norms
from ..._math.linalg import factorisation
from ..._math.vector import Matrix, Vector, matrix_of

_ROUNDS = 8  # each halves the logarithm of what is still uneven
_PROBES = 4
_MOST_PRODUCTS = 100


def equilibrating_units(product: VectorFunction, like: Vector) -> Vector:
    """Units in which each row of a symmetric matrix has a norm near 1, or 0 for a row of zeros.

    This is Ruiz's iteration, with the norms estimated from a few random products.
    """

    def refine(index: Count, units: Vector) -> Vector:
        norms = units * row_norms(lambda v: product(units * v), like, _PROBES, seed=index)
        return divide(units, jnp.sqrt(norms))

    return lax.fori_loop(0, _ROUNDS, refine, jnp.ones_like(like))


def _equilibrating_units_of(matrix: Matrix) -> Vector:
    def refine(_: Count, units: Vector) -> Vector:
        peaks = units * jnp.max(abs(matrix) * units[None], axis=1)
        return divide(units, jnp.sqrt(peaks))

    # The diagonal is the answer for a positive definite matrix. One with constraints has zeros.
    diagonal = abs(jnp.diag(matrix))
    return lax.fori_loop(0, 2 * _ROUNDS, refine, jnp.where(diagonal > 0, diagonal, 1) ** -0.5)


class Diagonalised(NamedTuple):
    """Directions `W` in which a symmetric matrix is diagonal: `W.T @ matrix @ W = diag(values)`.

    Attributes:
        units: Those in which the matrix has entries of about 1, or 0 for a row of zeros.
        directions: `W`, by columns.
        values: They are near 1 in size, unless the matrix is nearly singular.
        noise: A smaller value cannot be told from 0.
    """

    units: Vector
    directions: Matrix
    values: Vector
    noise: float


def diagonalised(product: VectorFunction, like: Vector) -> Diagonalised:
    """In two passes, since a Hessian squares the condition number of the residuals behind it.

    The first pass loses the small eigenvalues to rounding, but finds their directions. Products
    along those directions are accurate, so the second pass recovers them.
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
    is_going: Flag


def newton_by_products(product: VectorFunction, gradient: Vector) -> Vector:
    """Part of Newton's step, by conjugate gradients. They stop where the model is not convex."""
    eps = jnp.finfo(gradient.dtype).eps
    unit = jnp.max(abs(gradient))  # so that squares neither overflow nor underflow
    gradient = divide(gradient, unit)

    def iterate(last: _Iterate) -> _Iterate:
        bent = product(last.direction)
        curvature = last.direction @ bent
        floor = eps * (last.direction @ last.direction)
        slope = last.gradient @ last.gradient
        length = divide(slope, jnp.maximum(abs(curvature), floor))
        new = last.gradient + length * bent
        direction = divide(new @ new, slope) * last.direction - new
        number = last.number + 1
        is_going = (curvature > floor) & (new @ new > eps**1.5) & (number < _MOST_PRODUCTS)
        return _Iterate(last.move + length * last.direction, new, direction, number, is_going)

    first = _Iterate(jnp.zeros_like(gradient), gradient, -gradient, jnp.int32(0), unit > 0)
    return unit * lax.while_loop(lambda last: last.is_going, iterate, first).move
