"""The compiled half of `fit`: find the best parameters, and then their covariance."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...._losses.least_squares import LeastSquares
from ...._math import Count, Flag, Named, Scalar, is_traced, safe_sqrt, select
from ...._math.bounds import Limits, clipped, widest
from ...._math.derivatives import VectorFunction, probe, value_and_jacobian
from ...._math.program import Program
from ...._math.vector import Matrix, Vector, as_tree, as_vector
from ...levenberg_marquardt import LevenbergMarquardt
from ..inputs import Interval, as_box
from ..minimize import minimize
from ..stopping import has_converged
from .covariance import Covariance, covariance_from_jacobian
from .data import Targets, numbers_per_point
from .robust import ROBUST_LOSSES, RobustLoss
from .unknowns import errors_by_name

_MAX_POINTS_OF_A_SMALL_FIT = 10_000
_QUICK_COMPILATION: dict[str, Any] = {}
if jax.__version_info__ < (0, 11):  # later versions have only the slower code generator
    _QUICK_COMPILATION = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FitProblem:
    """Everything that one fit depends on, as a PyTree.

    Attributes:
        model: The traced function from the free and the frozen parameters to the predictions.
        filled_model: The same with each NaN in `x` replaced, or `None` if there can be none.
        start: The initial values of the free parameters.
        frozen: The values of the other parameters.
        targets: The data.
        intervals: The bounds of the parameters that have any.
        robust: The name of the robust loss, if there is one.
    """

    model: Program
    filled_model: Program | None
    start: Named
    frozen: Named
    targets: Targets
    intervals: dict[str, Interval]
    robust: str | None = dataclasses.field(metadata={"static": True})


class Solution(NamedTuple):
    """The arrays of a `Fit`, with the parameters and their errors by name."""

    params: Named
    stderr: Named
    covariance: Matrix
    correlation: Matrix
    chi2: Scalar
    reduced_chi2: Scalar
    dof: Count
    omitted: Count
    status: Count
    factored_covariance: Covariance


def solve(problem: FitProblem) -> Solution:
    """A single small fit runs in a millisecond, so it is compiled with fewer optimizations."""
    is_small = problem.targets.y.size <= _MAX_POINTS_OF_A_SMALL_FIT
    # Only the outermost jit may choose how it is compiled. Under jit, a new array is traced too.
    is_outermost = not is_traced((problem, jnp.zeros(())))
    if is_small and is_outermost:
        return _quickly_compiled(problem)
    return _fully_compiled(problem)


def _solve(problem: FitProblem) -> Solution:
    # One vector in place of many scalars makes the program far quicker to compile.
    start, limits = as_vector(problem.start), _limits(problem)
    plain_residuals = _residual_function(problem)
    robust = None if problem.robust is None else ROBUST_LOSSES[problem.robust]
    if robust is None:
        run = _run(plain_residuals, start, limits)
    else:
        if not robust.is_convex:
            start = _better_start(lax.stop_gradient(problem), robust)
        run = _run(lambda x: robust.residuals(plain_residuals(x)), start, limits)

    residuals, jacobian = value_and_jacobian(plain_residuals, run.x)
    if robust is not None:
        jacobian = safe_sqrt(robust.curvature(residuals**2))[:, None] * jacobian
        residuals = robust.residuals(residuals)
    is_at_bound = jnp.zeros(run.x.size, bool)
    if limits is not None:
        is_at_bound = (run.x <= limits.lower) | (run.x >= limits.upper)
    covariance = covariance_from_jacobian(jacobian, is_at_bound)

    targets = problem.targets
    dof = residuals.size - targets.omitted * numbers_per_point(targets.y) - covariance.rank
    chi2 = residuals @ residuals
    if targets.y_scale is not None:
        covariance = covariance.scaled_by_scatter(safe_sqrt(chi2), dof)
        chi2 *= (targets.y_scale**2).astype(chi2.dtype)
    covariance = covariance.nan_unless(has_converged(run.status))

    return Solution(
        params=problem.frozen | as_tree(run.x, problem.start),
        stderr=errors_by_name(covariance.stderr, problem.start, problem.frozen),
        covariance=covariance.matrix,
        correlation=covariance.correlation,
        chi2=chi2,
        reduced_chi2=jnp.where(dof > 0, chi2 / jnp.maximum(dof, 1).astype(chi2.dtype), jnp.nan),
        dof=dof,
        omitted=targets.omitted,
        status=run.status,
        factored_covariance=covariance,
    )


_fully_compiled = jax.jit(_solve)
_quickly_compiled = jax.jit(_solve, compiler_options=_QUICK_COMPILATION)


class _Run(NamedTuple):
    x: Vector
    loss: Scalar
    status: Count


def _run(residuals: VectorFunction, start: Vector, limits: Limits | None) -> _Run:
    """Minimise the sum of the squared residuals by Levenberg-Marquardt."""
    units = _safe_units(start)
    bounds = None
    if limits is not None:
        bounds = {"params": (limits.lower / units, limits.upper / units)}
    loss = LeastSquares(lambda x: residuals(x * units))
    result = minimize(LevenbergMarquardt(), loss, start / units, bounds=bounds)
    return _Run(result.params * units, result.loss, result.status)


class _Stage(NamedTuple):
    uses_soft_l1: Flag
    continues: Flag  # it starts where the previous stage ended


def _better_start(problem: FitProblem, loss: RobustLoss) -> Vector:
    """The user's start or the result of a soft L1 fit, whichever leads to the lower `loss`.

    From a rough start, a loss that is not convex can take good points for outliers, and end in a
    poor local minimum. Soft L1 does not, but a cluster of outliers can lead it astray.
    """
    start, limits = as_vector(problem.start), _limits(problem)
    plain_residuals = _residual_function(problem)

    def run_stage(previous_end: Vector, stage: _Stage) -> tuple[Vector, _Run]:
        def residuals(x: Vector) -> Vector:
            plain = plain_residuals(x)
            soft_l1 = ROBUST_LOSSES["soft_l1"].residuals(plain)
            return jnp.where(stage.uses_soft_l1, soft_l1, loss.residuals(plain))

        run = _run(residuals, jnp.where(stage.continues, previous_end, start), limits)
        return run.x, run

    # The three runs share a loop, so that the solver is compiled only once for them.
    stages = _Stage(
        uses_soft_l1=jnp.array([False, True, False]), continues=jnp.array([False, False, True])
    )
    _, runs = lax.scan(run_stage, start, stages)
    _, soft_l1_end, _ = runs.x
    direct_loss, _, indirect_loss = runs.loss
    direct_converged, _, indirect_converged = has_converged(runs.status)

    margin = jnp.finfo(start.dtype).eps ** 0.5  # two equal minima should not be told apart
    is_lower = indirect_loss < (1 - margin) * direct_loss
    return jnp.where(indirect_converged & (is_lower | ~direct_converged), soft_l1_end, start)


def _residual_function(problem: FitProblem) -> VectorFunction:
    """The residuals before any robust loss, with 0 for each point that is left out."""
    model, targets = usable_model(problem), problem.targets

    def residuals(x: Vector) -> Vector:
        prediction = model(as_tree(x, problem.start), problem.frozen)
        with jax.numpy_dtype_promotion("standard"):
            scaled = (prediction - targets.y) / targets.divisor
            return as_vector(jnp.where(targets.is_kept, scaled, 0), x.dtype)

    return residuals


def usable_model(problem: FitProblem) -> Program:
    """`filled_model`, unless replacing the NaN in `x` changes the prediction of a kept point."""
    model, filled = problem.model, problem.filled_model
    if filled is None or filled.code != model.code:
        return model
    start = as_vector(problem.start)
    # Parameters that are 0, or equal to each other, could hide the change.
    generic = jnp.where(start == 0, 1, start) * (1 + probe(0, start) / 100)

    def kept_predictions(program: Program) -> Vector:
        prediction = program(as_tree(generic, problem.start), problem.frozen)
        return as_vector(jnp.where(problem.targets.is_kept, prediction, 0), start.dtype)

    given, changed = kept_predictions(model), kept_predictions(filled)
    tolerance = jnp.finfo(given.dtype).eps ** 0.75 * jnp.max(abs(changed))
    is_harmless = jnp.all(abs(given - changed) <= tolerance)
    return Program(select(is_harmless, filled.constants, model.constants), model.code)


def _limits(problem: FitProblem) -> Limits | None:
    """The bounds as two vectors, in the order of the start and not in that of a sorted dict."""
    if not problem.intervals:
        return None
    box = as_box(problem.intervals, problem.start)

    def in_order(unbounded: Named) -> Vector:
        bounded = clipped(unbounded, box)
        return as_vector([bounded[name] for name in problem.start])

    lowest, highest = widest(problem.start)
    return Limits(in_order(lowest), in_order(highest))


def _safe_units(start: Vector) -> Vector:
    """1, or a power of 2 for a parameter whose square could overflow or underflow."""
    _, exponents = jnp.frexp(lax.stop_gradient(start))
    is_extreme = abs(exponents) > jnp.finfo(start.dtype).maxexp // 4
    return jnp.ldexp(jnp.ones_like(start), jnp.where(is_extreme, exponents - 1, 0))
