"""Shorten a step until the loss falls enough."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ..._base import Context
from ..._math import (
    Count,
    Named,
    Scalar,
    all_finite,
    conjugate,
    differ,
    difference,
    dot,
    is_traced,
    times,
    while_loop,
)
from .line import Outcome, along, search_dtype


class StepSizes(NamedTuple):
    """The step sizes to try: `first`, and then `max_steps` more, each `factor` times the last."""

    first: Scalar
    factor: Scalar
    max_steps: Count


class _Search(NamedTuple):
    outcome: Outcome
    step: Scalar  # the next to try
    can_shrink: Bool[Array, ""]  # the last trial was long enough to change a parameter


def armijo_search(
    ctx: Context,
    params: Named,
    direction: Named,
    as_params: Callable[[Named], Named],
    step_sizes: StepSizes,
    slope_rtol: Scalar,
    *,
    when: Bool[Array, ""],
    with_grads: bool,
) -> tuple[Outcome, Bool[Array, ""]]:
    """The outcome, and whether the last trial was still long enough to change a parameter.

    `as_params` projects and rounds a point on the line. If `when` is false, nothing is tried.
    """
    start_value, start_grads = ctx.value_and_grad()
    dtype = search_dtype(start_value, params)
    start_value, origin = start_value.astype(dtype), ctx.rounded(params)

    def keep_going(search: _Search) -> Bool[Array, ""]:
        has_trials = search.outcome.trials <= step_sizes.max_steps
        return when & ~search.outcome.found & search.can_shrink & has_trials

    def try_step(search: _Search) -> _Search:
        on_line = along(params, search.step, direction)
        point = as_params(on_line)
        can_shrink = differ(on_line, params) & differ(point, params)
        trial = ctx.rounded(point)
        value, gradient = _value_then_grad(ctx, trial, with_grads)
        value = value.astype(dtype)
        rise = value - start_value
        found = can_shrink & _meets_armijo(rise, start_grads, origin, trial, slope_rtol)
        old = search.outcome
        outcome = Outcome(
            found,
            old.trials + 1,
            jnp.where(found, search.step, old.step),
            jnp.where(found, value, old.value),
            _branch(found, gradient, lambda: old.grads) if with_grads else {},
        )
        step = search.step * step_sizes.factor.astype(dtype)
        return lax.stop_gradient(_Search(outcome, step, can_shrink))

    zero = jnp.zeros_like(start_value)
    grads = start_grads if with_grads else {}
    # These derive from `zero` so that, under shard_map, they vary across devices as the loss does.
    false, true = zero > 0, zero == 0
    failure = Outcome(false, zero.astype(jnp.int32), zero, start_value, grads)
    search = _Search(failure, zero + step_sizes.first.astype(dtype), can_shrink=true)
    search = while_loop(keep_going, try_step, lax.stop_gradient(search))
    return search.outcome, search.can_shrink


@jax.jit
def _meets_armijo(
    rise: Scalar, grads: Named, origin: Named, trial: Named, slope_rtol: Scalar
) -> Bool[Array, ""]:
    # Measured along the move itself, which constraints and rounding may have changed.
    predicted = dot(grads, difference(trial, origin)).astype(rise.dtype)
    enough = rise <= slope_rtol.astype(rise.dtype) * jnp.minimum(predicted, 0)
    hides_ascent = (rise == 0) & (predicted > 0)
    return enough & ~hides_ascent & all_finite([rise, predicted])


def _value_then_grad(
    ctx: Context, params: Named, with_grads: bool
) -> tuple[Scalar, Callable[[], Named]]:
    """The value, and a function for the gradient, which a rejected trial never calls."""
    if not with_grads:
        return ctx.loss(params), lambda: {}
    value, pullback = jax.vjp(ctx.loss, params)
    scale = jnp.ones_like(value) if ctx.loss_scale is None else ctx.loss_scale.astype(value.dtype)

    def gradient() -> Named:
        (scaled,) = pullback(scale)
        return {name: times(1 / scale, conjugate(x)) for name, x in scaled.items()}

    return value, gradient


def _branch(flag: Array, if_set: Callable[[], Named], otherwise: Callable[[], Named]) -> Named:
    if is_traced(flag):
        return lax.cond(flag, if_set, otherwise)
    return if_set() if flag else otherwise()
