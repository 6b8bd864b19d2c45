"""The compiled loop of `minimize`.

It takes steps until they stop making progress, and then runs the test of `newton_test.py`. That
either confirms a minimum, or finds a lower point from which the steps go on.
"""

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
from .newton_test import MAX_DENSE_HESSIAN, newton_test
from .problem import Problem, map_instances
from .saddle import is_on_a_saddle
from .stopping import (
    RUNNING,
    Status,
    Tolerances,
    check_step,
    coarsest_eps,
    has_converged,
    max_abs,
    status_if,
)

_STEPS_BETWEEN_TESTS = 100  # for a small problem, so that its preconditioner stays current
_NEVER = 2**31 - 1


class Progress(NamedTuple):
    """What a run remembers in order to decide when to stop.

    The size of a gradient is its largest entry, apart from those that a bound holds.

    Attributes:
        smallest_gradient: The smallest size so far.
        gradient_threshold: A size that is small enough to be worth a Newton test.
        is_gradient_small: Whether the last gradient was within that threshold.
        idle_updates: The number of updates in a row that changed nothing, to working precision.
        failures: The number of failed searches in a row.
        status_if_minimum: The status to report if this point turns out to be a minimum.
        next_test: The step at which a Newton test runs in any case.
    """

    smallest_gradient: Scalar
    gradient_threshold: Scalar
    is_gradient_small: Flag
    idle_updates: Count
    failures: Count
    status_if_minimum: Count
    next_test: Count


class Run(NamedTuple):
    """The state of the loop. `units` is the preconditioner that solvers see as `ctx.units`."""

    point: Point
    opt: Any
    steps: Count
    status: Count
    progress: Progress
    units: Named


Observer = Callable[[Flag, Run], None]
"""Is called after each step. Under `vmap`, the flag is false for a run that had already ended."""


