"""The linear model of the residuals that Levenberg-Marquardt uses during one step.

The model is scaled. Moves of the parameters are multiplied by `scale`, which is the diagonal of the
damping matrix D. Residuals are divided by `residual_unit`, so that their squares cannot overflow.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._math import Flag, Scalar, divide
from ..._math.bounds import Limits, blocked
from ..._math.derivatives import Linearized, VectorFunction, linearized, probe, row_norms
from ..._math.vector import LARGEST_MATRIX, Matrix, Vector, column_norms
from .trust_region import AbstractJacobian, DenseJacobian, MatrixFreeJacobian

_MAX_PHYSICAL_PARAMETERS = 64  # more are taken to be a network's weights, which share their units
_UNEVEN_NORMS = 6e-6  # a smaller ratio of two column norms is put down to different units
_MAX_SVD_COST = 3e11  # rows * columns * min(rows, columns)


class History(NamedTuple):
    """What the solver remembers of its earlier steps."""

    column_norms: Vector  # the largest so far
    predicted_decrease: Scalar  # of the last step, in the user's units
    has_failed: Flag


class LinearModel(NamedTuple):
    """The residuals to first order around `x`.

    Attributes:
        x: The parameters, in the user's units.
        limits: Their bounds, in the user's units.
        scale: The diagonal of D.
        residual_unit: What the residuals are divided by.
        residuals: The scaled residuals.
        sum_of_squares: The scaled loss.
        jacobian: The scaled Jacobian, with zeros for the parameters that a bound holds.
        gradient: `residuals @ jacobian`.
        loss_gradient: The gradient of the loss in the user's units, whatever the bounds.
        column_norms: The largest norm so far of each column of the user's Jacobian.
        noise: The rounding error of the scaled loss.
        is_finite: Whether the residuals and the Jacobian are finite.
        is_final: Whether progress has stopped, so that every column is scaled to the same norm.
    """

    x: Vector
    limits: Limits | None
    scale: Vector
    residual_unit: Scalar
    residuals: Vector
    sum_of_squares: Scalar
    jacobian: AbstractJacobian
    gradient: Vector
    loss_gradient: Vector
    column_norms: Vector
    noise: Scalar
    is_finite: Flag
    is_final: Flag

    def unscaled(self, loss: Scalar) -> Scalar:
        """A loss, or a change of one, in the user's units. The unit's square could overflow."""
        return loss * self.residual_unit * self.residual_unit

    def is_stationary(self) -> Flag:
        """Whether the residuals are orthogonal to each free column, up to rounding and noise.

        A search fails at a minimum, but also where derivatives are wrong. This tells them apart.
        """
        eps = jnp.finfo(self.x.dtype).eps
        norms = self.column_norms / self.residual_unit
        projections = divide(abs(self.gradient) * self.scale, norms)
        residual_norm = jnp.sqrt(self.sum_of_squares)
        limit = eps ** (1 / 6) * residual_norm + eps ** (1 / 3) * jnp.max(norms * abs(self.x))
        has_information = (jnp.max(norms) > 0) | (residual_norm == 0)
        return has_information & (jnp.max(projections) <= limit)


def can_store_jacobian(rows: int, columns: int) -> bool:
    entries = rows * columns
    return entries <= LARGEST_MATRIX and entries * min(rows, columns) <= _MAX_SVD_COST


@jax.jit
def dense_model(
    x: Vector, residuals: Vector, matrix: Matrix, history: History, limits: Limits | None
) -> LinearModel:
    """The model for a Jacobian that is given as a matrix."""
    sizes = _sizes(residuals, column_norms(matrix), history)
    unit = sizes.residual_unit
    noise = _noise(sizes.sum_of_squares, (abs(sizes.residuals) @ abs(matrix)) @ abs(x) / unit)
    is_final = _has_progress_stopped(history, noise * unit**2)
    # With the cautious scale, the SVD may lose a direction to rounding. The final steps avoid that.
    cautious = _cautious_scale(sizes.largest_norms / unit, x, sizes.sum_of_squares)
    scale = jnp.where(is_final, sizes.norms / unit, cautious)
    scale = jnp.where(scale > 0, scale, 1)

    def jacobian(factors: Vector) -> DenseJacobian:
        scaled = jnp.where(sizes.is_finite, matrix * (factors / unit)[None], 0)
        return DenseJacobian(scaled, is_free=(sizes.norms > 0) & (factors > 0))

    slopes = sizes.residuals @ matrix / unit
    return _model(x, limits, sizes, scale, slopes, jacobian, noise, is_final)


def matrix_free_model(
    x: Vector, function: VectorFunction, history: History, limits: Limits | None
) -> LinearModel:
    """The model for a Jacobian that is too large to store, and is used only through products."""
    residuals, push, pull = linearized(function, x)
    sizes = _sizes(residuals, row_norms(pull, residuals), history)
    unit = sizes.residual_unit
    linear = Linearized(sizes.residuals, lambda v: push(v) / unit, lambda u: pull(u) / unit)
    noise = _noise(sizes.sum_of_squares, abs(sizes.residuals) @ abs(linear.push(x * probe(0, x))))
    is_final = _has_progress_stopped(history, noise * unit**2)
    # Conjugate gradients need columns of equal norm at every step, not only at the end.
    norms = jnp.where(is_final, sizes.norms, sizes.largest_norms)
    scale = jnp.where(norms > 0, norms / unit, 1)

    def jacobian(factors: Vector) -> MatrixFreeJacobian:
        return MatrixFreeJacobian(linear, factors, noise)

    return _model(x, limits, sizes, scale, linear.pull(sizes.residuals), jacobian, noise, is_final)


class _Sizes(NamedTuple):
    """The sizes of the Jacobian's columns, and the residuals scaled by the largest of them."""

    norms: Vector
    largest_norms: Vector  # over all steps so far
    residual_unit: Scalar
    residuals: Vector
    sum_of_squares: Scalar
    is_finite: Flag


