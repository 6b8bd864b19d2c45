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


class Ladder(NamedTuple):
    """The steps to try: `first`, and then `max_steps` more, each `factor` of the last."""

    first: Scalar
    factor: Scalar
    max_steps: Count


class _Search(NamedTuple):
    outcome: Outcome
    step: Scalar  # the next to try
    has_room: Bool[Array, ""]  # the last trial was long enough to change a parameter


def armijo_search(
    ctx: Context,
    params: Named,
    direction: Named,
    settle: Callable[[Named], Named],
    ladder: Ladder,
    slope_rtol: Scalar,
    *,
    wanted: Bool[Array, ""],
    with_grads: bool,
) -> tuple[Outcome, Bool[Array, ""]]:
    """The outcome, and whether there would have been room for a shorter step.

    `settle` turns a point on the line into parameters. Nothing is tried unless `wanted`.
    """
    start_value, start_grads = ctx.value_and_grad()
    dtype = search_dtype(start_value, params)
    start_value, origin = start_value.astype(dtype), ctx.rounded(params)

    def keep_going(search: _Search) -> Bool[Array, ""]:
        has_trials = search.outcome.trials <= ladder.max_steps
        return wanted & ~search.outcome.found & search.has_room & has_trials

    def try_step(search: _Search) -> _Search:
        on_line = along(params, search.step, direction)
        point = settle(on_line)
        has_room = differ(on_line, params) & differ(point, params)
        trial = ctx.rounded(point)
        value, gradient = _value_then_grad(ctx, trial, with_grads)
        value = value.astype(dtype)
        rise = value - start_value
        found = has_room & _falls_enough(rise, start_grads, origin, trial, slope_rtol)
        old = search.outcome
        outcome = Outcome(
            found,
            old.trials + 1,
            jnp.where(found, search.step, old.step),
            jnp.where(found, value, old.value),
            _branch(found, gradient, lambda: old.grads) if with_grads else {},
        )
        step = search.step * ladder.factor.astype(dtype)
        return lax.stop_gradient(_Search(outcome, step, has_room))

    zero = jnp.zeros_like(start_value)
    grads = start_grads if with_grads else {}
    failure = Outcome(zero > 0, zero.astype(jnp.int32), zero, start_value, grads)
    search = _Search(failure, zero + ladder.first.astype(dtype), zero == 0)
    search = while_loop(keep_going, try_step, lax.stop_gradient(search))
    return search.outcome, search.has_room


@jax.jit
def _falls_enough(
    rise: Scalar, grads: Named, origin: Named, trial: Named, slope_rtol: Scalar
) -> Bool[Array, ""]:
    # Measured along the move itself, which constraints and rounding may have bent.
    foreseen = dot(grads, difference(trial, origin)).astype(rise.dtype)
    enough = rise <= slope_rtol.astype(rise.dtype) * jnp.minimum(foreseen, 0)
    hides_ascent = (rise == 0) & (foreseen > 0)
    return enough & ~hides_ascent & all_finite([rise, foreseen])


def _value_then_grad(
    ctx: Context, params: Named, with_grads: bool
) -> tuple[Scalar, Callable[[], Named]]:
    """The value now and the gradient on demand, so rejected trials run forward only."""
    if not with_grads:
        return ctx.loss(params), dict
    value, pullback = jax.vjp(ctx.loss, params)
    scale = jnp.ones_like(value) if ctx.loss_scale is None else ctx.loss_scale.astype(value.dtype)
    return value, lambda: {n: times(1 / scale, conjugate(x)) for n, x in pullback(scale)[0].items()}


def _branch(flag: Array, if_set: Callable[[], Named], otherwise: Callable[[], Named]) -> Named:
    if is_traced(flag):
        return lax.cond(flag, if_set, otherwise)
    return if_set() if flag else otherwise()
