"""Run any optimizer on a loss until it converges."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from ..._base import AbstractOptimizer
from ..._engine.checks import read_model
from ..._engine.step.context import StepContext
from ..._math import (
    Count,
    Named,
    Scalar,
    Tree,
    all_finite,
    cast,
    conjugate,
    differ,
    is_traced,
    select,
    show,
)
from ..._model.paths import Flat
from ..._protocol.component import is_initialised, setup_of
from ..._protocol.hyper import Domain
from ..._protocol.nesting import components, having
from ..solver import AbstractSolver, Evaluation
from .implicit import with_derivative
from .problem import Point, Problem
from .stopping import RUNNING, Criteria, Progress, Status, marked

Optimizer = TypeVar("Optimizer", bound=AbstractOptimizer)


class Result(eqx.Module, Generic[Tree, Optimizer]):
    """What `minimize` returns. Under `vmap`, each array has an entry for each run.

    Attributes:
        params: The model, with the last weights at which all was finite.
        opt: The optimizer that goes with them. Pass both to `minimize` to go on.
        loss: The loss at `params`.
        steps: The number of steps that led there.
        status: An integer that equals a `Status`. `Status(int(status)).name` spells it out.
    """

    params: Tree
    opt: Optimizer
    loss: Scalar
    steps: Count
    status: Count

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether `status` is `GTOL`, `FTOL` or `XTOL`."""
        return self.status < int(Status.MAX_STEPS)


def minimize(
    opt: Optimizer,
    loss_fn: Callable[..., ArrayLike],
    params: Tree,
    *,
    args: Sequence[Any] = (),
    max_steps: ArrayLike = 1000,
    gtol: ArrayLike | None = None,
    ftol: ArrayLike | None = None,
    xtol: ArrayLike | None = None,
    callback: Callable[[int, float, Tree], object] | None = None,
) -> Result[Tree, Optimizer]:
    """Call `opt.descend(loss_fn, params, *args)` until it converges, as one compiled loop.

    A tolerance of `None` asks for all the precision that the dtype has, and 0 turns its
    test off. It compiles on each call, so to solve many problems put it under jit or `vmap`.

    The derivatives of the result's `params` and `loss` are those of the minimum itself, by the
    implicit function theorem, whatever the start and the path. They reach `args`, frozen
    parameters, bounds and all that `loss_fn` closes over, and hold once it has converged.

    Args:
        opt: A template, or an initialised optimizer, such as one with frozen parameters.
        loss_fn: Returns a real scalar.
        params: The model to start from, unfiltered. Constraints are applied to it first.
        args: Passed on to `loss_fn`.
        max_steps: The most steps to take.
        gtol: Stop when no entry of the gradient is larger, except against a bound.
        ftol: Stop when a step changes the loss by at most this part of it.
        xtol: Stop when a step moves no entry `x` by more than `xtol * (xtol + abs(x))`.
        callback: Called on the host after each step, with its number from 1, the loss and
            the model.

    Example:
        ```python
        loss = eqopt.LeastSquares(lambda p, x, y: jnp.exp(p["rate"] * x) - y)
        x = jnp.arange(4.0)
        result = eqopt.minimize(eqopt.LevenbergMarquardt(), loss, {"rate": 0.0}, args=(x, 0.5**x))
        assert result.converged
        ```
    """
    _check(opt, loss_fn, callback, max_steps, gtol=gtol, ftol=ftol, xtol=xtol)
    args = args if isinstance(args, tuple | list) else (args,)
    opt = opt if is_initialised(opt) else opt.init(params)
    model, named = read_model(opt, params)
    layout = setup_of(opt).layout
    start = {name: cast(jnp.asarray(named[name]), x.dtype) for name, x in layout.trainable.items()}
    problem = Problem.of(
        opt, loss_fn, lambda fn, x: fn(layout.write(model, x), *args), start, model.structure
    )
    criteria, start = lax.stop_gradient((Criteria(problem, gtol, ftol, xtol), start))
    solve = jax.jit(functools.partial(_solved, model, callback))
    run = solve(criteria, start, max_steps)
    trained, loss = with_derivative(run.point[:2], problem)
    if callback is not None and not is_traced(loss):
        jax.block_until_ready(loss)
        jax.effects_barrier()
    return Result(layout.write(model, trained), run.opt, loss, run.steps, run.status)


class _Run(NamedTuple):
    point: Point
    opt: Any
    steps: Count
    status: Count
    progress: Progress


def _solved(model: Flat, callback: Any, criteria: Criteria, start: Named, max_steps: Array) -> _Run:
    def can_go_on(run: _Run) -> Bool[Array, ""]:
        return (run.status == RUNNING) & (run.steps < max_steps.astype(jnp.int32))

    def is_busy(run: _Run) -> Bool[Array, ""]:
        return can_go_on(run) & ~criteria.is_idle(run.progress)

    def step(run: _Run) -> _Run:
        new = _stepped(criteria, model, run)
        if callback is not None:
            params = setup_of(new.opt).layout.write(model, new.point.params)
            _report(callback, is_busy(run) & (new.steps > run.steps), new, params)
        return new

    # Two loops, since under vmap a branch within one would probe at every step.
    def until_idle(run: _Run) -> _Run:
        run = lax.while_loop(is_busy, step, run)
        is_asked = (run.status == RUNNING) & criteria.is_idle(run.progress)
        status = jnp.where(is_asked, criteria.when_idle(run.progress, run.point), run.status)
        return run._replace(status=status, progress=run.progress._replace(idle=jnp.int32(0)))

    run = lax.while_loop(can_go_on, until_idle, _begun(criteria, start))
    return run._replace(status=marked(run.status == RUNNING, Status.MAX_STEPS, run.status))


