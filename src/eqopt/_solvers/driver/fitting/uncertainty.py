"""The errors of the parameters at the minimum of any loss."""

from collections.abc import Callable, Sequence
from typing import Any, Generic

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...._math import Named, Tree, is_traced, norm, show, widened
from ...._math.derivatives import gradient_of, has_forward_mode, highest_precision
from ...._math.vector import Matrix, as_tree, as_vector
from ...._model.selectors import Selector
from ...residuals import Residuals
from ..loss import LossOfModel, TracedLoss
from .covariance import Spread, entry_names, spread_of_likelihood, spread_of_residuals
from .unknowns import Unknowns


class Uncertainty(eqx.Module, Generic[Tree]):
    """What `uncertainty` returns.

    Attributes:
        stderr: The standard errors, shaped like the parameters. A frozen parameter has 0, and one
            that the loss cannot determine has inf. For a complex parameter it holds the errors of
            the real and imaginary parts.
        covariance: In the order of `names`.
        correlation: In the same order.
        names: One for each number that is not frozen, such as `"rate"` or `"w[0, 1]"`.
    """

    stderr: Tree
    covariance: Float[Array, "n n"]
    correlation: Float[Array, "n n"]
    names: tuple[str, ...] = eqx.field(static=True)


def uncertainty(
    loss_fn: Callable[..., Any], params: Tree, *, args: Sequence[Any] = (), frozen: Selector = None
) -> Uncertainty[Tree]:
    """The standard errors and the covariance of `params`, which must minimise `loss_fn`.

    For a `LeastSquares`, the residuals are taken to share one unknown variance, which their sum of
    squares estimates. Any other loss is taken as a negative log-likelihood, so the covariance is
    the inverse of its Hessian. It works under jit and `vmap`, and has derivatives.

    Args:
        loss_fn: The loss, as for `minimize`.
        params: Its minimum, such as `minimize(...).params`.
        args: Passed on to `loss_fn`.
        frozen: A selector for parameters that were not fitted.

    Raises:
        ValueError: The loss curves downward at `params`, or is not finite. Under jit, the errors
            are then NaN.

    Example:
        ```python
        counts = jnp.array([3.0, 5, 4, 4])
        poisson = lambda rate: jnp.sum(rate - counts * jnp.log(rate))
        assert abs(eqopt.uncertainty(poisson, 4.0).stderr - 1) < 1e-5
        ```
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn comes first and must be a function, not {show(loss_fn)}.")
    args = args if isinstance(args, tuple | list) else (args,)
    unknowns = Unknowns(params, frozen)
    has_aux = getattr(loss_fn, "has_aux", False) is True
    loss = LossOfModel(loss_fn, args, has_aux, unknowns.as_model)
    with highest_precision():
        if hasattr(loss_fn, "residuals"):
            traced = TracedLoss.of_residuals(loss, unknowns.free)
        else:
            traced = TracedLoss.of_value(loss, unknowns.free)
        stderr, covariance, correlation = _errors(traced, unknowns.free, unknowns.frozen)

    if not is_traced(covariance) and np.isnan(np.diag(covariance)).any():
        raise ValueError(
            "params is not a minimum: the loss curves downward there, or is not finite. Pass the "
            "params of a run of minimize that has converged, and freeze any that are at a bound."
        )
    names = entry_names(unknowns.free)
    return Uncertainty(unknowns.as_model(stderr), covariance, correlation, names)


@jax.jit
def _errors(loss: TracedLoss, free: Named, frozen: Named) -> tuple[Named, Matrix, Matrix]:
    spread = _of_residuals(loss, free) if loss.terms else _of_likelihood(loss, free)
    stderr = as_tree(spread.stderr, jax.tree.map(widened, free))
    return jax.tree.map(jnp.zeros_like, frozen) | stderr, spread.covariance, spread.correlation


def _of_residuals(loss: TracedLoss, params: Named) -> Spread:
    x = as_vector(params)
    residuals, jacobian = Residuals(loss.terms, params).with_jacobian(x)
    spread = spread_of_residuals(jacobian, jnp.zeros(x.size, bool))
    return spread.scaled_by_scatter(norm(residuals)[0], residuals.size - spread.rank)


def _of_likelihood(loss: TracedLoss, params: Named) -> Spread:
    x = as_vector(params)
    gradient = gradient_of(lambda x: loss(as_tree(x, params)), x)
    if has_forward_mode(gradient, x):
        return spread_of_likelihood(jax.linearize(gradient, x)[1], x)
    _, pullback = jax.vjp(gradient, x)
    return spread_of_likelihood(lambda v: pullback(v)[0], x)
