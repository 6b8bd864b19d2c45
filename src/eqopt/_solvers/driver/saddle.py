"""Find the saddle on which a symmetric start, such as `a = 0` in `a**2`, leaves a solver."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._math import Flag, Scalar, while_loop
from ..._math.vector import as_vector
from ..point import Point
from .problem import Landscape, Problem

_GROWTH = 4  # of the nudge, from one trial to the next


class _Nudge(NamedTuple):
    length: Scalar
    change: Scalar  # of the loss, by the last nudge


def is_on_a_saddle(problem: Problem, start: Point, end: Point, eps: float) -> Flag:
    """Whether the loss falls on nudging the entries that have no slope and have never moved.

    A Jacobian says nothing about such entries. The nudge grows until the loss notices it. Most
    runs have no such entry, and then this evaluates nothing.
    """
    landscape = Landscape(problem, end.params)
    x = as_vector(landscape.like)
    is_idle = (x == as_vector(start.params, x.dtype)) & (as_vector(end.grads, x.dtype) == 0)
    sizes = jnp.where(is_idle, jnp.where(x == 0, 1, abs(x)), 0)
    # The product of two entries needs equal signs or opposite ones.
    alternating = jnp.where(jnp.cumsum(is_idle, dtype=jnp.int32) % 2 == 0, -sizes, sizes)
    directions = jnp.stack([sizes, alternating])
    longest = jnp.where(jnp.any(is_idle & (x == 0)), 1 / eps, 1)  # 0 gives no hint of its units
    rounding = (eps**0.5 * abs(end.value) + eps * abs(start.value)).astype(x.dtype)

    def is_unnoticed(nudge: _Nudge) -> Flag:
        return jnp.any(is_idle) & (abs(nudge.change) <= rounding) & (nudge.length < longest)

    def lengthened(nudge: _Nudge) -> _Nudge:
        def loss_along(direction: jax.Array) -> Scalar:
            nudged = landscape.proximal(x + nudge.length * direction, jnp.zeros_like(x))
            return landscape.total(nudged)

        lowest = jnp.min(jax.lax.map(loss_along, directions))
        return _Nudge(_GROWTH * nudge.length, lowest - end.value.astype(x.dtype))

    first = _Nudge(jnp.asarray(eps**2, x.dtype), jnp.zeros((), x.dtype))
    return while_loop(is_unnoticed, lengthened, first).change < -rounding
