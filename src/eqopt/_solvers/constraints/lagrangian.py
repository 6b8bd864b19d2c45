"""The arithmetic of the augmented Lagrangian.

Throughout, `values` are the values of the constraints, and `linear` is their linearisation.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from ..._math import Flag, Scalar, divide, norm
from ..._math.derivatives import Linearized, row_norms
from ..._math.vector import Vector


class Coefficients(NamedTuple):
    """The state of the augmented Lagrangian. Each vector has an entry for each constraint.

    Attributes:
        anchors: The multipliers that the Lagrangian currently uses, lambda in the formula.
        weights: The penalty weights rho, in the user's units. They are 0 before the first step.
        slopes: The norm of the constraint's gradient at the start.
        least_tolerances: A floor for `tolerances`, which is set at the first step.
        tolerances: The violation that is put down to rounding.
    """

    anchors: Vector
    weights: Vector
    slopes: Vector
    least_tolerances: Vector
    tolerances: Vector

    def calibrated(
        self, penalty: Scalar, x: Vector, gradient: Vector, linear: Linearized
    ) -> "Coefficients":
        """With initial weights that make the method independent of all units."""
        slopes = row_norms(linear.push, x)
        # The start may be where a constraint's gradient is nearly 0, as at the centre of a sphere.
        secants = abs(linear.value) / jnp.maximum(l2_norm(x), 1)
        slopes = _positive_or_one(jnp.maximum(slopes, secants / 10))
        weights = penalty.astype(x.dtype) * _positive_or_one(l2_norm(gradient)) / slopes / slopes
        calibrated = lax.stop_gradient(self._replace(weights=weights, slopes=slopes))
        return calibrated.with_tolerances(x, linear)

    def with_tolerances(self, x: Vector, linear: Linearized) -> "Coefficients":
        """A constraint can hold only to the rounding error of the terms that it adds up."""
        eps = jnp.finfo(x.dtype).eps
        sizes = lax.stop_gradient(row_norms(lambda v: linear.push(x * v), x) + abs(linear.value))
        # If the terms all shrink to 0, only their initial size says what counts as small.
        floor = jnp.where(self.least_tolerances > 0, self.least_tolerances, eps**0.75 * sizes)
        return self._replace(least_tolerances=floor, tolerances=floor + eps ** (2 / 3) * sizes)


class Lagrangian(NamedTuple):
    """The augmented Lagrangian, as functions of the values of the constraints."""

    coefficients: Coefficients
    is_inequality: Bool[np.ndarray, " m"]

    def multiplier_estimates(self, values: Vector) -> Vector:
        estimates = self.coefficients.anchors + self.coefficients.weights * values
        return jnp.where(self.is_inequality & (estimates <= 0), 0, estimates)

    def penalty_residuals(self, values: Vector) -> Vector:
        return divide(self.multiplier_estimates(values), jnp.sqrt(2 * self.coefficients.weights))

    def value(self, loss: Scalar, values: Vector) -> Scalar:
        return loss + jnp.sum(self.penalty_residuals(values) ** 2)

    def is_feasible(self, values: Vector) -> Flag:
        return jnp.all(abs(self._violations(values)) <= self.coefficients.tolerances)

    def distance_to_feasible(self, values: Vector) -> Scalar:
        """Roughly how far the parameters would have to move to meet the constraints."""
        return l2_norm(divide(self._violations(values), self.coefficients.slopes))

    def stable_fraction(self, move: Vector, gradient: Vector, linear: Linearized) -> Scalar:
        """The fraction of a step that can be taken without overshooting the constraints.

        The penalty forms a steep valley along a constraint. An optimizer such as Adam, whose steps
        have a fixed length, would otherwise oscillate across it. `gradient` includes the penalty.
        """
        change = linear.push(move)
        estimates = self.multiplier_estimates(linear.value)
        curvature = change @ (self.multiplier_estimates(linear.value + change) - estimates)
        slope = gradient @ move
        slope_without_penalty = slope - (estimates - self.coefficients.anchors) @ change
        allowed = jnp.maximum(-slope, abs(slope_without_penalty))
        return jnp.minimum(divide(allowed, curvature, otherwise=1), 1)

    def _violations(self, values: Vector) -> Vector:
        """An inactive inequality counts as violated for as long as its multiplier is not 0."""
        slack = divide(self.coefficients.anchors, self.coefficients.weights)
        return jnp.where(self.is_inequality, jnp.maximum(values, -slack), values)


def l2_norm(x: Vector) -> Scalar:
    """The norm of a vector, with a finite derivative at 0."""
    return norm(x)[0]


def _positive_or_one(x: Array) -> Array:
    return jnp.where((x > 0) & (x < jnp.inf), x, 1)
