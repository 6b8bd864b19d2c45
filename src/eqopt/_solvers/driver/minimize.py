"""Run any optimizer on a loss until it converges."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import ArrayLike, PyTree

from ..._base import AbstractOptimizer
from ..._engine.checks import read_model
from ..._math import Flag, Named, Tree, cast, is_traced, show
from ..._math.derivatives import highest_precision
from ..._math.program import Program
from ..._math.vector import as_tree, as_vector
from ..._protocol.component import is_initialised, setup_of
from ..._protocol.habits import answering
from ..._protocol.hyper import Domain
from ..._protocol.nesting import having
from ..constraints.interface import AbstractConstrained
from . import scipy_habits
from .implicit import Minimum, with_derivative
from .inputs import BoundsLike, Interval, as_box, check_is_floating, read_bounds
from .loop import Loop, Run
from .loss import TracedLoss, UserLoss, as_arguments, returns_aux
from .problem import Problem, instances_in, map_instances, with_traced_constraints
from .result import Optimizer, Result
from .stopping import Tolerances, has_converged
from .watching import Callback, end_progress, show_progress


@answering(scipy_habits.MINIMIZE)
def minimize(
    opt: Optimizer,
    loss_fn: Callable[..., Any],
    params: Tree,
    *,
    args: Sequence[Any] = (),
    bounds: BoundsLike = None,
    has_aux: bool = False,
    max_steps: ArrayLike = 1000,
    gtol: ArrayLike | None = None,
    ftol: ArrayLike | None = None,
    xtol: ArrayLike | None = None,
    callback: Callable[[int, float, Tree], object] | None = None,
    progress: bool = False,
) -> Result[Tree, Optimizer]:
    """Call `opt.descend(loss_fn, params, *args)` until it converges, as one compiled loop.

    By default, it runs until the minimum is as precise as the dtype allows. A tolerance that you
    give is applied as it is, and 0 turns its test off. Each call traces the loss again, but
    compiles only if the computation has changed.

    You can differentiate the result's `params` and `loss` with respect to `args`, frozen
    parameters, bounds, constraints, penalties and anything that `loss_fn` closes over. These are
    the derivatives of the minimum itself, by the implicit function theorem, so they do not depend
    on the start or the path. They are NaN unless the run has converged.

    Args:
        opt: The optimizer. It need not be initialised, unless you want options of `init`, such as
            `frozen`.
        loss_fn: A function `loss_fn(params, *args)` that returns a real scalar.
        params: The model to start from, unfiltered. It is first projected onto any constraint sets
            that the optimizer has.
        args: Further arguments of `loss_fn`, and of the constraints of `Constrained`.
        bounds: `{selector: (lower, upper)}`, where `None` means no bound on that side. The start
            must be within them.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. For a `LeastSquares`, pass `has_aux` to
            its constructor instead.
        max_steps: The maximum number of steps.
        gtol: Stop when no entry of the gradient is larger than this, apart from entries held at a
            bound.
        ftol: Stop when a step changes the loss by at most this fraction of it.
        xtol: Stop when a step moves no entry `x` by more than `xtol * (xtol + abs(x))`.
        callback: A function `callback(step, loss, params)` that is called on the host after each
            step. Steps are counted from 1.
        progress: Whether to show a progress bar.

    Example:
        ```python
        loss = eqopt.LeastSquares(lambda p, x, y: jnp.exp(p["rate"] * x) - y)
        x = jnp.arange(4.0)
        result = eqopt.minimize(eqopt.LevenbergMarquardt(), loss, {"rate": 0.0}, args=(x, 0.5**x))
        assert result.converged
        ```
    """
    _check_arguments(opt, loss_fn, callback, max_steps, gtol=gtol, ftol=ftol, xtol=xtol)
    args = as_arguments(args)
    has_aux = has_aux or returns_aux(loss_fn)
    opt = opt if is_initialised(opt) else opt.init(params, args=args)
    model, named = read_model(opt, params)
    layout = setup_of(opt).layout
    check_is_floating(model, layout)
    intervals = read_bounds(bounds, model, layout)
    start = {name: cast(jnp.asarray(named[name]), x.dtype) for name, x in layout.trainable.items()}
    frozen = {name: named[name] for name in layout.untrained}
    loss = UserLoss(loss_fn, args, has_aux, lambda params: layout.write(model, params))
    watcher = None if callback is None else Callback.of(callback, model)
    settings = _Settings(intervals, max_steps, Tolerances(gtol, ftol, xtol), watcher)

    with highest_precision():
        traced = _traced_loss(opt, loss, start)
        constraints = _traced_constraints(opt, loss, start)
        stripped = with_traced_constraints(opt)
        problem = Problem(traced, constraints, {}, frozen, stripped, model.structure)
        _check_bounds_are_possible(problem, intervals)
        result = _minimize(problem, start, settings, bool(progress))
        params = layout.write(model, result.params)
        aux = loss_fn(params, *args)[1] if has_aux else None

    if (callback is not None or progress) and not is_traced(result.loss):
        jax.block_until_ready(result.loss)
        jax.effects_barrier()
    opt = _with_constraints_of(opt, result.opt)
    return Result(params, opt, result.loss, result.steps, result.status, aux)


class _Settings(NamedTuple):
    intervals: dict[str, Interval]
    max_steps: Any
    tolerances: Tolerances
    callback: Callback | None


@jax.jit(static_argnums=3)
def _minimize(problem: Problem, start: Named, settings: _Settings, shows_progress: bool) -> Result:
    problem = dataclasses.replace(problem, box=as_box(settings.intervals, start))
    constant, constant_start, settings = lax.stop_gradient((problem, start, settings))

    def observe(is_new: Flag, run: Run) -> None:
        if settings.callback is not None:
            settings.callback(is_new, run)
        if shows_progress:
            show_progress(is_new, run, settings.max_steps)

    run = Loop(constant, settings.tolerances, settings.max_steps, constant_start).run(observe)
    if shows_progress:
        end_progress(run)

    # The loop has no derivative. Attach that of the minimum to what it found.
    constrained = constant.with_opt(run.opt).constrained_optimizer
    pair = None if constrained is None else constrained.multipliers
    multipliers = as_vector(pair, jax.eval_shape(as_vector, start).dtype)
    minimum = Minimum(run.point.params, run.point.value, multipliers)
    minimum = with_derivative(
        minimum, _with_final_counts(problem, run), start, has_converged(run.status)
    )
    pair = as_tree(minimum.multipliers, pair)
    opt = map_instances(run.opt, AbstractConstrained, lambda x: x.with_multipliers(pair))
    return Result(minimum.params, opt, minimum.value, run.steps, run.status)


def _with_final_counts(problem: Problem, run: Run) -> Problem:
    """The problem with the final step counts, so that its schedules have their final values.

    Its floating-point arrays stay the original ones, because only those carry derivatives.
    """

    def latest(first: Any, last: Any) -> Any:
        return first if eqx.is_inexact_array(first) else last

    return problem.with_opt(jax.tree.map(latest, problem.opt, run.opt))


def _traced_loss(opt: AbstractOptimizer, loss: UserLoss, start: Named) -> TracedLoss:
    users = having(opt, "residuals")
    if not users:
        return TracedLoss.of_value(loss, start)
    if not hasattr(loss.loss_fn, "residuals"):
        raise TypeError(
            f"{type(users[0]).__name__} works on residuals, so the loss must be an "
            "eqopt.LeastSquares(residual_fn)."
        )
    if loss.has_aux and not returns_aux(loss.loss_fn):
        raise TypeError("With has_aux=True, the loss must be a LeastSquares(..., has_aux=True).")
    return TracedLoss.of_residuals(loss, start)


def _traced_constraints(opt: AbstractOptimizer, loss: UserLoss, start: Named) -> Program | None:
    found = instances_in(opt, AbstractConstrained)
    if not found:
        return None
    if len(found) > 1:
        raise TypeError(
            "minimize takes only one Constrained. Make it the outermost optimizer, and give it all "
            "the constraints."
        )

    def pair(params: Named) -> tuple[PyTree, ...]:
        model = loss.as_model(params)
        functions = found[0].equal, found[0].at_most
        return tuple(None if f is None else f(model, *loss.args) for f in functions)

    return Program.trace(pair, start)


def _with_constraints_of(original: AbstractOptimizer, opt: Optimizer) -> Optimizer:
    """Undo `with_traced_constraints`."""
    found = instances_in(original, AbstractConstrained)
    if not found:
        return opt
    equal, at_most = found[0].equal, found[0].at_most
    return map_instances(opt, AbstractConstrained, lambda x: x.evolve(equal=equal, at_most=at_most))


def _check_bounds_are_possible(problem: Problem, intervals: dict[str, Interval]) -> None:
    if intervals and not problem.is_separable:
        raise TypeError(
            "bounds= cannot be combined with a ball or a simplex, since projecting onto one would "
            "leave the other. Give the set to Constrained as a constraint instead."
        )
    if intervals and (owners := having(problem.opt, "owns_weights")):
        raise TypeError(
            f"bounds= cannot be used with {type(owners[0]).__name__}, whose state would be wrong "
            "after the weights were clipped. Use another optimizer, such as LBFGS."
        )


def _check_arguments(
    opt: Any, loss_fn: Any, callback: Any, max_steps: Any, **tolerances: Any
) -> None:
    if not isinstance(opt, AbstractOptimizer):
        raise TypeError(f"The first argument, opt, must be an optimizer, not {show(opt)}.")
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function, not {show(loss_fn)}.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, not {show(callback)}.")
    for label, x in {"max_steps": max_steps, **tolerances}.items():
        if callable(x):
            raise TypeError(f"{label} must be a number, not {show(x)}.")
        is_count = label == "max_steps"
        Domain(at_least=0, integer=is_count, optional=not is_count).check(label, x)
