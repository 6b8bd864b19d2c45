"""Levenberg-Marquardt with geodesic acceleration."""

from dataclasses import KW_ONLY
from typing import NoReturn, Self, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._base import AbstractTreeRule, Context, Hyper, Leaf, hyper, tracked
from .._math import Flag, Named, Scalar, Tensor, bounds, select
from .._math.vector import Vector, as_tree, as_vector
from .residuals import Residuals
from .searches.geodesic import GeodesicSearch
from .searches.linear_model import History, can_store_jacobian, dense_model, matrix_free_model
from .solver import AbstractSolver, Evaluation


class LevenbergMarquardtState(TypedDict):
    column_norm: Tensor  # the largest norm so far of each entry's column of the Jacobian
    last_grad: Tensor  # the gradient where the last step began


class LevenbergMarquardt(AbstractSolver, AbstractTreeRule[LevenbergMarquardtState]):
    r"""Levenberg-Marquardt with geodesic acceleration, for a `LeastSquares` loss.

    With $J$ the Jacobian of the residuals $r$, and $r_{vv}$ their second derivative along $v$:

    $$v = -(J^\top J + \lambda D^2)^{-1} J^\top r, \qquad
    a = -(J^\top J + \lambda D^2)^{-1} J^\top r_{vv}, \qquad
    \theta \leftarrow \theta + v + a / 2$$

    The damping $\lambda$ keeps $|D v|$ within a trust radius. Each step shrinks that radius until a
    trial lowers the loss, and adapts it to how well the linear model predicted the decrease. If
    $\lambda$ is 0, the length of $v$ is corrected for the true curvature of the loss along it. A
    trial that achieves less than 3/4 of the predicted decrease is corrected once more, using the
    residuals that it found.

    The diagonal matrix $D$ damps all parameters equally, unless the columns of $J$ have very
    different norms. Once progress stops, $D$ is set to those norms, so that poorly scaled
    parameters cannot hide a descent direction.

    The Jacobian is computed in forward or reverse mode, depending on its shape and on which modes
    the residuals support. For `LeastSquares.pointwise` it is computed point by point. Without
    forward mode, $a$ is 0. If the Jacobian would have over $10^8$ entries, or its SVD would take
    over $3 \cdot 10^{11}$ operations, it is never built. Conjugate gradients then find $v$ from
    Jacobian-vector products, $D$ always follows the column norms, and $v$ is the whole step.

    Use `descend` in place of `step`. The residuals and their number may change between steps.
    Within `Projected`, it takes a `Box` or `NonNegative` as bounds. You cannot differentiate
    through a step, but you can differentiate `minimize`.

    `metrics()` adds the next `radius`, and the last step's `search_trials` and `search_failed`.
    A failed step leaves the parameters exactly unchanged. After two in a row, no more progress can
    be made.

    Moré, [The Levenberg-Marquardt algorithm: implementation and
    theory](https://doi.org/10.1007/BFb0067700), 1978. Transtrum and Sethna, [Improvements to
    the Levenberg-Marquardt algorithm for nonlinear least-squares
    minimization](https://arxiv.org/abs/1201.5885), 2012.

    Attributes:
        max_steps: The maximum number of trials in one step.
        max_acceleration: A trial is rejected if $2 |D a| / |D v|$ is larger.

    Example:
        ```python
        x, params = jnp.arange(4.0), {"rate": jnp.zeros(())}
        loss = eqopt.LeastSquares(lambda p, y: jnp.exp(p["rate"] * x) - y)
        opt = eqopt.LevenbergMarquardt().init(params)
        params, opt, value = opt.descend(loss, params, 0.5**x)
        ```
    """

    _: KW_ONLY
    max_steps: Hyper = hyper(60, at_least=1, integer=True)
    max_acceleration: Hyper = hyper(0.75, above=0, at_most=float("inf"))

    radius: Scalar = tracked(None)  # 0 means that the next step chooses its own
    _value: Scalar = tracked(None)  # the loss where the last step ended
    _predicted_decrease: Scalar = tracked(None, key="foreseen")  # of the last accepted step
    _is_minimum: Bool[Array, ""] = tracked(False)

    needs = ("residuals",)
    traits = ("no_gradient", "takes_bounds")
    exact_slots = ("column_norm", "last_grad")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> LevenbergMarquardtState:
        return {"column_norm": jnp.zeros_like(param), "last_grad": jnp.zeros_like(param)}

    def start(self, params: Named, ctx: Context) -> Self:
        zero = jnp.zeros((), jax.eval_shape(as_vector, params).dtype)
        return self.evolve(radius=zero, _value=zero, _predicted_decrease=zero + jnp.inf)

    def last_evaluation(self, ctx: Context) -> Evaluation:
        grads = ctx.slot(self, "last_grad")
        return Evaluation(
            self._value, grads, grads_are_from_start=True, is_minimum=self._is_minimum
        )

    def upgrade(self, ctx: Context) -> dict[str, Array]:
        return {"is_minimum": jnp.array(False)}

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        residuals = Residuals(ctx.residual_terms(), params)
        x = _without_derivative(as_vector(params))
        count = jax.eval_shape(residuals, x).size
        if count == 0 or x.size == 0:
            return params, self.evolve(_value=jnp.sum(residuals(x) ** 2), _is_minimum=True), True

        old_norms = as_vector(ctx.slot(self, "column_norm"))
        history = History(old_norms, self._predicted_decrease, self.search_failed)
        limits = bounds.as_vectors(ctx.bounds, params) if ctx.bounds else None
        if can_store_jacobian(count, x.size):
            values, matrix = residuals.with_jacobian(x)
            model = dense_model(x, _without_derivative(values), matrix, history, limits)
        else:
            model = matrix_free_model(x, residuals, history, limits)
        search = GeodesicSearch(
            residuals, model, self._predicted_decrease, self.max_steps, self.max_acceleration
        )
        trial = search.run(self.radius)

        has_zero_gradient = model.is_finite & jnp.all(model.gradient == 0)
        found = trial.found | has_zero_gradient
        has_ended = has_zero_gradient | trial.is_last | (model.is_final & ~trial.found)
        # The radius of a final step is in other units, so the next step chooses its own.
        radius = jnp.where(trial.found & ~model.is_final, trial.radius, 0)
        predicted = jnp.where(trial.found, trial.predicted_decrease, self._predicted_decrease)
        solver = self.evolve(
            search_failed=~found,
            search_trials=trial.number,
            radius=jnp.where(model.is_finite, radius, self.radius),
            _value=jnp.where(trial.found, trial.value, model.unscaled(model.sum_of_squares)),
            _predicted_decrease=predicted,
            _is_minimum=model.is_finite & has_ended & model.is_stationary(),
        )
        solver = ctx.with_slots(
            solver,
            column_norm=as_tree(jnp.where(model.is_finite, model.column_norms, old_norms), params),
            last_grad=as_tree(jnp.where(model.is_finite, model.loss_gradient, jnp.nan), params),
        )
        return select(trial.found, as_tree(trial.x, params), params), solver, found


@jax.custom_jvp
def _without_derivative(x: Vector) -> Vector:
    """`x`, but differentiating it raises an error."""
    return x


@_without_derivative.defjvp
def _refuse(primals: tuple, tangents: tuple) -> NoReturn:
    raise TypeError(
        "A step of LevenbergMarquardt has no derivative. Differentiate eqopt.minimize instead."
    )
