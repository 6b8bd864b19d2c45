"""The step that BFGS and L-BFGS share: search along a direction, and measure what it taught."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._engine import Context
from .._math import Count, Flag, Named, Scalar, all_finite, dot, global_norm, increment, select
from . import line
from .bounds import clipped, where_free
from .wolfe import Conditions, wolfe_search

_ROUNDING = {32: 1e-6, 64: 1e-10}  # the relative error assumed of a loss, by its bits
_PATIENCE = 100  # how many steps may go by the slope alone between two falls beyond that


class Secant(NamedTuple):
    """The change `s` of the parameters, and `y` of the gradient."""

    s: Named
    y: Named
    is_usable: Flag


class _Position(NamedTuple):
    params: Named
    value: Scalar
    grads: Named


def searched(
    rule: Any, params: Named, direction: Named, ctx: Context
) -> tuple[Named, Any, Secant, Flag]:
    """The new parameters and rule, the pair to learn from, and whether the search succeeded."""
    direction = where_free(direction, direction, params, ctx.bounds)
    slack, must_fall = _rounding_error(ctx.value), rule._idle_steps >= _PATIENCE
    conditions = Conditions(rule.slope_rtol, rule.curv_rtol, slack, must_fall, rule.max_steps)
    outcome = wolfe_search(ctx, params, direction, conditions)

    moved = ctx.rounded(clipped(line.along(params, outcome.step, direction), ctx.bounds), "kept")
    moved = select(outcome.found, moved, params)
    outcome = line.differentiable(outcome, moved, ctx)
    start = _Position(params, *ctx.value_and_grad())
    s = line.difference(ctx.rounded(moved), ctx.rounded(params))
    rule, secant, found = _judged(rule, start, moved, s, direction, outcome)
    return moved, rule._after(outcome._replace(found=found), ctx), secant, found


@jax.jit
def _judged(
    rule: Any, start: _Position, moved: Named, s: Named, direction: Named, outcome: line.Outcome
) -> tuple[Any, Secant, Flag]:
    is_sound = all_finite([start.value, *start.grads.values()])
    has_moved = line.differ(moved, start.params)
    failed = ~is_sound | (line.any_nonzero(direction) & ~has_moved)

    y = line.difference(outcome.grads, start.grads)
    curvature = dot(s, y)
    is_usable = (curvature > 0) & (curvature < jnp.inf)
    pairs = jnp.where(is_usable, increment(rule._pairs), rule._pairs)
    idle_steps = _idle_steps(rule._idle_steps, start, s, outcome.value)
    rule = rule.evolve(
        _pairs=jnp.where(is_sound & failed, 0, pairs),
        _idle_steps=jnp.where(is_sound, idle_steps, rule._idle_steps),
    )
    return rule, Secant(s, y, is_usable), ~failed


def _idle_steps(so_far: Count, start: _Position, move: Named, value: Scalar) -> Count:
    """Count the steps that the value did not vouch for, so that they come to an end."""
    fall = start.value - value.astype(start.value.dtype)
    # A move within the last bits of the parameters shows that the slope is mere noise too.
    last_bits = (16 * jnp.finfo(x.dtype).eps * x for x in start.params.values())
    is_noise = global_norm(move.values()) <= global_norm(last_bits)
    idle_steps = jnp.where(fall > 0, so_far, so_far + jnp.where(is_noise, _PATIENCE // 5, 1))
    return jnp.where(fall > _rounding_error(start.value), 0, jnp.minimum(idle_steps, _PATIENCE))


def _rounding_error(value: Scalar) -> Scalar:
    return _ROUNDING[jnp.finfo(value.dtype).bits] * abs(value)
