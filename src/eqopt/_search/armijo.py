"""Shorten a step until the loss falls enough."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._core.annotations import Count, Named, Scalar
from .._core.arrays import is_traced
from .._core.control import while_loop
from .._core.numerics import all_finite, dot
from .._core.objective import Objective, Start
from .._core.weights import working_grads
from .line import Outcome, along, differ, difference, search_dtype, visible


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
    start: Start,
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
    objective, layout = start.objective, start.objective.layout
    dtype = search_dtype(start.value, params)
    start_value, origin = start.value.astype(dtype), visible(layout, params)

    def keep_going(search: _Search) -> Bool[Array, ""]:
        has_trials = search.outcome.trials <= ladder.max_steps
        return wanted & ~search.outcome.found & search.has_room & has_trials

    def try_step(search: _Search) -> _Search:
        on_line = along(params, search.step, direction)
        point = settle(on_line)
        has_room = differ(on_line, params) & differ(point, params)
        trial = visible(layout, point)
        value, gradient = _value_then_grad(objective, trial, with_grads)
        value = value.astype(dtype)
        rise = value - start_value
        found = has_room & _falls_enough(rise, start.grads, origin, trial, slope_rtol)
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
    grads = start.grads if with_grads else {}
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
    objective: Objective, params: Named, with_grads: bool
) -> tuple[Scalar, Callable[[], Named]]:
    """The value now and the gradient on demand, so rejected trials run forward only."""
    if not with_grads:
        return objective.value(params), dict
    value, pullback = jax.vjp(objective.value, params)
    scale = objective.scale
    seed = jnp.ones_like(value) * (1 if scale is None else scale.astype(value.dtype))
    return value, lambda: working_grads(objective.layout, pullback(seed)[0], scale)


def _branch(flag: Array, if_set: Callable[[], Named], otherwise: Callable[[], Named]) -> Named:
    if is_traced(flag):
        return lax.cond(flag, if_set, otherwise)
    return if_set() if flag else otherwise()
