"""The residuals to first order, as Levenberg-Marquardt sees them during one step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._math import Flag, Scalar, divide
from ..._math.bounds import Limits, blocked
from ..._math.derivatives import Linearized, linearized, probe, row_norms
from ..._math.vector import LARGEST_MATRIX, Matrix, Vector, column_norms
from .trust_region import AbstractJacobian, HeldJacobian, JacobianProducts

_MOST_WORK = 3e11  # rows * columns * min(rows, columns), which is the cost of an SVD


class History(NamedTuple):
    """What earlier steps have found."""

    column_norms: Vector  # the largest so far
    foreseen: Scalar  # the fall that the last step promised
    has_failed: Flag


class LinearModel(NamedTuple):
    """Steps are in units of `1 / scale`, and residuals in units of `unit`."""

    x: Vector
    limits: Limits | None
    scale: Vector  # the diagonal of D
    unit: Scalar
    residuals: Vector
    squares: Scalar  # their sum
    jacobian: AbstractJacobian  # without the columns that press against a bound
    gradient: Vector  # `residuals @ jacobian`
    loss_gradient: Vector  # in the user's units, with every column
    column_norms: Vector  # the largest so far
    noise: Scalar  # a smaller change of the loss may be mere rounding
    is_sound: Flag
    is_final: Flag  # progress has ended, so every column has been scaled to the same norm


def can_hold_jacobian(rows: int, columns: int) -> bool:
    return rows * columns <= LARGEST_MATRIX and rows * columns * min(rows, columns) <= _MOST_WORK


@jax.jit
def model_of_matrix(
    x: Vector, residuals: Vector, matrix: Matrix, history: History, limits: Limits | None
) -> LinearModel:
    norms = column_norms(matrix)
    largest = jnp.maximum(history.column_norms, norms)
    unit = _unit(largest)
    residuals = residuals / unit
    squares = residuals @ residuals
    is_sound = jnp.isfinite(jnp.sum(norms) + squares)

    noise = _noise(squares, (abs(residuals) @ abs(matrix)) @ abs(x) / unit)
    scale, is_final = _scale(norms / unit, largest / unit, history, noise * unit**2)
    slopes = residuals @ matrix / unit
    factors = _column_factors(scale, slopes, x, limits)
    scaled = jnp.where(is_sound, matrix / unit * factors[None], 0)
    return LinearModel(
        x=x,
        limits=limits,
        scale=scale,
        unit=unit,
        residuals=residuals,
        squares=squares,
        jacobian=HeldJacobian(scaled, is_free=(norms > 0) & (factors > 0)),
        gradient=slopes * factors,
        loss_gradient=2 * slopes * unit * unit,
        column_norms=largest,
        noise=noise,
        is_sound=is_sound,
        is_final=is_final,
    )


def model_of_products(
    x: Vector, function: Callable[[Vector], Vector], history: History, limits: Limits | None
) -> LinearModel:
    residuals, push, pull = linearized(function, x)
    norms = row_norms(pull, residuals)
    largest = jnp.maximum(history.column_norms, norms)
    unit = _unit(largest)
    linear = Linearized(residuals / unit, lambda v: push(v) / unit, lambda u: pull(u) / unit)
    squares = linear.value @ linear.value
    is_sound = jnp.isfinite(jnp.sum(norms) + squares)

    noise = _noise(squares, abs(linear.value) @ abs(linear.push(x * probe(0, x))))
    _, is_final = _scale(norms / unit, largest / unit, history, noise * unit**2)
    # Conjugate gradients need columns of equal norm at every step, not only at the end.
    sizes = jnp.where(is_final, norms, largest)
    scale = jnp.where(sizes > 0, sizes / unit, 1)
    slopes = linear.pull(linear.value)
    factors = _column_factors(scale, slopes, x, limits)
    return LinearModel(
        x=x,
        limits=limits,
        scale=scale,
        unit=unit,
        residuals=linear.value,
        squares=squares,
        jacobian=JacobianProducts(linear, factors, noise),
        gradient=slopes * factors,
        loss_gradient=2 * slopes * unit * unit,
        column_norms=largest,
        noise=noise,
        is_sound=is_sound,
        is_final=is_final,
    )


def is_level(model: LinearModel) -> Flag:
    """Whether the residuals are at right angles to each free column, but for rounding or noise.

    A search fails at a minimum, but also where the derivatives are wrong. This tells them apart.
    """
    eps = jnp.finfo(model.x.dtype).eps
    sizes = model.column_norms / model.unit
    projections = divide(abs(model.gradient) * model.scale, sizes)
    length = jnp.sqrt(model.squares)
    limit = eps ** (1 / 6) * length + eps ** (1 / 3) * jnp.max(sizes * abs(model.x))
    has_information = (jnp.max(sizes) > 0) | (length == 0)
    return has_information & (jnp.max(projections) <= limit)


def _unit(column_norms: Vector) -> Scalar:
    largest = jnp.max(column_norms)
    return jnp.where(largest > 0, largest, 1)


def _noise(squares: Scalar, sensitivity: Scalar) -> Scalar:
    """The rounding error of the loss. `sensitivity` is `|r| @ |J| @ |x|`, or about that."""
    return 8 * jnp.finfo(squares.dtype).eps * (squares + sensitivity)


def _scale(norms: Vector, largest: Vector, history: History, noise: Scalar) -> tuple[Vector, Flag]:
    """The diagonal of D, and whether progress has ended."""
    # Equal damping keeps a parameter from fleeing to where it has no effect. Only those
    # that would be lost in the rounding of the others are magnified.
    cautious = jnp.minimum(1, largest / jnp.finfo(norms.dtype).eps ** (1 / 3))
    # But the SVD may then miss a direction. So the last steps use units that cannot hide one.
    is_final = history.has_failed | (history.foreseen <= noise)
    scale = jnp.where(is_final, norms, cautious)
    return jnp.where(scale > 0, scale, 1), is_final


def _column_factors(scale: Vector, slopes: Vector, x: Vector, limits: Limits | None) -> Vector:
    if limits is None:
        return 1 / scale
    return jnp.where(blocked(-slopes, x, *limits), 0, 1 / scale)
