"""Detect a solver that is stuck on a saddle by symmetry, as with `a**2` from a start of 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._math import Flag, Scalar, while_loop
from ..._math.vector import as_vector
from ..point import Point
from .flat_problem import FlatProblem
from .problem import Problem

_GROWTH = 4  # of the nudge, from one trial to the next


class _Nudge(NamedTuple):
    length: Scalar
    change: Scalar  # of the loss, by the last nudge


def is_on_a_saddle(problem: Problem, start: Point, end: Point, eps: float) -> Flag:
    """Whether the loss falls if the entries that have no slope and have never moved are nudged.

    A Jacobian says nothing about such entries. The nudge grows until the loss changes by more than
    rounding error. Most runs have no such entry, and then the loss is not evaluated at all.
    """
    flat = FlatProblem(problem, end.params)
    x = as_vector(flat.like)
    is_stuck = (x == as_vector(start.params, x.dtype)) & (as_vector(end.grads, x.dtype) == 0)
    sizes = jnp.where(is_stuck, jnp.where(x == 0, 1, abs(x)), 0)
    # A product of two such entries may have to become positive or negative, so try both.
    alternating = jnp.where(jnp.cumsum(is_stuck, dtype=jnp.int32) % 2 == 0, -sizes, sizes)
    directions = jnp.stack([sizes, alternating])
    longest = jnp.where(jnp.any(is_stuck & (x == 0)), 1 / eps, 1)  # 0 says nothing about its scale
    noise = (eps**0.5 * abs(end.value) + eps * abs(start.value)).astype(x.dtype)

    def is_unnoticed(nudge: _Nudge) -> Flag:
        return jnp.any(is_stuck) & (abs(nudge.change) <= noise) & (nudge.length < longest)

    def lengthened(nudge: _Nudge) -> _Nudge:
        def loss_along(direction: jax.Array) -> Scalar:
            nudged = flat.projected(x + nudge.length * direction)
            return flat.penalised_merit(nudged)

        lowest = jnp.min(jax.lax.map(loss_along, directions))
        return _Nudge(_GROWTH * nudge.length, lowest - end.value.astype(x.dtype))

    first = _Nudge(jnp.asarray(eps**2, x.dtype), jnp.zeros((), x.dtype))
    return while_loop(is_unnoticed, lengthened, first).change < -noise
