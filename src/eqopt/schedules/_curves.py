"""The shapes of schedules, exact at their ends and at huge steps."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def share_left(step: Array, length: Array, dtype: Any) -> Array:
    """From 1 at step 0 to 0 at `length`. A phase of no length is over at once."""
    left = jnp.maximum(length - jnp.maximum(step, 0), 0)
    share = left.astype(dtype) / jnp.maximum(length, 1).astype(dtype)
    return jnp.where((step < 0) | ((step == 0) & (length > 0)), 1, share)


def line(start: Array | float, end: Array, step: Array, length: Array) -> Array:
    # Each weight comes from a count of its own, so that small values keep their precision.
    left = share_left(step, length, end.dtype)
    done = jnp.maximum(step, 0).astype(end.dtype) / jnp.maximum(length, 1).astype(end.dtype)
    return jnp.where(step >= length, end, left * start + done * end)


def cosine(
    start: Array, end: Array, step: Array, length: Array, exponent: Array | None = None
) -> Array:
    # (1 + cos) / 2, without the cancellation as it nears 0.
    weight = jnp.sin(jnp.pi / 2 * share_left(step, length, end.dtype)) ** 2
    if exponent is not None:  # a root's slope at 0 is infinite
        weight = jnp.where(weight > 0, jnp.where(weight > 0, weight, 1) ** exponent, 0)
    return weight * start + (1 - weight) * end


def periods(step: Array, length: Array, staircase: bool, dtype: Any) -> Array:
    if staircase:
        return (step // length).astype(dtype)
    return step.astype(dtype) / length.astype(dtype)


def cycle_and_start(position: Array, factor: Array) -> tuple[Array, Array]:
    """The cycle that holds `position` and where it starts, for lengths 1, factor, factor², ...

    A logarithm would misplace restarts by rounding, so this counts in whole numbers.
    """

    def count_one_cycle(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # Without the first cycle, and in units of `factor`, the rest is the same problem again.
        rest, cycle, start = carry
        later = (rest - 1) // factor, cycle + 1, start * factor + 1
        return jax.tree.map(lambda new, old: jnp.where(rest > 0, new, old), later, carry)

    zero = 0 * position * factor  # shaped like the result
    bits = 8 * position.dtype.itemsize
    _, cycle, start = lax.fori_loop(0, bits, count_one_cycle, (position + zero, zero, zero))
    return jnp.where(factor == 1, position, cycle), jnp.where(factor == 1, position, start)
