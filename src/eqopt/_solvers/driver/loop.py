"""The compiled loop of `minimize`: take steps, and review the point whenever they come to rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ..._engine.step.context import StepContext
from ..._math import Count, Flag, Named, Scalar, differ, select, widened
from ..._math.vector import as_vector
from ..._protocol.nesting import having
from ..point import Point
from ..solver import AbstractSolver, Evaluation
from .problem import Problem, changing
from .review import LARGEST_DENSE, reviewed
from .saddle import is_on_a_saddle
from .stopping import (
    RUNNING,
    Status,
    Tolerances,
    coarsest_eps,
    has_converged,
    judged,
    largest,
    marked,
)

_STEPS_BETWEEN_UNITS = 100  # after which a small problem's units are measured again
_NEVER = 2**31 - 1


class Progress(NamedTuple):
    """What a run remembers in order to judge its next step."""

    flattest: Scalar  # the smallest gradient so far
    flat_enough: Scalar  # a gradient that would be worth a review
    is_flat: Flag  # the last step reached that
    idle: Count  # updates in a row that gained nothing, to working precision
    failures: Count  # failed searches in a row
    verdict: Count  # the status, should this be a minimum
    next_units: Count  # the step at which units are measured


class Run(NamedTuple):
    point: Point
    opt: Any
    steps: Count
    status: Count
    progress: Progress
    units: Named


Observer = Callable[[Flag, Run], None]
"""Is shown each step, with a flag that is false if, under `vmap`, its run had already ended."""


class Loop:
    """Runs one problem."""

    def __init__(self, problem: Problem, tolerances: Tolerances, max_steps: Any, start: Named):
        self._problem = problem
        self._tolerances = tolerances
        self._max_steps = jnp.asarray(max_steps).astype(jnp.int32)
        self._start = self._first_point(start)
        self._eps = coarsest_eps(self._start)
        self._size = jax.eval_shape(as_vector, start).size
        evaluation = _last_evaluation(problem)
        # A solver that can tell a minimum by itself needs no review.
        self._solver_judges = evaluation is not None and evaluation.is_minimum is not None
        self._takes_units = problem.finds_step_length and not self._solver_judges

    def run(self, observer: Observer | None = None) -> Run:
        def can_go_on(run: Run) -> Bool[Array, ""]:
            return (run.status == RUNNING) & (run.steps < self._max_steps)

        def is_busy(run: Run) -> Bool[Array, ""]:
            if self._solver_judges:
                return can_go_on(run)
            return can_go_on(run) & ~self._wants_review(run)

        def step(run: Run) -> Run:
            new = self._stepped(run)
            if observer is not None:
                observer(is_busy(run) & (new.steps > run.steps), new)
            return new

        # Two loops, since under vmap a branch within one would review at every step.
        def until_reviewed(run: Run) -> Run:
            run = lax.while_loop(is_busy, step, run)
            is_wanted = (run.status == RUNNING) & self._wants_review(run)
            return lax.cond(is_wanted, self._reviewed, lambda run: run, run)

        if self._solver_judges or self._size == 0:
            run = lax.while_loop(is_busy, step, self._begun())
        else:
            run = lax.while_loop(can_go_on, until_reviewed, self._begun())
        status = marked(run.status == RUNNING, Status.MAX_STEPS, run.status)
        # A review would have found a saddle, and a tolerance that was given is taken at its word.
        if self._solver_judges and self._size and all(x is None for x in self._tolerances):
            is_saddle = is_on_a_saddle(self._problem, self._start, run.point, self._eps)
            status = marked(has_converged(status) & is_saddle, Status.STALLED, status)
        return run._replace(status=status)

    def _first_point(self, params: Named) -> Point:
        problem = self._problem
        params = problem.stored(problem.constrained(params))
        if problem.has("no_gradient") and problem.constraints is None:
            zeros = {name: jnp.zeros_like(widened(x)) for name, x in params.items()}
            return Point(params, problem.value(params), zeros)
        return Point(params, *problem.value_and_grad(params))

    def _begun(self) -> Run:
        problem, point = self._problem, self._start
        zero = jnp.zeros_like(largest(point.grads))
        # Small problems are cheap to measure, and the most likely to be in physical units.
        is_small = self._size <= LARGEST_DENSE
        starts_with_units = self._takes_units and is_small and problem.constraints is None
        progress = Progress(
            flattest=zero + jnp.inf,
            flat_enough=zero,
            is_flat=jnp.array(False),
            idle=jnp.int32(0),
            failures=jnp.int32(0),
            verdict=jnp.int32(RUNNING),
            next_units=jnp.int32(0 if starts_with_units else _NEVER),
        )
        meets_gtol = jnp.array(False)
        if not problem.has("no_gradient"):
            progress, meets_gtol = self._by_gradient(problem, progress, point)
        is_done = (meets_gtol & problem.is_feasible(point.params)) | (self._size == 0)
        status = marked(is_done, Status.GTOL, RUNNING)
        status = marked(~point.is_finite(), Status.NONFINITE, status)

        units = {}
        if self._takes_units:
            units = {name: jnp.ones_like(widened(x).real) for name, x in point.params.items()}
        return Run(point, problem.opt, jnp.int32(0), status, progress, units)

    def _by_gradient(
        self, problem: Problem, progress: Progress, point: Point
    ) -> tuple[Progress, Bool[Array, ""]]:
        """The progress, and whether the gradient is within a `gtol` that was given."""
        slope = largest(problem.unbalanced(point))
        progress = progress._replace(flattest=jnp.minimum(progress.flattest, slope))
        if self._tolerances.gtol is not None:
            return progress, slope <= jnp.asarray(self._tolerances.gtol, slope.dtype)
        flat_enough = jnp.maximum(progress.flat_enough, self._eps**0.75 * slope)
        progress = progress._replace(flat_enough=flat_enough, is_flat=slope <= flat_enough)
        return progress, jnp.array(False)

    def _stepped(self, run: Run) -> Run:
        old = run.point
        params, opt = self._problem.with_opt(run.opt).descend(old, run.units)
        problem = self._problem.with_opt(opt)
        evaluation = _last_evaluation(problem)
        new = _measured(problem, evaluation, old, params)

        is_late = evaluation is not None and evaluation.grads_are_from_start
        where_measured = old._replace(grads=new.grads) if is_late else new
        progress, meets_gtol = self._by_gradient(problem, run.progress, where_measured)
        is_flatter = progress.flattest < run.progress.flattest
        change = judged(problem, self._tolerances, old, new, is_flatter)

        has_failed = problem.solvers[0].search_failed if problem.solvers else jnp.array(False)
        counted = progress._replace(
            idle=jnp.where((change.verdict != RUNNING) | has_failed, progress.idle + 1, 0),
            failures=jnp.where(has_failed, progress.failures + 1, 0),
            verdict=change.verdict,
        )
        # An optimizer that is gathering gradients has not come to rest.
        has_updated = (opt.count != run.opt.count) | has_failed
        progress = select(has_updated, counted, progress)

        status = marked(meets_gtol, Status.GTOL, marked(has_updated, change.status, RUNNING))
        status = marked(problem.is_feasible(new.params), status, RUNNING)
        if evaluation is not None and evaluation.is_minimum is not None:
            status = marked(status == RUNNING, self._by_solver(evaluation, progress), status)
        status = marked(~new.is_finite(), Status.NONFINITE, status)

        stepped = Run(new, opt, run.steps + 1, status, progress, run.units)
        is_undone = ~new.is_finite() | (meets_gtol & is_late)
        return select(is_undone, run._replace(status=status), stepped)

    def _by_solver(self, evaluation: Evaluation, progress: Progress) -> Count:
        status = marked(progress.failures >= 2, Status.STALLED, RUNNING)
        has_no_slope = progress.flattest == 0
        status = marked(has_no_slope & (progress.idle >= 2), Status.STALLED, status)
        verdict = marked(has_no_slope, Status.GTOL, progress.verdict)
        assert evaluation.is_minimum is not None
        return marked(evaluation.is_minimum & (verdict != RUNNING), verdict, status)

    def _is_idle(self, progress: Progress) -> Bool[Array, ""]:
        # Momentum passes through standstills, and a line search has its poor steps.
        return progress.idle >= (3 if self._problem.finds_step_length else 30)

    def _wants_review(self, run: Run) -> Bool[Array, ""]:
        progress = run.progress
        return self._is_idle(progress) | progress.is_flat | (run.steps >= progress.next_units)

    def _reviewed(self, run: Run) -> Run:
        problem, progress = self._problem.with_opt(run.opt), run.progress
        review = reviewed(problem, run.point.params, self._start, self._eps)
        is_idle = self._is_idle(progress)
        is_feasible = problem.is_feasible(run.point.params)

        # A solver that is still moving may as well go on to working precision.
        is_flat = progress.is_flat & (review.is_precise | (not problem.finds_step_length))
        verdict = marked(is_flat, Status.GTOL, marked(is_idle, progress.verdict, RUNNING))
        is_done = review.is_minimum & is_feasible & (verdict != RUNNING)

        moves = review.can_fall & (is_idle | progress.is_flat) & problem.may_be_moved
        moves &= run.steps < self._max_steps
        # A solver starts afresh after one failure. Backtracking may have momentum to turn round.
        is_stuck = progress.failures >= (2 if problem.finds_step_length else 50)
        if problem.finds_step_length:
            is_stuck |= is_idle & is_feasible & (progress.flattest == 0)
        status = marked(is_done, verdict, marked(is_stuck & ~moves, Status.STALLED, RUNNING))

        if problem.may_be_moved:
            point = Point(review.lower, *problem.value_and_grad(review.lower))
            opt = changing(run.opt, AbstractSolver, lambda solver: solver.restarted())
            moves &= point.is_finite()
            run = select(moves, run._replace(point=point, opt=opt), run)
        is_scheduled = progress.next_units != _NEVER
        progress = progress._replace(
            flattest=jnp.where(moves, jnp.inf, progress.flattest),
            flat_enough=jnp.where(progress.is_flat, 1e-3 * progress.flattest, progress.flat_enough),
            is_flat=jnp.array(False),
            idle=jnp.where(is_idle, 0, progress.idle),
            failures=jnp.where(moves, 0, progress.failures),
            next_units=jnp.where(is_scheduled, run.steps + _STEPS_BETWEEN_UNITS, _NEVER),
        )
        units = review.units if self._takes_units else {}
        return run._replace(status=status, progress=progress, units=units)


def _last_evaluation(problem: Problem) -> Evaluation | None:
    """That of the stack's solver. With several, the outer one has moved on from the inner's."""
    if len(problem.solvers) != 1:
        return None
    return problem.solvers[0].last_evaluation(StepContext(problem.opt, problem.opt.count))


def _measured(problem: Problem, known: Evaluation | None, old: Point, params: Named) -> Point:
    """The point after a step. A search knows it already, unless the weights have moved since."""
    if known is None or not known.grads:
        return Point(params, *problem.value_and_grad(params))

    is_current = all(x.constrains_to_box() for x in having(problem.opt, "moves_weights"))
    is_current &= problem.finds_step_length or not problem.box
    has_moved = differ(params, old.params)
    value = jnp.where(known.is_valid, known.value.astype(old.value.dtype), jnp.nan)
    if known.grads_are_from_start:
        if not is_current:
            value = problem.value(params)
        return Point(params, jnp.where(has_moved, value, old.value), known.grads)
    if is_current:
        return select(has_moved, Point(params, value, known.grads), old)
    return Point(params, *problem.value_and_grad(params))
