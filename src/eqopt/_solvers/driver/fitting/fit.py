"""Fit a curve to data, with the errors of its parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from ...._losses.least_squares import LeastSquares
from ...._math import (
    Count,
    Named,
    Scalar,
    Tree,
    dtype_of,
    is_numeric,
    is_traced,
    safe_sqrt,
    select,
    show,
    widened,
    working_dtype,
)
from ...._math.bounds import Limits, clipped, widest
from ...._math.derivatives import highest_precision, probe, value_and_jacobian
from ...._math.program import Program, Same
from ...._math.vector import Matrix, Vector, as_tree, as_vector
from ...._model.selectors import Selector
from ...levenberg_marquardt import LevenbergMarquardt
from ..inputs import BoundsLike, Limit, as_box, read_bounds
from ..minimize import minimize
from ..stopping import Status
from .covariance import Spread, entry_names, spread_of_residuals
from .data import Data, predicted, read_data, without_missing_inputs
from .precision import check_precision
from .result import Curve, Fit
from .robust import ROBUST_LOSSES
from .unknowns import Unknowns

_MOST_POINTS_OF_A_SMALL_FIT = 10_000
_QUICK_COMPILATION: dict[str, Any] = {}
if jax.__version_info__ < (0, 11):  # later versions have only the slower code generator
    _QUICK_COMPILATION = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}


def fit(
    f: Callable[[Tree, Any], ArrayLike],
    start: Tree,
    x: PyTree,
    y: Any,
    *,
    sigma: Any = None,
    bounds: BoundsLike = None,
    frozen: Selector = None,
    robust: Literal["huber", "soft_l1", "cauchy"] | None = None,
) -> Fit[Tree]:
    """Fit `f(params, x)` to `y` by Levenberg-Marquardt, and work out the parameters' errors.

    It compiles once for each computation. It works under jit and `vmap`, and its results have
    derivatives with respect to the data and to all that `f` closes over. An invalid value that is
    traced cannot raise an error, and gives the status `NONFINITE` instead.

    Args:
        f: The model. It returns an array with the shape of `y`.
        start: The first guess, as any PyTree or module. Its floats are fitted, and so are its
            integers outside modules.
        x: Any PyTree. Lists of numbers and pandas columns become arrays, and a DataFrame a dict
            of them. NumPy's integers become floats, unless `f` needs integers.
        y: The real or complex data. Points whose `y` is NaN are left out.
        sigma: The standard deviation of all points, or of each. With it, the errors are absolute.
            Without it, they are scaled by the reduced chi-square.
        bounds: `{selector: (lower, upper)}`, with `None` for an open side.
        frozen: A selector for the parameters to keep as they are.
        robust: A loss that gives outliers less weight, as in SciPy's `least_squares`. It acts on
            the residuals in units of `sigma`.

    Raises:
        ValueError: The prediction and `y` differ in shape, `sigma` is not positive, there are
            fewer points than parameters, the start is outside its bounds, the model is not
            finite at the start, or float32 cannot hold the data.

    Example:
        ```python
        t, y = jnp.arange(4.0), jnp.array([2.0, 1.1, 0.5, 0.2])
        decay = lambda p, t: p["height"] * jnp.exp(-p["rate"] * t)
        result = eqopt.fit(decay, {"height": 1, "rate": 1}, t, y, sigma=0.1)
        assert result.converged and result.stderr["rate"] < 0.1
        ```
    """
    if not callable(f):
        raise TypeError(f"f comes first and must be a function, not {show(f)}.")
    if robust is not None and robust not in ROBUST_LOSSES:
        raise ValueError(f"robust must be None or one of {list(ROBUST_LOSSES)}, not {robust!r}.")
    unknowns = Unknowns(start, frozen)
    data = read_data(x, y, sigma)
    limits = read_bounds(bounds, unknowns.model, unknowns.layout)
    names = entry_names(unknowns.free)
    _check_enough_points(data.y, len(names))

    def traced_at(x: PyTree) -> Program:
        def predict(free: Named, frozen: Named) -> Array:
            return _checked_prediction(predicted(f, unknowns.as_model(free | frozen), x), data.y)

        return Program.trace(predict, unknowns.free, unknowns.frozen)

    with highest_precision():
        model = traced_at(data.x)
        check_precision(data, model.constants)
        inputs = without_missing_inputs(data.x, data.y)
        filled = None if inputs is data.x else traced_at(inputs)
        targets = _targets(data, robust)
        problem = _Problem(model, filled, unknowns.free, unknowns.frozen, targets, limits, robust)
        found = _compiled_for(problem)(problem)
    if not is_traced(found.status) and int(found.status) == Status.NONFINITE:
        _check_start(problem, names)

    return Fit(
        params=unknowns.as_model(found.params),
        stderr=unknowns.as_model(found.stderr),
        covariance=found.covariance,
        correlation=found.correlation,
        names=names,
        chi2=found.chi2,
        reduced_chi2=found.reduced_chi2,
        dof=found.dof,
        omitted=found.omitted,
        status=found.status,
        _data=Data(data.x, data.y, data.sigma),
        _spread=found.spread,
        _curve=Curve(Same(f), unknowns.layout, robust),
    )


class _Targets(NamedTuple):
    """The data, ready for residuals."""

    y: Array
    is_kept: Array
    divisor: Array  # of the residuals
    omitted: Count
    size: Scalar | None  # the divisor, if no sigma was given


def _targets(data: Data, robust: str | None) -> _Targets:
    xp: Any = jnp if is_traced((data.y, data.sigma)) else np  # NumPy needs no compilation
    is_kept = ~xp.isnan(data.y)
    y = xp.where(is_kept, data.y, 0).astype(working_dtype(dtype_of(data.y)))
    omitted = xp.sum(~is_kept, dtype=np.int32)
    if data.sigma is not None:
        is_valid = (data.sigma > 0) & (data.sigma < np.inf)
        sigma = xp.where(is_valid, data.sigma, np.nan).astype(y.real.dtype)
        divisor = xp.where(is_kept, xp.broadcast_to(sigma, y.shape), 1)
        return _Targets(y, is_kept, divisor, omitted, size=None)
    # The squares of data in physical units may be beyond the range of float32.
    size = xp.max(abs(y))
    size = xp.where((size > 0) & (robust is None), size, 1)
    if xp is jnp:
        size = jax.lax.stop_gradient(size)
    return _Targets(y, is_kept, size, omitted, size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Problem:
    model: Program
    filled: Program | None  # the model, with stand-ins for any NaN in x
    start: Named
    frozen: Named
    targets: _Targets
    limits: dict[str, Limit]
    robust: str | None = dataclasses.field(metadata={"static": True})


class _Found(NamedTuple):
    params: Named
    stderr: Named
    covariance: Matrix
    correlation: Matrix
    chi2: Scalar
    reduced_chi2: Scalar
    dof: Count
    omitted: Count
    status: Count
    spread: Spread


def _compiled_for(problem: _Problem) -> Callable[[_Problem], _Found]:
    """A lone small fit runs in a millisecond, so its first call is nearly all compilation."""
    is_small = problem.targets.y.size <= _MOST_POINTS_OF_A_SMALL_FIT
    # Only the outermost jit may choose how it is compiled.
    is_outermost = not is_traced((problem, jnp.zeros(())))
    return _quickly_compiled if is_small and is_outermost else _fully_compiled


def _fitted(problem: _Problem) -> _Found:
    # One vector in place of many scalars makes the program far quicker to compile.
    start = as_vector(problem.start)
    y, is_kept, divisor, omitted, size = problem.targets
    model = _safest_model(problem)

    def plain_residuals(x: Vector) -> Vector:
        prediction = model(as_tree(x, problem.start), problem.frozen)
        with jax.numpy_dtype_promotion("standard"):
            return as_vector(jnp.where(is_kept, (prediction - y) / divisor, 0), x.dtype)

    def residuals(x: Vector) -> Vector:
        if problem.robust is None:
            return plain_residuals(x)
        return ROBUST_LOSSES[problem.robust].residuals(plain_residuals(x))

    lower, upper = _limits_as_vectors(problem)
    units = _units(start)
    bounds = {"params": (lower / units, upper / units)} if problem.limits else None
    loss = LeastSquares(lambda x: residuals(x * units))
    result = minimize(LevenbergMarquardt(), loss, start / units, bounds=bounds)
    x = result.params * units

    final, jacobian = value_and_jacobian(plain_residuals, x)
    if problem.robust is not None:
        loss = ROBUST_LOSSES[problem.robust]
        jacobian = safe_sqrt(loss.curvature(final**2))[:, None] * jacobian
        final = loss.residuals(final)
    spread = spread_of_residuals(jacobian, is_held=(x <= lower) | (x >= upper))

    dof = final.size - omitted * _parts(y) - spread.rank
    chi2 = final @ final
    if size is not None:
        spread = spread.scaled_by_scatter(safe_sqrt(chi2), dof)
        chi2 *= (size**2).astype(chi2.dtype)
    spread = spread.only_if(result.converged)

    stderr = as_tree(spread.stderr, jax.tree.map(widened, problem.start))
    return _Found(
        params=problem.frozen | as_tree(x, problem.start),
        stderr=jax.tree.map(jnp.zeros_like, problem.frozen) | stderr,
        covariance=spread.covariance,
        correlation=spread.correlation,
        chi2=chi2,
        reduced_chi2=jnp.where(dof > 0, chi2 / jnp.maximum(dof, 1).astype(chi2.dtype), jnp.nan),
        dof=dof,
        omitted=omitted,
        status=result.status,
        spread=spread,
    )


_fully_compiled = jax.jit(_fitted)
_quickly_compiled = jax.jit(_fitted, compiler_options=_QUICK_COMPILATION)


def _safest_model(problem: _Problem) -> Program:
    """The one with stand-ins for the NaN in x, unless they affect a point that is kept."""
    model, filled = problem.model, problem.filled
    if filled is None or filled.code != model.code:
        return model
    start = as_vector(problem.start)
    # Parameters that are 0, or equal to each other, could hide the effect.
    generic = jnp.where(start == 0, 1, start) * (1 + probe(0, start) / 100)

    def kept_predictions(program: Program) -> Array:
        prediction = program(as_tree(generic, problem.start), problem.frozen)
        return as_vector(jnp.where(problem.targets.is_kept, prediction, 0), start.dtype)

    given, changed = kept_predictions(model), kept_predictions(filled)
    tolerance = jnp.finfo(given.dtype).eps ** 0.75 * jnp.max(abs(changed))
    is_harmless = jnp.all(abs(given - changed) <= tolerance)
    return Program(select(is_harmless, filled.constants, model.constants), model.code)


def _limits_as_vectors(problem: _Problem) -> Limits:
    box = as_box(problem.limits, problem.start)
    ends = (clipped(end, box) for end in widest(problem.start))
    return Limits(*(as_vector([end[name] for name in problem.start]) for end in ends))


def _units(start: Vector) -> Vector:
    """1, or a power of 2 for a parameter whose square would come near the ends of the dtype."""
    _, exponents = jnp.frexp(jax.lax.stop_gradient(start))
    is_extreme = abs(exponents) > jnp.finfo(start.dtype).maxexp // 4
    return jnp.ldexp(jnp.ones_like(start), jnp.where(is_extreme, exponents - 1, 0))


def _parts(y: Array) -> int:
    return 2 if jnp.iscomplexobj(y) else 1


def _checked_prediction(prediction: Any, y: Array) -> Array:
    if not all(map(is_numeric, jax.tree.leaves(prediction))) or isinstance(prediction, dict | None):
        raise TypeError(f"f must return an array with the shape of y, not {show(prediction)}.")
    prediction = jnp.asarray(prediction)
    if prediction.shape != y.shape:
        raise ValueError(
            f"f returns the shape {prediction.shape}, but y has the shape {y.shape}. They must be "
            "equal, since broadcasting could compare each prediction with other points."
        )
    if jnp.iscomplexobj(prediction) and not jnp.iscomplexobj(y):
        raise TypeError("f returns complex values, but y is real. Return .real, or make y complex.")
    return prediction


def _check_enough_points(y: Array, unknowns: int) -> None:
    points = y.size if is_traced(y) else int(np.sum(~np.isnan(y)))
    if points * _parts(y) < unknowns:
        raise ValueError(
            f"There are fewer points than parameters: {points} to determine {unknowns}. Add data, "
            "or fix some parameters with frozen=."
        )


def _check_start(problem: _Problem, names: tuple[str, ...]) -> None:
    """Raise if it was the start that ended the run."""
    is_kept = problem.targets.is_kept
    model = _safest_model(problem)

    def predictions(x: Vector) -> Vector:
        return as_vector(model(as_tree(x, problem.start), problem.frozen)[is_kept])

    values, jacobian = value_and_jacobian(predictions, as_vector(problem.start))
    if not np.isfinite(values).all():
        raise ValueError(
            f"The model is not finite at the start, in {np.sum(~np.isfinite(values))} of "
            f"{values.size} values. Check the start, and look for NaN in x."
        )
    is_finite = np.isfinite(jacobian).all(axis=0)
    if not is_finite.all():
        raise ValueError(
            f"The derivative of the model by {names[int(np.argmin(is_finite))]} is not finite at "
            "the start. Move the start away from where the model has a pole or a root of 0."
        )
