"""Fit a curve to data, with the errors of its parameters."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from ...._math import Named, Tree, is_numeric, is_traced, show
from ...._math.derivatives import highest_precision, value_and_jacobian
from ...._math.program import Program, Same
from ...._math.vector import Vector, as_tree, as_vector
from ...._model.selectors import Selector
from ...._protocol.habits import answering
from .. import scipy_habits
from ..inputs import BoundsLike, read_bounds
from ..stopping import Status
from .data import as_targets, numbers_per_point, predicted, read_data, without_missing_inputs
from .precision import check_precision
from .result import Curve, Fit
from .robust import ROBUST_LOSSES
from .solving import FitProblem, solve, usable_model
from .unknowns import Unknowns, entry_names


@answering(scipy_habits.FIT)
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
    """Fit `f(params, x)` to `y` by least squares, and compute the parameters' standard errors.

    This is the counterpart of SciPy's `curve_fit`, and uses Levenberg-Marquardt. Later calls with
    the same model and shapes reuse the compiled code. It works under jit and `vmap`, and its
    results can be differentiated with respect to the data and to anything that `f` closes over.
    Under jit or `vmap`, an invalid value gives the status `NONFINITE` instead of an error.

    Args:
        f: The model. It returns an array with the shape of `y`.
        start: The initial guess, as any PyTree or module. All its floats are fitted. Integers are
            fitted as floats too, except for those inside a module, which stay as they are.
        x: The model's input, as any PyTree. Lists of numbers and pandas columns become arrays, and
            a DataFrame becomes a dict of arrays. NumPy arrays of integers become floats, unless `f`
            needs integers.
        y: The real or complex data. Points whose `y` is NaN are left out.
        sigma: The standard deviation of `y`, as one number or one for each point. With it, the
            errors are absolute. Without it, they are scaled so that the reduced chi-square would
            be 1.
        bounds: `{selector: (lower, upper)}`, where `None` means no bound on that side.
        frozen: A selector for the parameters that keep their initial values.
        robust: A loss that gives outliers less weight, as in SciPy's `least_squares`. A point
            starts to count as an outlier when its residual exceeds `sigma`, or 1 without `sigma`.

    Raises:
        ValueError: The prediction and `y` differ in shape, `sigma` is not positive, there are
            fewer points than parameters, the start is outside its bounds, the model is not
            finite at the start, or float32 is too coarse for the data.

    Example:
        ```python
        t, y = jnp.arange(4.0), jnp.array([2.0, 1.1, 0.5, 0.2])
        decay = lambda p, t: p["height"] * jnp.exp(-p["rate"] * t)
        result = eqopt.fit(decay, {"height": 1, "rate": 1}, t, y, sigma=0.1)
        assert result.converged and result.stderr["rate"] < 0.1
        ```
    """
    if not callable(f):
        raise TypeError(f"The first argument, f, must be a function, not {show(f)}.")
    if robust is not None and robust not in ROBUST_LOSSES:
        raise ValueError(f"robust must be None or one of {list(ROBUST_LOSSES)}, not {robust!r}.")
    unknowns = Unknowns(start, frozen)
    data = read_data(x, y, sigma)
    intervals = read_bounds(bounds, unknowns.model, unknowns.layout)
    names = entry_names(unknowns.free)
    _check_enough_points(data.y, len(names))

    def traced_at(x: PyTree) -> Program:
        def predict(free: Named, frozen: Named) -> Array:
            try:
                prediction = predicted(f, unknowns.as_model(free | frozen), x)
            except Exception as error:
                error.add_note(f"fit was calling the model. {scipy_habits.FIT_ORDER}")
                raise
            return _checked_prediction(prediction, data.y)

        return Program.trace(predict, unknowns.free, unknowns.frozen)

    with highest_precision():
        model = traced_at(data.x)
        check_precision(data, model.constants)
        filled_x = without_missing_inputs(data.x, data.y)
        problem = FitProblem(
            model=model,
            filled_model=None if filled_x is data.x else traced_at(filled_x),
            start=unknowns.free,
            frozen=unknowns.frozen,
            targets=as_targets(data, is_robust=robust is not None),
            intervals=intervals,
            robust=robust,
        )
        solution = solve(problem)
    if not is_traced(solution.status) and int(solution.status) == Status.NONFINITE:
        _check_start(problem, names)

    return Fit(
        params=unknowns.as_model(solution.params),
        stderr=unknowns.as_model(solution.stderr),
        covariance=solution.covariance,
        correlation=solution.correlation,
        names=names,
        chi2=solution.chi2,
        reduced_chi2=solution.reduced_chi2,
        dof=solution.dof,
        omitted=solution.omitted,
        status=solution.status,
        _data=data,
        _factored_covariance=solution.factored_covariance,
        _curve=Curve(Same(f), unknowns.layout, robust),
    )


def _checked_prediction(prediction: Any, y: Array) -> Array:
    holds_numbers = all(map(is_numeric, jax.tree.leaves(prediction)))
    if not holds_numbers or isinstance(prediction, dict | None):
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
    if points * numbers_per_point(y) < unknowns:
        raise ValueError(
            f"There are fewer points than parameters: {points} to determine {unknowns}. Add data, "
            f"or hold some parameters fixed with frozen=. {scipy_habits.FIT_ORDER}"
        )


def _check_start(problem: FitProblem, names: tuple[str, ...]) -> None:
    """After a run that ended on inf or NaN, raise an error if the start was the cause."""
    is_kept = problem.targets.is_kept
    model = usable_model(problem)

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
        name = names[int(np.argmin(is_finite))]
        raise ValueError(
            f"The derivative of the model with respect to {name} is not finite at the start. Move "
            "the start away from any point where the model divides by 0 or takes the root of 0."
        )
