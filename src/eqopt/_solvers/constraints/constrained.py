"""The optimizer that enforces constraints by an augmented Lagrangian."""

from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from ..._base import Context, Hyper, Inner, hyper, tracked
from ..._math import Flag, Named, Scalar, all_finite, divide, select
from ..._math.bounds import clipped
from ..._math.derivatives import Linearized, VectorFunction, linearized
from ..._math.vector import Vector, as_tree, as_vector
from ..solver import AbstractSolver
from .functions import constraint_values, zero_multipliers
from .interface import AbstractConstrained
from .lagrangian import Coefficients, Lagrangian, l2_norm
from .rounds import Observation, Round, decide_by_window, decide_for_solver, new_round

_PENALTY_GROWTH = 10


class Constrained(AbstractConstrained[Inner]):
    r"""Minimise subject to `equal(params, *args) == 0` and `at_most(params, *args) <= 0`.

    Both functions take the same arguments as the loss, and may return any PyTree of arrays. With
    $c$ their values, `inner` minimises the augmented Lagrangian

    $$f(\theta) + \sum_j \frac{\hat\lambda_j^2}{2 \rho_j}, \qquad
    \hat\lambda_j = \lambda_j + \rho_j c_j(\theta)$$

    where $\hat\lambda_j$ is at least 0 for an inequality. Each time `inner` has nearly converged,
    the multipliers $\lambda$ are set to $\hat\lambda$. If the violation has not halved since the
    last time, the weights $\rho$ also grow tenfold. The first $\rho_j$ is `penalty` times
    $|\nabla f| / |\nabla c_j|^2$, so the units of the loss and of the constraints do not matter.

    `inner` may be a solver such as `LBFGS`, with or without bounds from `Projected`. It may also be
    an optimizer such as `Adam`, whose step is then shortened where it would overshoot a constraint.
    Use `descend` in place of `step`. If the constraints take arguments, give `init` examples of
    them, as in `init(params, args=(batch,))`.

    `opt.multipliers` is the pair of the Lagrange multipliers of `equal` and of `at_most`, each
    shaped like its constraint. `metrics()` adds `violation`, the largest violation of a constraint
    before the last step, and `growth`, the factor by which $\rho$ has grown so far.

    Nocedal and Wright, *Numerical Optimization*, chapter 17.

    Attributes:
        inner: The optimizer that takes the steps.
        equal: The equality constraints, or `None`.
        at_most: The inequality constraints, or `None`.
        penalty: A factor on the initial weights of the constraints.

    Example:
        ```python
        opt = eqopt.Constrained(eqopt.LBFGS(), equal=lambda x: x @ x - 1)
        result = eqopt.minimize(opt, lambda x: x[0] + x[1], jnp.array([1.0, 0.0]))
        assert result.converged
        of_equal, _ = result.opt.multipliers
        ```
    """

    _: KW_ONLY
    penalty: Hyper = hyper(10.0, above=0, initial=True)

    violation: Scalar = tracked(None)
    growth: Scalar = tracked(None)
    _multipliers: Any = tracked(None)
    _coefficients: Coefficients = tracked(None, key="terms")
    _round: Round = tracked(None)
    _last_distance: Scalar = tracked(None)  # to the feasible set, at the last multiplier update

    traits = ("takes_bounds",)

    def __check_init__(self) -> None:
        if self.equal is None and self.at_most is None:
            raise TypeError("Constrained needs a function as equal=, as at_most=, or as both.")
        if any(isinstance(x, AbstractConstrained) for x in self.within("searches")):
            raise TypeError(
                "Constrained cannot go inside Constrained. Give all the constraints to one of "
                "them, as a function that returns a tuple."
            )

    @property
    def moves_weights(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._solver() is None  # only then does `apply` shorten the step

    @property
    def multipliers(self) -> tuple[PyTree, PyTree]:
        return self._multipliers

    def with_multipliers(self, multipliers: tuple[PyTree, PyTree]) -> Self:
        return self.evolve(_multipliers=multipliers)

    def penalty_residuals(self, values: Vector) -> Vector:
        return self._lagrangian().penalty_residuals(values)

    def is_feasible(self, values: Vector) -> Flag:
        return self._lagrangian().is_feasible(values)

    def last_evaluation(self, ctx: Context) -> None:
        return None  # what the inner solver has stored includes the penalty

    def start(self, params: Named, ctx: Context) -> Self:
        dtype = jax.eval_shape(as_vector, params).dtype
        multipliers = zero_multipliers(self, params, ctx, dtype)
        zeros, zero = as_vector(multipliers, dtype), jnp.zeros((), dtype)
        return self.evolve(
            violation=zero,
            growth=zero + 1,
            _multipliers=multipliers,
            _coefficients=Coefficients(zeros, zeros, zeros, zeros, zeros),
            _round=new_round(zeros),
            _last_distance=zero + jnp.inf,
        )

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        def values_at(params: Named) -> Vector:
            return constraint_values(self, params, ctx, self.growth.dtype)

        if self.within("no_gradient"):
            _, grads = ctx.value_and_grad(params)
        x, gradient = as_vector(params), as_vector(grads)
        linear = linearized(lambda x: values_at(as_tree(x, params)), x)

        # Update the Lagrangian. A batch that is not finite must leave it as it is.
        is_finite = all_finite([ctx.value, gradient, linear.value])
        is_first = jnp.all(self._coefficients.weights == 0)
        opt = lax.cond(is_first, lambda: self._calibrated(x, gradient, linear), lambda: self)
        opt, should_update = opt._observed(params, gradient, linear, ctx)
        opt = lax.cond(should_update, lambda: opt._with_next_round(x, linear), lambda: opt)
        opt = select(is_finite, opt, self).evolve(inner=self.inner)

        # Let the inner optimizer take a step on it.
        lagrangian = opt._lagrangian()
        inner_ctx = ctx.with_squares(lambda params: lagrangian.penalty_residuals(values_at(params)))
        gradient += linear.pull(lagrangian.multiplier_estimates(linear.value))
        value = lagrangian.value(ctx.value, linear.value)
        moved, inner, applied = inner_ctx.run(
            self.inner, as_tree(gradient, params), params, value=value
        )
        moved = select(applied, clipped(moved, ctx.bounds), moved)
        opt = opt.evolve(inner=inner)

        if self._solver() is None:
            move = as_vector(moved) - x
            fraction = lax.stop_gradient(lagrangian.stable_fraction(move, gradient, linear))
            shortened = as_tree(x + fraction * move, params)
            return select(is_finite & (fraction < 1), shortened, moved), opt, applied

        # Under too weak a penalty, the Lagrangian may have no minimum. If the solver runs far away
        # from the constraints, undo its step and raise the penalty.
        old_distance = lagrangian.distance_to_feasible(linear.value)
        max_distance = 10 * (old_distance + jnp.maximum(l2_norm(x), 1))
        is_near = lagrangian.distance_to_feasible(values_at(moved)) <= max_distance
        has_diverged = is_finite & ~is_near
        undone = opt._with_larger_penalty(when=has_diverged).evolve(inner=self.inner)
        opt = select(has_diverged, undone, opt)

        # A failed search is final only if a larger penalty cannot help.
        is_final = opt.is_feasible(linear.value) | opt._has_largest_penalty() | ~is_finite
        solver = opt._solver()
        assert solver is not None
        opt = opt.evolve(
            search_failed=(solver.search_failed | has_diverged) & is_final,
            search_trials=solver.search_trials,
        )
        return select(has_diverged, params, moved), opt, applied & ~has_diverged

    def _calibrated(self, x: Vector, gradient: Vector, linear: Linearized) -> Self:
        coefficients = self._coefficients.calibrated(self.penalty, x, gradient, linear)
        return self.evolve(_coefficients=coefficients)

    def _observed(
        self, params: Named, loss_gradient: Vector, linear: Linearized, ctx: Context
    ) -> tuple[Self, Flag]:
        """Add this step to the round, and say whether the multipliers should now be updated."""
        lagrangian = self._lagrangian()
        estimates = lagrangian.multiplier_estimates(linear.value)
        gradient = loss_gradient + linear.pull(estimates)
        gradient_change = linear.pull(estimates - self._coefficients.anchors)
        free_part = self._projection_onto_free_directions(gradient, params, ctx)
        now = Observation(
            merit=lagrangian.value(ctx.value, linear.value).astype(gradient.dtype),
            gradient=lax.stop_gradient(free_part(gradient)),
            gradient_change=lax.stop_gradient(free_part(gradient_change)),
            estimates=estimates,
        )
        if self._solver() is None:
            decision = decide_by_window(self._round, now, self._multiplier_vector())
        else:
            decision = decide_for_solver(self._round, now)

        violations = jnp.where(lagrangian.is_inequality, linear.value, abs(linear.value))
        opt = self.evolve(
            violation=jnp.max(violations, initial=0),
            _multipliers=as_tree(decision.multipliers, self.multipliers),
            _round=decision.round,
        )
        return opt, decision.should_update

    def _with_next_round(self, x: Vector, linear: Linearized) -> Self:
        """Adopt the estimated multipliers, and raise the penalty if progress is slow."""
        coefficients = self._coefficients.with_tolerances(x, linear)
        estimates = self._multiplier_vector()
        violations = divide(estimates - coefficients.anchors, coefficients.weights)
        distance = lax.stop_gradient(l2_norm(violations / coefficients.slopes))
        is_slow = distance > 0.5 * self._last_distance
        is_feasible = jnp.all(abs(violations) <= coefficients.tolerances)
        # Once the violation is down to rounding error, a further update would only add noise.
        anchors = jnp.where(is_slow & is_feasible, coefficients.anchors, estimates)
        opt = self.evolve(
            _coefficients=coefficients._replace(anchors=anchors),
            _round=new_round(anchors),
            _last_distance=distance,
        )
        return opt._with_larger_penalty(when=is_slow & ~is_feasible)

    def _with_larger_penalty(self, when: Flag) -> Self:
        factor = jnp.where(when & ~self._has_largest_penalty(), _PENALTY_GROWTH, 1)
        factor = factor.astype(self.growth.dtype)
        coefficients = self._coefficients._replace(weights=factor * self._coefficients.weights)
        return self.evolve(_coefficients=coefficients, growth=factor * self.growth)

    def _has_largest_penalty(self) -> Flag:
        """With a larger one, rounding would hide the loss altogether."""
        return self.growth * jnp.finfo(self.growth.dtype).eps >= 1

    def _projection_onto_free_directions(
        self, gradient: Vector, params: Named, ctx: Context
    ) -> VectorFunction:
        """A linear function that removes what the bounds and the sets of `Projected` hold back."""
        if not ctx.bounds and not self.within("constrains"):
            return lambda vector: vector

        def project(x: Vector) -> Vector:
            return as_vector(clipped(ctx.constrain(self.inner, as_tree(x, params)), ctx.bounds))

        # Just downhill of an active bound, the derivative of the projection is 0 across that bound.
        x, eps = as_vector(params), jnp.finfo(gradient.dtype).eps
        _, derivative = jax.linearize(project, x - 16 * eps * (abs(x) + eps) * jnp.sign(gradient))
        return derivative

    def _lagrangian(self) -> Lagrangian:
        return Lagrangian(self._coefficients, self.is_inequality())

    def _multiplier_vector(self) -> Vector:
        return as_vector(self.multipliers, self.growth.dtype)

    def _solver(self) -> AbstractSolver | None:
        """The solver within `inner`, or `None` if that is an optimizer such as Adam."""
        for optimizer in self.within("takes_bounds"):
            if isinstance(optimizer, AbstractSolver):
                return optimizer
        return None
