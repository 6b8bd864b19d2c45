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

_MOST_WITH_OWN_UNITS = 64  # parameters. More are taken to be the weights of a network.
_UNEVEN = 6e-6  # a ratio of two columns' norms that is put down to their units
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
    is_final = _has_ended(history, noise * unit**2)
    # With cautious units the SVD may miss a direction. The last steps use units that hide none.
    scale = jnp.where(is_final, norms / unit, _cautious_scale(largest / unit, x, squares))
    scale = jnp.where(scale > 0, scale, 1)
    slopes = residuals @ matrix / unit
    factors = _column_factors(scale, slopes, x, limits)
    scaled = jnp.where(is_sound, matrix * (factors / unit)[None], 0)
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
    is_final = _has_ended(history, noise * unit**2)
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


def _has_ended(history: History, noise: Scalar) -> Flag:
    return history.has_failed | (history.foreseen <= noise)


def _cautious_scale(column_norms: Vector, x: Vector, squares: Scalar) -> Vector:
    """The diagonal of D, such that no parameter flees to where it has no effect.

    The largest of `column_norms` is 1.
    """
    # Equal damping does that best. It magnifies only what the rounding of the others would hide.
    most = column_norms / jnp.finfo(x.dtype).eps ** (1 / 3)
    equal = jnp.minimum(1, most)
    if x.size > _MOST_WITH_OWN_UNITS:
        return equal
    # But where the units are far apart it would let only a few parameters move. Then each goes by
    # its effect, except that doubling it counts as a long step however little that changes.
    own = jnp.clip(divide(jnp.sqrt(squares), abs(x)), column_norms, most)
    is_uneven = jnp.any((column_norms > 0) & (column_norms < _UNEVEN))
    return jnp.where(is_uneven, own, equal)


def _column_factors(scale: Vector, slopes: Vector, x: Vector, limits: Limits | None) -> Vector:
    if limits is None:
        return 1 / scale
    return jnp.where(blocked(-slopes, x, *limits), 0, 1 / scale)