def _sizes(residuals: Vector, norms: Vector, history: History) -> _Sizes:
    largest_norms = jnp.maximum(history.column_norms, norms)
    unit = jnp.max(largest_norms)
    unit = jnp.where(unit > 0, unit, 1)
    scaled = residuals / unit
    sum_of_squares = scaled @ scaled
    is_finite = jnp.isfinite(jnp.sum(norms) + sum_of_squares)
    return _Sizes(norms, largest_norms, unit, scaled, sum_of_squares, is_finite)


def _model(
    x: Vector,
    limits: Limits | None,
    sizes: _Sizes,
    scale: Vector,
    slopes: Vector,
    jacobian: Callable[[Vector], AbstractJacobian],
    noise: Scalar,
    is_final: Flag,
) -> LinearModel:
    """`slopes` is half the gradient of the scaled loss. `jacobian` takes a factor per column."""
    factors = 1 / scale
    if limits is not None:
        factors = jnp.where(blocked(-slopes, x, *limits), 0, factors)
    return LinearModel(
        x=x,
        limits=limits,
        scale=scale,
        residual_unit=sizes.residual_unit,
        residuals=sizes.residuals,
        sum_of_squares=sizes.sum_of_squares,
        jacobian=jacobian(factors),
        gradient=slopes * factors,
        loss_gradient=2 * slopes * sizes.residual_unit * sizes.residual_unit,
        column_norms=sizes.largest_norms,
        noise=noise,
        is_finite=sizes.is_finite,
        is_final=is_final,
    )


def _noise(sum_of_squares: Scalar, sensitivity: Scalar) -> Scalar:
    """The rounding error of the loss. `sensitivity` is `|r| @ |J| @ |x|`, or an estimate of it."""
    return 8 * jnp.finfo(sum_of_squares.dtype).eps * (sum_of_squares + sensitivity)


def _has_progress_stopped(history: History, noise: Scalar) -> Flag:
    return history.has_failed | (history.predicted_decrease <= noise)


def _cautious_scale(norms: Vector, x: Vector, sum_of_squares: Scalar) -> Vector:
    """A diagonal for D that keeps parameters from running off to where they have no effect.

    `norms` are those of the Jacobian's columns, and the largest is 1.
    """
    # Damping all parameters equally does that best. Only a column so small that the rounding of
    # the others would hide it is damped less.
    largest_scale = norms / jnp.finfo(x.dtype).eps ** (1 / 3)
    equal = jnp.minimum(1, largest_scale)
    if x.size > _MAX_PHYSICAL_PARAMETERS:
        return equal
    # If the units are far apart, equal damping would let only a few parameters move. Then each is
    # damped by the norm of its column, but at least so much that doubling it is a long step.
    individual = jnp.clip(divide(jnp.sqrt(sum_of_squares), abs(x)), norms, largest_scale)
    is_uneven = jnp.any((norms > 0) & (norms < _UNEVEN_NORMS))
    return jnp.where(is_uneven, individual, equal)
