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

_GROWTH = 2.0, 10.0  # the range of the factor by which a step that is too short grows
_MARGIN = 0.1  # the part of a bracket, at either end, in which no trial falls


class Conditions(NamedTuple):
    slope_rtol: Scalar
    curv_rtol: Scalar
    slack: Scalar  # a smaller change of the loss may be mere rounding
    must_fall: Bool[Array, ""]  # accept no rise, even within the slack
    max_steps: Count


class _Point(NamedTuple):
    step: Scalar
    value: Scalar
    slope: Scalar


class _Search(NamedTuple):
    """An acceptable step lies between `best` and `bound`, in either order."""

    origin: _Point
    best: _Point
    bound: _Point  # at an infinite step until a trial goes too far
    grads: Named  # at `best`
    step: Scalar  # the next to try
    trials: Count
    going: Bool[Array, ""]


def wolfe_search(ctx: Context, params: Named, direction: Named, conditions: Conditions) -> Outcome:
    """Search from a step of 1. If the trials run out, settle for the lowest so far.

    The line bends along `ctx.bounds`. Past a bend it is enough that the loss falls, since
    the lowest point may be a corner, where the slope is never flat.
    """
    value, grads, params, direction, conditions, bounds = lax.stop_gradient(
        (*ctx.value_and_grad(), params, direction, conditions, dict(ctx.bounds))
    )

    def try_step(search: _Search) -> _Search:
        trial = ctx.rounded(clipped(along(params, search.step, direction), bounds))
        value, grads = lax.stop_gradient(ctx.value_and_grad(trial))
        return _narrowed(search, value, grads, params, direction, conditions, bounds)

    search = while_loop(lambda search: search.going, try_step, _begun(value, grads, direction))
    step, value, _ = search.best
    return Outcome(step > 0, search.trials, step, value, search.grads)


@jax.jit
def _begun(value: Scalar, grads: Named, direction: Named) -> _Search:
    value = value.astype(search_dtype(value, grads))
    slope = dot(grads, direction).astype(value.dtype)
    zero = jnp.zeros_like(value)
    origin = _Point(zero, value, slope)
    going = (slope < 0) & all_finite([value, slope])
    bound = origin._replace(step=zero + jnp.inf)
    return _Search(origin, origin, bound, grads, zero + 1, zero.astype(jnp.int32), going)


@jax.jit
def _narrowed(
    search: _Search,
    value: Scalar,
    grads: Named,
    params: Named,
    direction: Named,
    conditions: Conditions,
    bounds: Bounds,
) -> _Search:
    origin, best, dtype = search.origin, search.best, search.step.dtype
    slope_rtol, curv_rtol, slack = (
        x.astype(dtype) for x in (conditions.slope_rtol, conditions.curv_rtol, conditions.slack)
    )
    tangent = where_free(direction, direction, along(params, search.step, direction), bounds)
    trial = _Point(search.step, value.astype(dtype), dot(grads, tangent).astype(dtype))

    rise = trial.value - origin.value
    armijo = rise < slope_rtol * trial.step * origin.slope
    # Where rounding hides the change in value, the slope still tells (Hager and Zhang).
    by_slope = trial.slope <= (2 * slope_rtol - 1) * origin.slope
    by_slope &= (rise < 0) | ~conditions.must_fall
    is_enough = jnp.where(abs(rise) < slack, by_slope, armijo)
    improves = all_finite(trial) & is_enough & (trial.value <= best.value + slack)
    is_flat = abs(trial.slope) <= -curv_rtol * origin.slope
    if bounds:
        is_flat |= differ(tangent, direction)
    overshot = (trial.slope > 0) == (search.bound.step > trial.step)

    bound = select(improves, select(overshot, best, search.bound), trial)
    best, grads = select(improves, (trial, grads), (best, search.grads))
    step = jnp.where(bound.step == jnp.inf, _beyond(search.best, best), _between(best, bound))

    is_new = differ(along(params, step, direction), along(params, best.step, direction))
    has_room = is_new | (bound.step == jnp.inf)
    trials = search.trials + 1
    going = ~(improves & is_flat) & has_room & (trials < conditions.max_steps)
    return _Search(origin, best, bound, grads, step, trials, going)


def _beyond(previous: _Point, best: _Point) -> Scalar:
    least, most = (factor * best.step for factor in _GROWTH)
    step = _cubic_minimum(previous, best)
    return jnp.where(step > best.step, jnp.clip(step, least, most), most)


def _between(best: _Point, bound: _Point) -> Scalar:
    width = bound.step - best.step
    part = (_cubic_minimum(best, bound) - best.step) / width
    part = jnp.where(jnp.isfinite(part), jnp.clip(part, _MARGIN, 1 - _MARGIN), _MARGIN)
    return best.step + part * width


def _cubic_minimum(a: _Point, b: _Point) -> Scalar:
    """The minimum of the cubic with these values and slopes; NaN if it has none."""
    width = b.step - a.step
    bend = a.slope + b.slope - 3 * (b.value - a.value) / width
    unit = jnp.maximum(abs(bend), jnp.maximum(abs(a.slope), abs(b.slope)))  # against overflow
    root = jnp.sign(width) * unit * jnp.sqrt((bend / unit) ** 2 - a.slope / unit * (b.slope / unit))
    return b.step - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
