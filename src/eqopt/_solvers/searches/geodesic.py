"""The trials within one step of Levenberg-Marquardt, with geodesic acceleration.

Moves, residuals and decreases of the loss are in the scaled units of the `LinearModel`, unless a
comment says that they are in the user's.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._math import Count, Flag, Scalar, divide, select, while_loop
from ..._math.bounds import Limits
from ..._math.derivatives import VectorFunction, has_forward_mode
from ..._math.vector import Vector, length
from .linear_model import LinearModel
from .trust_region import DenseJacobian, Step, bounded_step

# Thresholds on the ratio of the actual decrease of the loss to the predicted one.
_ACCEPTABLE = 1e-4  # above this, the trial is accepted
_POOR = 0.25  # below this, the radius is halved
_GOOD = 0.75  # above this, the radius is doubled


class Trial(NamedTuple):
    """The result of trying one trust radius.

    Attributes:
        x: The parameters that were tried.
        value: The loss there, in the user's units.
        predicted_decrease: What the linear model predicted, in the user's units.
        radius: The radius for the next trial.
        number: The number of trials so far.
        found: Whether this one was accepted.
        is_last: Whether any further decrease would be hidden by rounding, in every direction.
        keep_going: Whether to try another radius.
    """

    x: Vector
    value: Scalar
    predicted_decrease: Scalar
    radius: Scalar
    number: Count
    found: Flag
    is_last: Flag
    keep_going: Flag


class _Candidate(NamedTuple):
    """A point at which the residuals were evaluated."""

    x: Vector
    sum_of_squares: Scalar
    decrease: Scalar


class _Corrections(NamedTuple):
    move: Vector  # the next to try
    best: _Candidate
    evaluations: Count


class GeodesicSearch:
    """Shrinks the trust radius until a step lowers the loss.

    Args:
        residuals: The residuals as a function of the parameters, in the user's units.
        model: Their linear model where the step begins.
        last_predicted_decrease: That of the previous step, in the user's units.
        max_trials: The maximum number of radii to try.
        max_acceleration: As for `LevenbergMarquardt`.
    """

    def __init__(
        self,
        residuals: VectorFunction,
        model: LinearModel,
        last_predicted_decrease: Scalar,
        max_trials: Count,
        max_acceleration: Scalar,
    ):
        self._residuals = residuals
        self._model = model
        self._last_predicted_decrease = last_predicted_decrease
        self._max_trials = max_trials
        self._max_acceleration = max_acceleration
        self._move_limits = None
        if model.limits is not None:
            lower, upper = model.limits
            self._move_limits = Limits(
                (lower - model.x) * model.scale, (upper - model.x) * model.scale
            )
        self._is_dense = isinstance(model.jacobian, DenseJacobian)
        self._accelerates = self._is_dense and has_forward_mode(lambda x: self._jvp(x, x), model.x)
        self._bounded_step = _compiled_bounded_step if self._is_dense else bounded_step

    def run(self, radius: Scalar) -> Trial:
        """Search from this radius, or from one that suits the model if it is 0."""
        return while_loop(lambda trial: trial.keep_going, self._next_trial, self._begin(radius))

    def _begin(self, radius: Scalar) -> Trial:
        model = self._model
        slope = length(model.gradient)
        curvature = model.jacobian.curvature(divide(model.gradient, slope))
        steepest_descent_length = divide(slope, curvature)
        new_radius = jnp.maximum(length(model.scale * model.x), steepest_descent_length)
        zero, false = jnp.zeros_like(slope), jnp.array(False)
        return Trial(
            x=model.x,
            value=zero,
            predicted_decrease=zero,
            radius=jnp.where(model.is_final | (radius <= 0), new_radius, radius),
            number=jnp.int32(0),
            found=false,
            is_last=false,
            keep_going=model.is_finite & (slope > 0),
        )

    def _next_trial(self, last: Trial) -> Trial:
        model = self._model
        step = self._bounded_step(model.jacobian, model.residuals, last.radius, self._move_limits)
        curvature = model.jacobian.curvature(step.move)
        predicted = -2 * model.gradient @ step.move - curvature

        acceleration = jnp.zeros_like(step.move)
        if self._accelerates:
            second_derivative = self._second_derivative(step.move)
            remaining = model.residuals + model.jacobian.times(step.move)
            factor = _length_factor(step, remaining @ second_derivative / curvature)
            step = step._replace(move=factor * step.move)
            predicted = factor * predicted
            acceleration = _correction(step, factor**2 * second_derivative)
        distance = length(step.move)
        max_acceleration = self._max_acceleration.astype(distance.dtype)
        is_worth_trying = 2 * length(acceleration) <= max_acceleration * distance

        is_below_noise = abs(predicted) <= model.noise
        target = jnp.where(is_below_noise, -jnp.inf, _GOOD * predicted)
        best = self._best_candidate(step, acceleration, is_worth_trying, target)

        # Where rounding hides the change of the loss, go on while the predictions keep shrinking.
        unscaled = model.unscaled(predicted)
        is_converging = unscaled < 0.9 * self._last_predicted_decrease
        is_converging &= best.decrease >= -model.noise
        is_enough = (best.decrease > _ACCEPTABLE * predicted) | (is_below_noise & is_converging)
        is_last = is_below_noise & model.is_final
        if not self._is_dense:
            # Conjugate gradients always scale the columns, so no direction is hidden from them.
            # They are also too costly to spend on a decrease that the loss cannot show.
            is_last |= is_below_noise & ~jnp.asarray(step.is_damped)
            is_enough &= ~is_last
        found = is_enough & (predicted > 0) & jnp.any(best.x != model.x)

        is_good = best.decrease > _GOOD * predicted
        is_poor = ~found | ((best.decrease < _POOR * predicted) & ~is_below_noise)
        radius = jnp.where(is_good, jnp.maximum(last.radius, 2 * distance), last.radius)
        radius = jnp.where(is_poor, jnp.minimum(distance, last.radius) / 2, radius)

        number = last.number + 1
        return Trial(
            x=best.x,
            value=model.unscaled(best.sum_of_squares),
            predicted_decrease=unscaled,
            radius=radius,
            number=number,
            found=found,
            is_last=is_last,
            keep_going=~found & ~is_below_noise & (number < self._max_trials),
        )

    def _best_candidate(
        self, step: Step, acceleration: Vector, is_worth_trying: Flag, target: Scalar
    ) -> _Candidate:
        """Try the step. If the loss falls by less than `target`, correct it and try once more."""
        model = self._model
        max_evaluations = 2 if self._is_dense else 1

        def keep_going(last: _Corrections) -> Flag:
            falls_short = (last.evaluations == 0) | (last.best.decrease < target)
            return is_worth_trying & falls_short & (last.evaluations < max_evaluations)

        def try_move(last: _Corrections) -> _Corrections:
            candidate, residuals = self._evaluate(last.move)
            best = select(candidate.decrease > last.best.decrease, candidate, last.best)
            expected = model.residuals + model.jacobian.times(last.move)
            corrected = step.move + _correction(step, residuals - expected)
            return _Corrections(corrected, best, last.evaluations + 1)

        failure = _Candidate(model.x, model.sum_of_squares, jnp.full_like(target, -jnp.inf))
        first = _Corrections(step.move + acceleration / 2, failure, jnp.int32(0))
        return while_loop(keep_going, try_move, first).best

    def _evaluate(self, move: Vector) -> tuple[_Candidate, Vector]:
        """The point that a move leads to, and the residuals there."""
        model = self._model
        x = model.x + move / model.scale
        if model.limits is not None and self._move_limits is not None:
            # An entry that stopped at a bound must be exactly on it, whatever the rounding.
            x = jnp.where(move <= self._move_limits.lower, model.limits.lower, x)
            x = jnp.where(move >= self._move_limits.upper, model.limits.upper, x)
            x = jnp.clip(x, *model.limits)
        residuals = self._residuals(x) / model.residual_unit
        # Subtracting the two sums of squares would round away a small decrease.
        decrease = (model.residuals - residuals) @ (model.residuals + residuals)
        decrease = jnp.where(jnp.isnan(decrease), -jnp.inf, decrease)
        return _Candidate(x, residuals @ residuals, decrease), residuals

    def _jvp(self, x: Vector, direction: Vector) -> Vector:
        _, derivative = jax.jvp(self._residuals, (x,), (direction,))
        return derivative

    def _second_derivative(self, move: Vector) -> Vector:
        model = self._model
        direction = move / model.scale
        _, second = jax.jvp(lambda x: self._jvp(x, direction), (model.x,), (direction,))
        return second / model.residual_unit


_compiled_bounded_step = eqx.filter_jit(bounded_step)


def _length_factor(step: Step, added_curvature: Scalar) -> Scalar:
    """The factor that gives a pure Gauss-Newton step the length of Newton's step along it.

    Gauss-Newton ignores the curvature that large residuals add. `added_curvature` is that, as a
    fraction of the curvature that it does see.
    """
    factor = 1 / (1 + added_curvature)
    is_gauss_newton = ~jnp.asarray(step.is_damped) & jnp.all(step.is_free | (step.move == 0))
    return jnp.where(is_gauss_newton & (factor > 0.5) & (factor < 2), factor, 1)


def _correction(step: Step, error: Vector) -> Vector:
    """The move that makes up for an error in the residuals, with the damping of `step`."""
    if step.inverse is None:
        return jnp.zeros_like(step.move)
    move = -step.inverse.times(error)
    return jnp.where(step.is_free & jnp.isfinite(move), move, 0)
