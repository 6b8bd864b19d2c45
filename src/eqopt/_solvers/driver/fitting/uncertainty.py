"""The errors of the parameters at the minimum of any loss."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ...._math import Named, Tree, is_traced, norm, show
from ...._math.derivatives import gradient_of, highest_precision
from ...._math.vector import Matrix, Vector, as_tree, as_vector
from ...._model.selectors import Selector
from ...residuals import Residuals
from ..loss import TracedLoss, UserLoss, as_arguments, returns_aux
from .covariance import covariance_from_hessian, covariance_from_jacobian
from .refinement import QuadraticModel, is_minimum_near, refined
from .unknowns import Unknowns, entry_names, errors_by_name


class Uncertainty(eqx.Module, Generic[Tree]):
    """What `uncertainty` returns.

    Attributes:
        stderr: The standard errors, shaped like the parameters. The error is 0 for a frozen
            parameter, and inf for one that the loss does not determine. For a complex parameter it
            holds the errors of the real and imaginary parts.
        covariance: The covariance matrix, in the order of `names`.
        correlation: The correlation matrix, in the same order.
        names: A name for each number that is not frozen, such as `"rate"` or `"w[0, 1]"`.
    """

    stderr: Tree
    covariance: Float[Array, "n n"]
    correlation: Float[Array, "n n"]
    names: tuple[str, ...] = eqx.field(static=True)


def uncertainty(
    loss_fn: Callable[..., Any], params: Tree, *, args: Sequence[Any] = (), frozen: Selector = None
) -> Uncertainty[Tree]:
    """The standard errors and the covariance of the parameters at a minimum of `loss_fn`.

    For a `LeastSquares`, all residuals are taken to have the same unknown variance, which is
    estimated from their sum of squares. Any other loss is taken as a negative log-likelihood, so
    the covariance is the inverse of its Hessian. It works under jit and `vmap`, and can be
    differentiated.

    The parameters need not be exactly at the minimum. Each may be off by up to its standard error,
    or be rounded to three digits. A few Newton steps then find the exact minimum, and the errors
    are computed there.

    Args:
        loss_fn: The loss, as for `minimize`.
        params: Its minimum, such as `minimize(...).params`.
        args: Further arguments of `loss_fn`.
        frozen: A selector for the parameters that were not fitted, or that ended at a bound.

    Raises:
        ValueError: `params` is not that close to a minimum, or the loss is not finite there. Under
            jit or `vmap`, the errors are NaN instead.

    Example:
        ```python
        counts = jnp.array([3.0, 5, 4, 4])
        poisson = lambda rate: jnp.sum(rate - counts * jnp.log(rate))
        assert abs(eqopt.uncertainty(poisson, 4.0).stderr - 1) < 1e-5
        ```
    """
    if not callable(loss_fn):
        raise TypeError(f"The first argument, loss_fn, must be a function, not {show(loss_fn)}.")
    unknowns = Unknowns(params, frozen)
    loss = UserLoss(loss_fn, as_arguments(args), returns_aux(loss_fn), unknowns.as_model)
    with highest_precision():
        if hasattr(loss_fn, "residuals"):
            traced = TracedLoss.of_residuals(loss, unknowns.free)
        else:
            traced = TracedLoss.of_value(loss, unknowns.free)
        stderr, covariance, correlation = _errors(traced, unknowns.free, unknowns.frozen)

    if not is_traced(covariance) and np.isnan(np.diag(covariance)).any():
        raise ValueError(
            "params is not a minimum of the loss: the loss slopes or curves downward there, or is "
            "not finite. Pass the params of a run of minimize that converged on this same loss. "
            "If a parameter ended at a bound, select it with frozen=."
        )
    names = entry_names(unknowns.free)
    return Uncertainty(unknowns.as_model(stderr), covariance, correlation, names)


@jax.jit
def _errors(loss: TracedLoss, free: Named, frozen: Named) -> tuple[Named, Matrix, Matrix]:
    model_at = _model_of_residuals if loss.terms else _model_of_likelihood
    given = as_vector(free)
    # A loop has no reverse-mode derivative, so the minimum takes that of the given parameters.
    constant_loss, constant_given = lax.stop_gradient((loss, given))
    minimum = refined(functools.partial(model_at, constant_loss, free), constant_given)
    model = model_at(loss, free, minimum + (given - constant_given))

    eps = max(float(jnp.finfo(x.dtype).eps) for x in free.values())
    covariance = model.covariance.nan_unless(is_minimum_near(given, model, eps))
    stderr = errors_by_name(covariance.stderr, free, frozen)
    return stderr, covariance.matrix, covariance.correlation


def _model_of_residuals(loss: TracedLoss, like: Named, x: Vector) -> QuadraticModel:
    residuals, jacobian = Residuals(loss.terms, like).with_jacobian(x)
    covariance = covariance_from_jacobian(jacobian, is_at_bound=jnp.zeros(x.size, bool))
    covariance = covariance.scaled_by_scatter(norm(residuals)[0], residuals.size - covariance.rank)
    return QuadraticModel(x, covariance, residuals @ (jacobian * covariance.units[None]))


def _model_of_likelihood(loss: TracedLoss, like: Named, x: Vector) -> QuadraticModel:
    gradient_at = gradient_of(lambda x: loss(as_tree(x, like)), x)
    covariance = covariance_from_hessian(gradient_at, x)
    return QuadraticModel(x, covariance, gradient_at(x) * covariance.units)
