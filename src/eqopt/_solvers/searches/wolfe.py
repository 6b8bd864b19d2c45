"""Search for a step that meets the strong Wolfe conditions.

This is Algorithms 3.5 and 3.6 of Nocedal and Wright's *Numerical Optimization* as one
loop, with one evaluation of the loss in it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ..._base import Context
from ..._math import Count, Named, Scalar, all_finite, differ, dot, select, while_loop
from ..._math.bounds import Bounds, clipped, where_free
from .line import Outcome, along, search_dtype

_GROWTH_RANGE = 2.0, 10.0  # of the factor by which a step that is too short grows
_MARGIN = 0.1  # the fraction of a bracket, at either end, in which no trial falls


class Conditions(NamedTuple):
    """When a step is acceptable. `AbstractWolfeSolver` explains the two tolerances."""

    slope_rtol: Scalar
    curv_rtol: Scalar
    slack: Scalar  # the rounding error of the loss
    must_decrease: Bool[Array, ""]  # whether to reject any rise of the loss, even within `slack`
    max_steps: Count


class _Trial(NamedTuple):
    step: Scalar
    value: Scalar
    slope: Scalar


class _Search(NamedTuple):
    """An acceptable step lies between `best` and `other_end`, in either order."""

    origin: _Trial
    best: _Trial
    other_end: _Trial  # at an infinite step until a trial goes too far
    grads: Named  # at `best`
    step: Scalar  # the next to try
    trials: Count
    keep_going: Bool[Array, ""]


def wolfe_search(ctx: Context, params: Named, direction: Named, conditions: Conditions) -> Outcome:
    """Search from a step of 1. If the trials run out, take the one with the lowest loss.

    Trials are clipped to `ctx.bounds`, which bends the line. Beyond a bend the curvature condition
    is dropped, because the lowest point may be a corner, where the slope never becomes small.
    """
    value, grads, params, direction, conditions, bounds = lax.stop_gradient(
        (*ctx.value_and_grad(), params, direction, conditions, dict(ctx.bounds))
    )

    def try_step(search: _Search) -> _Search:
        trial = ctx.rounded(clipped(along(params, search.step, direction), bounds))
        value, grads = lax.stop_gradient(ctx.value_and_grad(trial))
        return _after_trial(search, value, grads, params, direction, conditions, bounds)

    search = while_loop(lambda search: search.keep_going, try_step, _begin(value, grads, direction))
    best = search.best
    return Outcome(best.step > 0, search.trials, best.step, best.value, search.grads)


@jax.jit
def _begin(value: Scalar, grads: Named, direction: Named) -> _Search:
    value = value.astype(search_dtype(value, grads))
    slope = dot(grads, direction).astype(value.dtype)
    zero = jnp.zeros_like(value)
    origin = _Trial(zero, value, slope)
    keep_going = (slope < 0) & all_finite([value, slope])
    other_end = origin._replace(step=zero + jnp.inf)
    return _Search(
        origin=origin,
        best=origin,
        other_end=other_end,
        grads=grads,
        step=zero + 1,
        trials=zero.astype(jnp.int32),
        keep_going=keep_going,
    )


@jax.jit
def _after_trial(
    search: _Search,
    value: Scalar,
    grads: Named,
    params: Named,
    direction: Named,
    conditions: Conditions,
    bounds: Bounds,
) -> _Search:
    """Update the bracket with the loss and gradient of the last trial, and choose the next."""
    origin, best, dtype = search.origin, search.best, search.step.dtype
    slope_rtol, curv_rtol, slack = (
        x.astype(dtype) for x in (conditions.slope_rtol, conditions.curv_rtol, conditions.slack)
    )
    tangent = where_free(direction, direction, along(params, search.step, direction), bounds)
    trial = _Trial(search.step, value.astype(dtype), dot(grads, tangent).astype(dtype))

    rise = trial.value - origin.value
    armijo = rise < slope_rtol * trial.step * origin.slope
    # Where rounding hides the change in value, judge by the slope instead (Hager and Zhang).
    by_slope = trial.slope <= (2 * slope_rtol - 1) * origin.slope
    by_slope &= (rise < 0) | ~conditions.must_decrease
    is_enough = jnp.where(abs(rise) < slack, by_slope, armijo)
    improves = all_finite(trial) & is_enough & (trial.value <= best.value + slack)
    meets_curvature = abs(trial.slope) <= -curv_rtol * origin.slope
    if bounds:
        meets_curvature |= differ(tangent, direction)
    overshot = (trial.slope > 0) == (search.other_end.step > trial.step)

    other_end = select(improves, select(overshot, best, search.other_end), trial)
    best, grads = select(improves, (trial, grads), (best, search.grads))
    step = jnp.where(
        other_end.step == jnp.inf, _extrapolate(search.best, best), _interpolate(best, other_end)
    )

    # Stop when the bracket is so narrow that rounding would give the same parameters again.
    is_new = differ(along(params, step, direction), along(params, best.step, direction))
    has_room = is_new | (other_end.step == jnp.inf)
    trials = search.trials + 1
    keep_going = ~(improves & meets_curvature) & has_room & (trials < conditions.max_steps)
    return _Search(origin, best, other_end, grads, step, trials, keep_going)


def _extrapolate(previous: _Trial, best: _Trial) -> Scalar:
    least, most = (factor * best.step for factor in _GROWTH_RANGE)
    step = _cubic_minimum(previous, best)
    return jnp.where(step > best.step, jnp.clip(step, least, most), most)


def _interpolate(best: _Trial, other_end: _Trial) -> Scalar:
    width = other_end.step - best.step
    fraction = (_cubic_minimum(best, other_end) - best.step) / width
    fraction = jnp.where(jnp.isfinite(fraction), jnp.clip(fraction, _MARGIN, 1 - _MARGIN), _MARGIN)
    return best.step + fraction * width


def _cubic_minimum(a: _Trial, b: _Trial) -> Scalar:
    """The minimum of the cubic with these values and slopes, or NaN if it has none."""
    width = b.step - a.step
    d1 = a.slope + b.slope - 3 * (b.value - a.value) / width
    unit = jnp.maximum(abs(d1), jnp.maximum(abs(a.slope), abs(b.slope)))  # against overflow
    d2 = jnp.sign(width) * unit * jnp.sqrt((d1 / unit) ** 2 - a.slope / unit * (b.slope / unit))
    return b.step - width * (b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2)