class Loop:
    """Runs an optimizer on one problem until it stops."""

    def __init__(self, problem: Problem, tolerances: Tolerances, max_steps: Any, start: Named):
        self._problem = problem
        self._tolerances = tolerances
        self._max_steps = jnp.asarray(max_steps).astype(jnp.int32)
        self._start = self._first_point(start)
        self._eps = coarsest_eps(self._start)
        self._size = jax.eval_shape(as_vector, start).size
        evaluation = _last_evaluation(problem)
        # Such a solver needs no Newton test.
        self._solver_detects_minimum = evaluation is not None and evaluation.is_minimum is not None
        self._preconditions = problem.finds_step_length and not self._solver_detects_minimum

    def run(self, observer: Observer | None = None) -> Run:
        def is_running(run: Run) -> Bool[Array, ""]:
            return (run.status == RUNNING) & (run.steps < self._max_steps)

        def should_step(run: Run) -> Bool[Array, ""]:
            if self._solver_detects_minimum:
                return is_running(run)
            return is_running(run) & ~self._is_test_due(run)

        def step(run: Run) -> Run:
            new = self._step(run)
            if observer is not None:
                observer(should_step(run) & (new.steps > run.steps), new)
            return new

        # There are two loops because, under vmap, a branch in a single loop would run every time.
        def step_and_test(run: Run) -> Run:
            run = lax.while_loop(should_step, step, run)
            should_test = (run.status == RUNNING) & self._is_test_due(run)
            return lax.cond(should_test, self._test, lambda run: run, run)

        if self._solver_detects_minimum or self._size == 0:
            run = lax.while_loop(should_step, step, self._begin())
        else:
            run = lax.while_loop(is_running, step_and_test, self._begin())
        status = status_if(run.status == RUNNING, Status.MAX_STEPS, run.status)

        # The Newton test would have found a saddle. A user's own tolerances are applied as given.
        has_default_tolerances = all(x is None for x in self._tolerances)
        if self._solver_detects_minimum and self._size and has_default_tolerances:
            is_saddle = is_on_a_saddle(self._problem, self._start, run.point, self._eps)
            status = status_if(has_converged(status) & is_saddle, Status.STALLED, status)
        return run._replace(status=status)

    def _first_point(self, params: Named) -> Point:
        problem = self._problem
        params = problem.in_model_dtypes(problem.projected(params))
        if problem.has("no_gradient") and problem.constraints is None:
            zeros = {name: jnp.zeros_like(widened(x)) for name, x in params.items()}
            return Point(params, problem.value(params), zeros)
        return Point(params, *problem.value_and_grad(params))

    def _begin(self) -> Run:
        problem, point = self._problem, self._start
        zero = jnp.zeros_like(max_abs(point.grads))
        # A small problem's Hessian is cheap, and its parameters are the likeliest to have physical
        # units. So it gets its preconditioner before the first step.
        is_small = self._size <= MAX_DENSE_HESSIAN
        starts_with_test = self._preconditions and is_small and problem.constraints is None
        progress = Progress(
            smallest_gradient=zero + jnp.inf,
            gradient_threshold=zero,
            is_gradient_small=jnp.array(False),
            idle_updates=jnp.int32(0),
            failures=jnp.int32(0),
            status_if_minimum=jnp.int32(RUNNING),
            next_test=jnp.int32(0 if starts_with_test else _NEVER),
        )
        meets_gtol = jnp.array(False)
        if not problem.has("no_gradient"):
            progress, meets_gtol = self._check_gradient(problem, progress, point)
        is_done = (meets_gtol & problem.is_feasible(point.params)) | (self._size == 0)
        status = status_if(is_done, Status.GTOL, RUNNING)
        status = status_if(~point.is_finite(), Status.NONFINITE, status)

        units = {}
        if self._preconditions:
            units = {name: jnp.ones_like(widened(x).real) for name, x in point.params.items()}
        return Run(point, problem.opt, jnp.int32(0), status, progress, units)

    def _check_gradient(
        self, problem: Problem, progress: Progress, point: Point
    ) -> tuple[Progress, Bool[Array, ""]]:
        """The updated progress, and whether the gradient is within a `gtol` that the user gave."""
        size = max_abs(problem.projected_gradient(point))
        smallest = jnp.minimum(progress.smallest_gradient, size)
        progress = progress._replace(smallest_gradient=smallest)
        if self._tolerances.gtol is not None:
            return progress, size <= jnp.asarray(self._tolerances.gtol, size.dtype)
        threshold = jnp.maximum(progress.gradient_threshold, self._eps**0.75 * size)
        progress = progress._replace(
            gradient_threshold=threshold, is_gradient_small=size <= threshold
        )
        return progress, jnp.array(False)

    def _step(self, run: Run) -> Run:
        old = run.point
        params, opt = self._problem.with_opt(run.opt).descend(old, run.units)
        problem = self._problem.with_opt(opt)
        evaluation = _last_evaluation(problem)
        new = _point_after_step(problem, evaluation, old, params)

        has_old_gradient = evaluation is not None and evaluation.grads_are_from_start
        gradient_point = old._replace(grads=new.grads) if has_old_gradient else new
        progress, meets_gtol = self._check_gradient(problem, run.progress, gradient_point)
        has_gradient_shrunk = progress.smallest_gradient < run.progress.smallest_gradient
        check = check_step(problem, self._tolerances, old, new, has_gradient_shrunk)

        has_failed = problem.solvers[0].search_failed if problem.solvers else jnp.array(False)
        is_idle = (check.status_if_minimum != RUNNING) | has_failed
        counted = progress._replace(
            idle_updates=jnp.where(is_idle, progress.idle_updates + 1, 0),
            failures=jnp.where(has_failed, progress.failures + 1, 0),
            status_if_minimum=check.status_if_minimum,
        )
        # A step that only accumulates its gradient changes nothing, but is no sign of convergence.
        has_updated = (opt.count != run.opt.count) | has_failed
        progress = select(has_updated, counted, progress)

        # Each line overrides those above it.
        status = status_if(has_updated, check.status, RUNNING)
        status = status_if(meets_gtol, Status.GTOL, status)
        status = status_if(problem.is_feasible(new.params), status, RUNNING)
        if evaluation is not None and evaluation.is_minimum is not None:
            by_solver = _status_by_solver(evaluation.is_minimum, progress)
            status = status_if(status == RUNNING, by_solver, status)
        status = status_if(~new.is_finite(), Status.NONFINITE, status)

        # If it was the old point that met `gtol`, that is the one to return.
        keeps_old_point = ~new.is_finite() | (meets_gtol & has_old_gradient)
        stepped = Run(new, opt, run.steps + 1, status, progress, run.units)
        return select(keeps_old_point, run._replace(status=status), stepped)

    def _has_stopped_moving(self, progress: Progress) -> Bool[Array, ""]:
        # A line search has the odd poor step. Momentum can stand still for longer as it turns.
        return progress.idle_updates >= (3 if self._problem.finds_step_length else 30)

    def _is_test_due(self, run: Run) -> Bool[Array, ""]:
        progress = run.progress
        is_scheduled = run.steps >= progress.next_test
        return self._has_stopped_moving(progress) | progress.is_gradient_small | is_scheduled

    def _test(self, run: Run) -> Run:
        """Run the Newton test. Then stop, jump to a lower point, or go on from this one."""
        problem, progress = self._problem.with_opt(run.opt), run.progress
        test = newton_test(problem, run.point.params, self._start, self._eps)
        has_stopped = self._has_stopped_moving(progress)
        is_feasible = problem.is_feasible(run.point.params)

        has_zero_gradient = progress.is_gradient_small
        if problem.finds_step_length:  # a solver may as well go on to working precision
            has_zero_gradient &= test.is_precise
        status_if_minimum = status_if(has_stopped, progress.status_if_minimum, RUNNING)
        status_if_minimum = status_if(has_zero_gradient, Status.GTOL, status_if_minimum)
        is_done = test.is_minimum & is_feasible & (status_if_minimum != RUNNING)

        jumps = test.found_lower & (has_stopped | progress.is_gradient_small) & problem.can_jump
        jumps &= run.steps < self._max_steps
        # A solver restarts after one failure, so a second is final. Within Backtracking, momentum
        # may need many steps to turn round.
        is_stuck = progress.failures >= (2 if problem.finds_step_length else 50)
        if problem.finds_step_length:
            is_stuck |= has_stopped & is_feasible & (progress.smallest_gradient == 0)
        status = status_if(is_stuck & ~jumps, Status.STALLED, RUNNING)
        status = status_if(is_done, status_if_minimum, status)

        if problem.can_jump:
            point = Point(test.lowest, *problem.value_and_grad(test.lowest))
            opt = map_instances(run.opt, AbstractSolver, lambda solver: solver.restarted())
            jumps &= point.is_finite()
            run = select(jumps, run._replace(point=point, opt=opt), run)

        # If a small gradient caused this test, it takes a much smaller one to cause the next.
        lower_threshold = 1e-3 * progress.smallest_gradient
        threshold = jnp.where(
            progress.is_gradient_small, lower_threshold, progress.gradient_threshold
        )
        has_schedule = progress.next_test != _NEVER
        progress = progress._replace(
            smallest_gradient=jnp.where(jumps, jnp.inf, progress.smallest_gradient),
            gradient_threshold=threshold,
            is_gradient_small=jnp.array(False),
            idle_updates=jnp.where(has_stopped, 0, progress.idle_updates),
            failures=jnp.where(jumps, 0, progress.failures),
            next_test=jnp.where(has_schedule, run.steps + _STEPS_BETWEEN_TESTS, _NEVER),
        )
        units = test.units if self._preconditions else {}
        return run._replace(status=status, progress=progress, units=units)


def _status_by_solver(is_minimum: Flag, progress: Progress) -> Count:
    """The status for a solver that says itself whether it is at a minimum."""
    has_zero_gradient = progress.smallest_gradient == 0
    is_stuck = (progress.failures >= 2) | (has_zero_gradient & (progress.idle_updates >= 2))
    status_if_minimum = status_if(has_zero_gradient, Status.GTOL, progress.status_if_minimum)
    status = status_if(is_stuck, Status.STALLED, RUNNING)
    return status_if(is_minimum & (status_if_minimum != RUNNING), status_if_minimum, status)


def _last_evaluation(problem: Problem) -> Evaluation | None:
    """What the solver has stored. If there are several solvers, none of theirs can be trusted."""
    if len(problem.solvers) != 1:
        return None
    return problem.solvers[0].last_evaluation(StepContext(problem.opt, problem.opt.count))


def _point_after_step(
    problem: Problem, known: Evaluation | None, old: Point, params: Named
) -> Point:
    """Reuse the solver's last evaluation, unless something moved the parameters after it."""
    if known is None or not known.grads:
        return Point(params, *problem.value_and_grad(params))

    # A solver stays within a box by itself, so clipping to one afterwards moves nothing.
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
