"""When a run stops, and why."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._math import Count, Flag, Named, Scalar, difference, widened
from ..._math.vector import as_vector
from ..point import Point
from .problem import Problem


class Status(enum.IntEnum):
    """Why `minimize` stopped. The first three mean that it converged.

    Attributes:
        GTOL: The gradient is small.
        FTOL: The loss has stopped changing.
        XTOL: The parameters have stopped changing.
        MAX_STEPS: It ran out of steps.
        STALLED: The search finds no lower loss, although the point is not a minimum or meets none
            of the tolerances that you gave. A wrong gradient, a noisy loss or constraints that
            cannot be met can cause this.
        NONFINITE: The loss, its gradient or a parameter became inf or NaN.
    """

    GTOL = 1
    FTOL = 2
    XTOL = 3
    MAX_STEPS = 4
    STALLED = 5
    NONFINITE = 6


RUNNING = 0


class Tolerances(NamedTuple):
    """The tolerances that the user gave. `None` stands for working precision."""

    gtol: Any = None
    ftol: Any = None
    xtol: Any = None


class StepCheck(NamedTuple):
    """What the size of one step says about the end of a run.

    Attributes:
        status: The status by the tolerances that the user gave, which need no further test.
        status_if_minimum: The status by the default tolerances. It applies only if a further test
            shows that the point is a minimum.
    """

    status: Count
    status_if_minimum: Count


def has_converged(status: Count) -> Bool[Array, ""]:
    return status < int(Status.MAX_STEPS)


def status_if(flag: Flag, status: Status | Count, otherwise: Count | int) -> Count:
    return jnp.where(flag, jnp.int32(status), jnp.int32(otherwise))


def check_step(
    problem: Problem, tolerances: Tolerances, old: Point, new: Point, has_gradient_shrunk: Flag
) -> StepCheck:
    """Apply `ftol` and `xtol`. A gradient that is the smallest so far counts as progress too."""
    ftol, xtol = tolerances.ftol, tolerances.xtol
    after = jax.tree.map(widened, new.params)
    move = difference(after, jax.tree.map(widened, old.params))
    has_moved = max_abs(move) > 0
    eps = coarsest_eps(new)
    old_value, new_value = _with_penalty(problem, old), _with_penalty(problem, new)

    def loss_is_within(tolerance: Any) -> Flag:
        limit = jnp.asarray(tolerance, new_value.dtype) * abs(old_value)
        return abs(new_value - old_value) <= limit

    status = if_minimum = jnp.int32(RUNNING)
    if ftol is None:
        is_idle = loss_is_within(4 * eps) & (~has_gradient_shrunk | ~has_moved)
        if_minimum = status_if(is_idle, Status.FTOL, if_minimum)
    if xtol is None:
        # A Gauss-Newton step is about as long as the distance to the minimum. Other steps may be
        # far shorter than that, so they need a tighter tolerance.
        tolerance = eps ** (2 / 3) if problem.has("residuals") else 4 * eps
        if_minimum = status_if(_is_within(move, after, tolerance, 0), Status.XTOL, if_minimum)

    # A step of 0 meets any tolerance, so it counts as convergence only at a minimum.
    if xtol is not None:
        status = status_if(has_moved & _is_within(move, after, xtol, xtol), Status.XTOL, status)
        if_minimum = status_if(
            ~has_moved & (xtol > 0) & (if_minimum == RUNNING), Status.XTOL, if_minimum
        )
    if ftol is not None:
        status = status_if(has_moved & (ftol > 0) & loss_is_within(ftol), Status.FTOL, status)
        if_minimum = status_if(
            ~has_moved & (ftol > 0) & (if_minimum == RUNNING), Status.FTOL, if_minimum
        )
    return StepCheck(status, if_minimum)


def max_abs(arrays: Named) -> Scalar:
    peaks = [jnp.max(abs(x), initial=0) for x in arrays.values()]
    return jnp.max(as_vector(peaks), initial=0)


def coarsest_eps(point: Point) -> float:
    """The machine epsilon of the least precise among the loss and the widened parameters."""
    arrays = point.value, *point.params.values()
    return max(float(jnp.finfo(widened(x).dtype).eps) for x in arrays)


def _with_penalty(problem: Problem, point: Point) -> Scalar:
    if not problem.has("penalises"):
        return point.value
    return point.value + problem.penalty(point.params).astype(point.value.dtype)


def _is_within(move: Named, params: Named, tolerance: Any, floor: Any) -> Flag:
    def excess(move: Array, x: Array) -> Array:
        dtype = abs(x).dtype
        limit = jnp.asarray(tolerance, dtype) * (jnp.asarray(floor, dtype) + abs(x))
        return jnp.maximum(abs(move) - limit, 0)

    return max_abs(jax.tree.map(excess, move, params)) == 0
