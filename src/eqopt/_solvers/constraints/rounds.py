"""Decide when the inner optimizer has converged far enough for the multipliers to be updated.

A round is the run of steps between two such updates. It may end once the gradient of the augmented
Lagrangian is small compared with the change that updating the multipliers would make to it.
"""

from typing import NamedTuple

import jax.numpy as jnp

from ..._math import Count, Flag, Scalar, select
from ..._math.vector import Vector
from .lagrangian import l2_norm

_MAX_SOLVER_STEPS = 500  # in one round
_WINDOW = 20  # the number of steps over which an optimizer such as Adam is averaged


class Round(NamedTuple):
    """What is remembered of the current round, or for an optimizer such as Adam, of its window.

    Attributes:
        steps: The number of steps so far.
        multipliers: The sum of the multiplier estimates.
        imbalance: The sum of `gradient @ gradient_change`.
        push: The sum of `gradient_change @ gradient_change`.
        merit: The augmented Lagrangian where the last step began.
    """

    steps: Count
    multipliers: Vector
    imbalance: Scalar
    push: Scalar
    merit: Scalar


class Observation(NamedTuple):
    """The point where a step begins.

    Attributes:
        merit: The value of the augmented Lagrangian.
        gradient: Its gradient, without what bounds and projections hold back.
        gradient_change: How an update of the multipliers would change that gradient.
        estimates: The multipliers that the update would use.
    """

    merit: Scalar
    gradient: Vector
    gradient_change: Vector
    estimates: Vector


class Decision(NamedTuple):
    round: Round
    multipliers: Vector  # the best estimate so far
    should_update: Flag


def new_round(multipliers: Vector) -> Round:
    zero = jnp.zeros((), multipliers.dtype)
    return Round(jnp.int32(0), jnp.zeros_like(multipliers), zero, zero, zero + jnp.inf)


def decide_for_solver(old: Round, now: Observation) -> Decision:
    """A solver lowers the gradient steadily, so each step can be judged by itself."""
    steps = old.steps + 1
    has_stalled = old.merit - now.merit <= 4 * jnp.finfo(now.merit.dtype).eps * abs(now.merit)
    is_converged = l2_norm(now.gradient) <= 0.1 * l2_norm(now.gradient_change)
    should_update = is_converged | has_stalled | (steps >= _MAX_SOLVER_STEPS)
    return Decision(old._replace(steps=steps, merit=now.merit), now.estimates, should_update)


def decide_by_window(old: Round, now: Observation, multipliers: Vector) -> Decision:
    """For an optimizer such as Adam. The `multipliers` change only at the end of a window.

    A network's gradient is noisy and never gets small. So this averages over several steps, and
    looks only at the component along the change that an update would make.
    """
    new = Round(
        steps=old.steps + 1,
        multipliers=old.multipliers + now.estimates,
        imbalance=old.imbalance + now.gradient @ now.gradient_change,
        push=old.push + now.gradient_change @ now.gradient_change,
        merit=now.merit,
    )
    is_full = new.steps >= _WINDOW
    return Decision(
        round=select(is_full, new_round(multipliers), new),
        multipliers=jnp.where(is_full, new.multipliers / _WINDOW, multipliers),
        should_update=is_full & (new.imbalance <= 0.5 * new.push),
    )
