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
        STALLED: The search finds no lower loss, but the point is not a minimum, or meets none of
            the tolerances that were given. A wrong gradient, a noisy loss or constraints that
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
    """Those of one run. `None` stands for working precision."""

    gtol: Any = None
    ftol: Any = None
    xtol: Any = None


class Change(NamedTuple):
    """What one update says about the end of a run."""

    status: Count  # by the tolerances that were given, which are taken at their word
    verdict: Count  # the status by working precision, should this be a minimum


def has_converged(status: Count) -> Bool[Array, ""]:
    return status < int(Status.MAX_STEPS)


def marked(flag: Flag, status: Status | Count, otherwise: Count | int) -> Count:
    return jnp.where(flag, jnp.int32(status), jnp.int32(otherwise))


def judged(
    problem: Problem, tolerances: Tolerances, old: Point, new: Point, is_flatter: Flag
) -> Change:
    """`is_flatter` says that the gradient is the smallest yet, which is progress too."""
    _, ftol, xtol = tolerances
    after = jax.tree.map(widened, new.params)
    move = difference(after, jax.tree.map(widened, old.params))
    has_moved = largest(move) > 0
    eps = coarsest_eps(new)
    old_value, new_value = (_with_penalty(problem, point) for point in (old, new))

    def loss_is_within(tolerance: Any) -> Flag:
        limit = jnp.asarray(tolerance, new_value.dtype) * abs(old_value)
        return abs(new_value - old_value) <= limit

    status = verdict = jnp.int32(RUNNING)
    if ftol is None:
        is_idle = loss_is_within(4 * eps) & (~is_flatter | ~has_moved)
        verdict = marked(is_idle, Status.FTOL, verdict)
    if xtol is None:
        # A Gauss-Newton step is about as long as the error, where others may be far shorter.
        tolerance = eps ** (2 / 3) if problem.has("residuals") else 4 * eps
        verdict = marked(_is_within(move, after, tolerance, 0), Status.XTOL, verdict)

    # No step at all is within any tolerance, but it takes a minimum to explain it.
    if xtol is not None:
        status = marked(has_moved & _is_within(move, after, xtol, xtol), Status.XTOL, status)
        verdict = marked(~has_moved & (xtol > 0) & (verdict == RUNNING), Status.XTOL, verdict)
    if ftol is not None:
        status = marked(has_moved & (ftol > 0) & loss_is_within(ftol), Status.FTOL, status)
        verdict = marked(~has_moved & (ftol > 0) & (verdict == RUNNING), Status.FTOL, verdict)
    return Change(status, verdict)


def largest(arrays: Named) -> Scalar:
    peaks = [jnp.max(abs(x), initial=0) for x in arrays.values()]
    return jnp.max(as_vector(peaks), initial=0)


def coarsest_eps(point: Point) -> float:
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

    return largest(jax.tree.map(excess, move, params)) == 0