def _begun(criteria: Criteria, params: Named) -> _Run:
    problem = criteria.problem
    params = problem.stored(problem.constrained(params))
    if problem.has("no_gradient"):
        zeros = {name: jnp.zeros_like(x) for name, x in problem.constrained(params).items()}
        point = Point(params, problem.value(params), zeros)
        progress, is_flat = criteria.begin(point), jnp.array(False)
    else:
        point = Point(params, *problem.value_and_grad(params))
        progress, is_flat = criteria.by_gradient(criteria.begin(point), point)
    status = marked(~_is_finite(point), Status.NONFINITE, marked(is_flat, Status.GTOL, RUNNING))
    return _Run(point, problem.opt, jnp.int32(0), status, progress)


def _stepped(criteria: Criteria, model: Flat, run: _Run) -> _Run:
    problem, old, layout = criteria.problem, run.point, setup_of(run.opt).layout

    def read(model: Any) -> Named:
        return layout.pick(layout.read(Flat(model)))

    grads = layout.as_tree(model.structure, jax.tree.map(conjugate, old.grads))
    pair = None if problem.has("scales_loss", "distributes") else (old.value, grads)
    params = layout.write(model, old.params)
    params, opt, _ = run.opt.descend(problem.loss_fn(read), params, value_and_grad=pair)
    new, is_late = _measured(problem, opt, old, read(params))

    slope_at = old._replace(grads=new.grads) if is_late else new
    progress, is_flat = criteria.by_gradient(run.progress, slope_at)
    is_flatter = progress.flattest < run.progress.flattest
    solvers = _solvers_in(opt)
    failed = solvers[0].search_failed if solvers else jnp.array(False)
    judged = criteria.by_change(progress, old, new, is_flatter, failed)
    progress, status = select(opt.count != run.opt.count, judged, (progress, jnp.int32(RUNNING)))
    status = marked(~_is_finite(new), Status.NONFINITE, marked(is_flat, Status.GTOL, status))
    is_undone = ~_is_finite(new) | (is_flat & is_late)
    kept = select(is_undone, (old, run.opt, run.steps), (new, opt, run.steps + 1))
    return _Run(*kept, status, progress)


def _measured(problem: Problem, opt: Any, old: Point, params: Named) -> tuple[Point, bool]:
    """The point after a step, and whether its gradient is that from before it.

    A search knows them already, unless something has moved the weights since.
    """
    known = _last_evaluation(opt)
    if known is None or not known.grads:
        return Point(params, *problem.value_and_grad(params)), False

    is_current = all(x.constrains_to_box() for x in having(opt, "moves_weights"))
    has_moved = differ(params, old.params)
    value = jnp.where(known.is_valid, known.value.astype(old.value.dtype), jnp.nan)
    if known.grads_are_from_start:
        if not is_current:
            value = problem.value(params)
        return Point(params, jnp.where(has_moved, value, old.value), known.grads), True
    if is_current:
        return select(has_moved, Point(params, value, known.grads), old), False
    return Point(params, *problem.value_and_grad(params)), False


def _last_evaluation(opt: AbstractOptimizer) -> Evaluation | None:
    """That of the stack's solver. With several, the outer one has moved on from the inner's."""
    solvers = _solvers_in(opt)
    if len(solvers) != 1:
        return None
    return solvers[0].last_evaluation(StepContext(opt, opt.count))


def _solvers_in(opt: AbstractOptimizer) -> list[AbstractSolver]:
    return [x for _, x in components(opt) if isinstance(x, AbstractSolver)]


def _is_finite(point: Point) -> Bool[Array, ""]:
    return all_finite(jax.tree.leaves(point))


def _report(callback: Callable, is_new: Array, run: _Run, params: Any) -> None:
    arrays, rest = eqx.partition(params, eqx.is_array)

    def on_host(is_new: Array, step: Array, loss: Array, arrays: Any) -> None:
        if is_new:  # under vmap, the loop goes on for runs that have ended
            callback(int(step), float(loss), eqx.combine(arrays, rest))

    jax.debug.callback(on_host, is_new, run.steps, run.point.value, arrays)


def _check(opt: Any, loss_fn: Any, callback: Any, max_steps: Any, **tolerances: Any) -> None:
    if not isinstance(opt, AbstractOptimizer):
        raise TypeError(f"opt comes first and must be an optimizer, not {show(opt)}.")
    for label, function in (("loss_fn", loss_fn), ("callback", callback or print)):
        if not callable(function):
            raise TypeError(f"{label} must be a function, not {show(function)}.")
    for label, x in {"max_steps": max_steps, **tolerances}.items():
        if callable(x):
            raise TypeError(f"{label} must be a number, not {show(x)}.")
        is_count = label == "max_steps"
        Domain(at_least=0, integer=is_count, optional=not is_count).check(label, x)
