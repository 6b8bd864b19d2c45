"""When a run stops, and whether it has then converged."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._math import Count, Named, Scalar, difference, divide, dot, times, widened
from ..._math.vector import as_vector
from .problem import Point, Problem


class Status(enum.IntEnum):
    """Why `minimize` stopped. The first three mean that it converged.

    Attributes:
        GTOL: The gradient is small.
        FTOL: The loss has stopped changing.
        XTOL: The parameters have stopped changing.
        MAX_STEPS: It ran out of steps.
        STALLED: The search finds no lower loss, yet this is no minimum, or it meets none of the
            tolerances that were given. A wrong gradient or a noisy loss does that.
        NONFINITE: The loss, its gradient or a parameter became inf or NaN.
    """

    GTOL = 1
    FTOL = 2
    XTOL = 3
    MAX_STEPS = 4
    STALLED = 5
    NONFINITE = 6


RUNNING = 0


class Progress(NamedTuple):
    """What a run remembers in order to judge its next step."""

    steepest: Scalar  # the largest gradient so far
    flattest: Scalar
    idle: Count  # updates in a row that gained nothing, to working precision
    failures: Count  # failed searches in a row
    verdict: Count  # the status, should this be a minimum


class Criteria(NamedTuple):
    """The tolerances of one run. `None` stands for working precision."""

    problem: Problem
    gtol: Any
    ftol: Any
    xtol: Any

    def begin(self, point: Point) -> Progress:
        zero = jnp.zeros_like(_largest(point.grads))
        return Progress(zero, zero + jnp.inf, jnp.int32(0), jnp.int32(0), jnp.int32(RUNNING))

    def by_gradient(self, progress: Progress, point: Point) -> tuple[Progress, Bool[Array, ""]]:
        slope = _largest(self.problem.unbalanced(point))
        steepest, gtol = jnp.maximum(progress.steepest, slope), self.gtol
        if gtol is None:
            # A solver ends by itself, so this need only catch a minimum of 0 at 0.
            power = 2 if self._is_solver() else 0.75
            gtol = _eps(point) ** power * jnp.minimum(steepest, 1)
        progress = progress._replace(
            steepest=steepest, flattest=jnp.minimum(progress.flattest, slope)
        )
        return progress, slope <= jnp.asarray(gtol, slope.dtype)

    def by_change(
        self, progress: Progress, old: Point, new: Point, is_flatter: Array, failed: Array
    ) -> tuple[Progress, Count]:
        """Judge an update: the status by the tolerances given, and its idleness by the others."""
        before, after = (jax.tree.map(widened, x.params) for x in (old, new))
        move, eps, no = difference(after, before), _eps(new), jnp.array(False)

        def loss_is_within(tolerance: Any) -> Array:
            limit = jnp.asarray(tolerance, new.value.dtype) * abs(old.value)
            return abs(new.value - old.value) <= limit

        def move_is_within(tolerance: Any, floor: Any) -> Array:
            def excess(move: Array, x: Array) -> Array:
                relative, least = (jnp.asarray(t, abs(x).dtype) for t in (tolerance, floor))
                return jnp.maximum(abs(move) - relative * (least + abs(x)), 0)

            return _largest(jax.tree.map(excess, move, after)) == 0

        has_moved, status, verdict = _largest(move) > 0, jnp.int32(RUNNING), jnp.int32(RUNNING)
        if self.xtol is None:
            # A Gauss-Newton step is about as long as the error, where others may be far shorter.
            xtol = eps ** (2 / 3) if self.problem.has("residuals") else 4 * eps
            verdict = marked(move_is_within(xtol, 0), Status.XTOL, verdict)
        else:
            status = marked(has_moved & move_is_within(self.xtol, self.xtol), Status.XTOL, status)
        if self.ftol is None:
            is_idle = loss_is_within(4 * eps) & (~is_flatter | ~has_moved)
            verdict = marked(is_idle & (verdict == RUNNING), Status.FTOL, verdict)
        else:
            is_met = has_moved & (self.ftol > 0) & loss_is_within(self.ftol)
            status = marked(is_met, Status.FTOL, status)
        # No step at all is within any tolerance, but it takes a minimum to explain it.
        for tolerance, met in ((self.xtol, Status.XTOL), (self.ftol, Status.FTOL)):
            is_set = no if tolerance is None else tolerance > 0
            verdict = marked(~has_moved & is_set & (verdict == RUNNING), met, verdict)
        idle = jnp.where((verdict != RUNNING) | failed, progress.idle + 1, 0)
        failures = jnp.where(failed, progress.failures + 1, 0)
        return progress._replace(idle=idle, failures=failures, verdict=verdict), status

    def is_idle(self, progress: Progress) -> Bool[Array, ""]:
        # Momentum passes through standstills, and a line search has its poor steps.
        patience = 1 if self.problem.has("residuals") else 3 if self._is_solver() else 30
        return progress.idle >= patience

    def when_idle(self, progress: Progress, point: Point) -> Count:
        """Standing still is no proof of a minimum: a tiny rate or a wrong gradient does it too."""
        # A solver starts afresh after one failure. Backtracking may have momentum to turn round.
        is_stuck = progress.failures >= (2 if self._is_solver() else 50)
        has_converged = (progress.verdict != RUNNING) & _is_stationary(self.problem, point)
        return jnp.where(has_converged, progress.verdict, marked(is_stuck, Status.STALLED, RUNNING))

    def _is_solver(self) -> bool:
        """Whether it finds its own step length. `Backtracking` only shortens another's step."""
        return self.problem.has("takes_bounds")


def marked(flag: Array, status: Status, otherwise: Count | int) -> Count:
    return jnp.where(flag, jnp.int32(status), jnp.int32(otherwise))


def _is_stationary(problem: Problem, point: Point) -> Bool[Array, ""]:
    """Whether the slope is nothing beside the loss, or turns upward a short way downhill."""
    params, eps = jax.tree.map(widened, point.params), _eps(point)
    grads = problem.unbalanced(point)
    slope = _largest(grads)
    level = abs(point.value).astype(slope.dtype)
    is_level = slope * jnp.maximum(_largest(params), 1) <= eps**0.5 * level

    least = jnp.minimum(divide(level, slope), 1)
    sizes = {
        n: jnp.maximum(abs(x), least.astype(x.real.dtype)).astype(x.dtype)
        for n, x in params.items()
    }
    pulls = {name: times(divide(1, slope), x) * sizes[name] for name, x in grads.items()}
    reach = divide(eps ** (1 / 3), _largest(pulls))
    probe = problem.constrained(
        {n: x - times(reach, pulls[n]) * sizes[n] for n, x in params.items()}
    )
    move = difference(probe, params)
    if problem.has("no_gradient"):
        return is_level | (jax.jvp(problem.value, (probe,), (move,))[1] >= 0)
    return is_level | (dot(problem.value_and_grad(probe)[1], move) >= 0)


def _largest(arrays: Named) -> Scalar:
    peaks = [jnp.max(abs(x), initial=0) for x in arrays.values()]
    return jnp.max(as_vector(peaks), initial=0)


def _eps(point: Point) -> float:
    """That of the coarsest of the loss and the parameters."""
    return max(
        float(jnp.finfo(widened(x).dtype).eps) for x in (point.value, *point.params.values())
    )
