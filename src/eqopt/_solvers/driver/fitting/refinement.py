"""Refine a point that should be a minimum by Newton's method, and check that it was one.

Parameters that were rounded, or taken from a run with loose tolerances, are near the minimum but
not at it. That can change the errors a lot, because it inflates the residuals from which the noise
of the data is estimated. So the errors are computed at the minimum itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ...._math import Count, Flag, Scalar, select
from ...._math.vector import Vector, length
from .covariance import Covariance

_MAX_STEPS = 12

# Lengths of Newton's step, in standard errors.
_NEGLIGIBLE_STEP = 0.01  # below this, the point is not refined further
_LARGEST_FINAL_STEP = 0.5  # above this, the refinement has failed

_THREE_DIGITS = 5e-3  # the largest relative error of a number that was rounded to three digits


class QuadraticModel(NamedTuple):
    """The loss to second order around `x`.

    Attributes:
        x: The parameters.
        covariance: The inverse of the curvature.
        gradient: The gradient with respect to `x / covariance.units`.
    """

    x: Vector
    covariance: Covariance
    gradient: Vector

    def newton_step(self) -> Vector:
        root = self.covariance.root
        return -self.covariance.units * (root @ (self.gradient @ root))

    def newton_decrement(self) -> Scalar:
        """The length of Newton's step in standard errors, times `covariance.scale`."""
        return length(self.gradient @ self.covariance.root)


class _Refinement(NamedTuple):
    x: Vector  # the point with the smallest Newton decrement so far
    decrement: Scalar
    step: Vector  # the next to try from there
    trials: Count
    is_done: Flag


def refined(model_at: Callable[[Vector], QuadraticModel], x: Vector) -> Vector:
    """`x` after a few Newton steps. It is returned unchanged if it is at the minimum already."""

    def try_step(last: _Refinement) -> _Refinement:
        model = model_at(last.x + last.step)
        decrement = model.newton_decrement()
        is_done = decrement <= _NEGLIGIBLE_STEP * model.covariance.scale
        accepted = _Refinement(model.x, decrement, model.newton_step(), last.trials + 1, is_done)
        rejected = last._replace(step=last.step / 2, trials=last.trials + 1)
        # Rounding would hide the change of a large loss, so the decrement measures progress.
        return select(decrement < last.decrement, accepted, rejected)

    def keep_going(last: _Refinement) -> Flag:
        return ~last.is_done & (last.trials < _MAX_STEPS)

    infinity = jnp.full((), jnp.inf, x.dtype)
    first = _Refinement(x, infinity, jnp.zeros_like(x), jnp.int32(0), jnp.array(False))
    return lax.while_loop(keep_going, try_step, first).x


def is_minimum_near(given: Vector, model: QuadraticModel, eps: float) -> Flag:
    """Whether `model` is at a minimum, from which `given` differs by no more than it may.

    Each entry may be off by its standard error, or by rounding to three digits. Exact data have
    standard errors of 0, so both tests also allow for the precision `eps` of the parameters.
    """
    covariance = model.covariance
    size = length(model.x / covariance.units)
    largest_decrement = _LARGEST_FINAL_STEP * covariance.scale + eps ** (2 / 3) * size
    is_minimum = model.newton_decrement() <= largest_decrement

    # An entry that should be 0 can be only as precise as the other entries are.
    imprecision = eps ** (1 / 3) * size * covariance.units
    tolerance = covariance.stderr + _THREE_DIGITS * abs(model.x) + imprecision
    return is_minimum & jnp.all(abs(given - model.x) <= tolerance)
