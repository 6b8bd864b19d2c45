"""Equality and inequality constraints, by an augmented Lagrangian."""

import abc
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PyTree

from .._base import AbstractWrapper, Context, Hyper, Inner, hyper, option, tracked
from .._math import Count, Flag, Named, Scalar, all_finite, divide, is_inexact, norm, select, show
from .._math.bounds import clipped
from .._math.derivatives import Linearized, linearized, row_norms
from .._math.vector import Vector, as_tree, as_vector
from .solver import AbstractSolver

Constraint = Callable[..., PyTree]

_WINDOW = 20  # the steps over which the work of an optimizer such as Adam is judged
_LONGEST_ROUND = 500  # the steps that a solver gets between two updates of the multipliers
_GROWTH = 10  # of the penalty


class AbstractConstrained(AbstractSolver, AbstractWrapper[Inner]):
    """The interface through which `minimize` works with an optimizer that has constraints.

    Its methods take `values`: what `equal` and then `at_most` return, as one real vector.

    Attributes:
        equal: `equal(params, *args)` must be 0 in each entry.
        at_most: `at_most(params, *args)` must be at most 0 in each entry.
    """

    equal: Constraint | None = option(None)
    at_most: Constraint | None = option(None)

    needs = ("loss",)

    @property
    @abc.abstractmethod
    def multipliers(self) -> tuple[PyTree, PyTree]:
        """The Lagrange multipliers of `equal` and `at_most`, each shaped like its constraint.

        At a minimum, the gradient of `loss + sum(multipliers * constraints)` is zero.
        """

    @abc.abstractmethod
    def with_multipliers(self, multipliers: tuple[PyTree, PyTree]) -> Self:
        """A copy with these multipliers. `minimize` uses it to attach their derivatives."""

    @abc.abstractmethod
    def penalty_residuals(self, values: Vector) -> Vector:
        """The residuals whose sum of squares is currently added to the loss as a penalty."""

    @abc.abstractmethod
    def is_feasible(self, values: Vector) -> Flag:
        """Whether each constraint holds, and each with a multiplier is tight, up to rounding."""

    def is_inequality(self) -> Bool[np.ndarray, " m"]:
        """Which entries of `values` come from `at_most`."""
        sizes = [jax.eval_shape(as_vector, part).size for part in self.multipliers]
        return np.repeat([False, True], sizes)


class _Terms(NamedTuple):
    """The augmented Lagrangian, with an entry for each constraint."""

    anchors: Vector  # the multipliers in force
    weights: Vector  # the penalty in the user's units, or 0 before the first step
    slopes: Vector  # the norm of the constraint's gradient at the start
    least_tolerances: Vector
    tolerances: Vector


class _Round(NamedTuple):
    """The steps since the multipliers were last updated, or since the window began."""

    steps: Count
    multipliers: Vector  # the sum of their estimates
    imbalance: Scalar
    push: Scalar
    merit: Scalar  # where the last step began


class Constrained(AbstractConstrained[Inner]):
    r"""Minimise subject to `equal(params, *args) == 0` and `at_most(params, *args) <= 0`.

    Both take the arguments of the loss, and return any PyTree. With $c$ their values, `inner`
    minimises the augmented Lagrangian

    $$f(\theta) + \sum_j \frac{\hat\lambda_j^2}{2 \rho_j}, \qquad
    \hat\lambda_j = \lambda_j + \rho_j c_j(\theta)$$

    where $\hat\lambda_j$ is at least 0 for an inequality. Each time `inner` has nearly converged,
    $\lambda \leftarrow \hat\lambda$, and if the violation has not halved, $\rho$ grows tenfold.
    The first $\rho_j$ is `penalty` times $|\nabla f| / |\nabla c_j|^2$, so the units of the loss
    and of the constraints do not matter.

    `inner` may be a solver, with bounds from `Projected`, or an optimizer such as `Adam`, whose
    step is shortened where it would overshoot a constraint. It needs `descend` in place of `step`.
    If the constraints take arguments, give `init` examples of them, as `args=`. `metrics()` adds
    the largest `violation` before the last step, and the `growth` of $\rho$ so far.

    Nocedal and Wright, *Numerical Optimization*, chapter 17.

    Attributes:
        inner: The optimizer that takes the steps.
        equal: The equality constraints, or `None`.
        at_most: The inequality constraints, or `None`.
        penalty: The initial weight of the constraints.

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
    _terms: _Terms = tracked(None)
    _round: _Round = tracked(None)
    _last_distance: Scalar = tracked(None)  # from the constraints, at the last update

    traits = ("takes_bounds",)

    def __check_init__(self) -> None:
        if self.equal is None and self.at_most is None:
            raise TypeError("Constrained needs a function as equal=, as at_most=, or as both.")
        if any(isinstance(x, AbstractConstrained) for x in self.within("searches")):
            raise TypeError(
                "Constrained cannot go inside Constrained. Give one of them all the constraints, "
                "as a function that returns a tuple."
            )

    @property
    def moves_weights(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return not self._has_solver()

    @property
    def multipliers(self) -> tuple[PyTree, PyTree]:
        return self._multipliers

    def with_multipliers(self, multipliers: tuple[PyTree, PyTree]) -> Self:
        return self.evolve(_multipliers=multipliers)

    def penalty_residuals(self, values: Vector) -> Vector:
        return divide(self._estimates(values), jnp.sqrt(2 * self._terms.weights))

    def is_feasible(self, values: Vector) -> Flag:
        return jnp.all(abs(self._violations(values)) <= self._terms.tolerances)

    def last_evaluation(self, ctx: Context) -> None:
        return None

    def start(self, params: Named, ctx: Context) -> Self:
        dtype = jax.eval_shape(as_vector, params).dtype
        multipliers = jax.tree.map(lambda x: _zeros_for(x, dtype), self._outlines(params, ctx))
        zeros, zero = as_vector(multipliers, dtype), jnp.zeros((), dtype)
        return self.evolve(
            violation=zero,
            growth=zero + 1,
            _multipliers=multipliers,
            _terms=_Terms(zeros, zeros, zeros, zeros, zeros),
            _round=_new_round(zeros),
            _last_distance=zero + jnp.inf,
        )

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        def values_at(params: Named) -> Vector:
            return self._values(params, ctx)

        if self.within("no_gradient"):
            _, grads = ctx.value_and_grad(params)
        x, gradient = as_vector(params), as_vector(grads)
        linear = linearized(lambda x: values_at(as_tree(x, params)), x)
        # A batch that is not finite must leave no trace in the multipliers.
        is_sound = all_finite([ctx.value, gradient, linear.value])

        is_first = jnp.all(self._terms.weights == 0)
        opt = lax.cond(is_first, lambda: self._calibrated(x, gradient, linear), lambda: self)
        opt, is_due = opt._observed(params, gradient, linear, ctx)
        opt = lax.cond(is_due, lambda: opt._updated(x, linear), lambda: opt)
        opt = select(is_sound, opt, self).evolve(inner=self.inner)

        merit = ctx.with_squares(lambda params: opt.penalty_residuals(values_at(params)))
        gradient += linear.pull(opt._estimates(linear.value))
        value = opt._merit(ctx.value, linear.value)
        moved, inner, applied = merit.run(
            self.inner, as_tree(gradient, params), params, value=value
        )
        moved = select(applied, clipped(moved, ctx.bounds), moved)
        opt = opt.evolve(inner=inner)
        if not self._has_solver():
            move = as_vector(moved) - x
            fraction = lax.stop_gradient(opt._stable_fraction(move, gradient, linear))
            shortened = as_tree(x + fraction * move, params)
            return select(is_sound & (fraction < 1), shortened, moved), opt, applied

        # Under too weak a penalty, the augmented Lagrangian may fall for ever.
        reach = _GROWTH * (opt._distance(linear.value) + jnp.maximum(_length(x), 1))
        has_fled = is_sound & ~(opt._distance(values_at(moved)) <= reach)
        opt = select(has_fled, opt._stiffened(has_fled).evolve(inner=self.inner), opt)
        has_no_remedy = opt.is_feasible(linear.value) | opt._is_stiffest() | ~is_sound
        opt = opt.evolve(
            search_failed=(opt._solver().search_failed | has_fled) & has_no_remedy,
            search_trials=opt._solver().search_trials,
        )
        return select(has_fled, params, moved), opt, applied & ~has_fled

    def _stable_fraction(self, move: Vector, gradient: Vector, linear: Linearized) -> Scalar:
        """How much of a step of a fixed length the curvature of the penalty allows.

        Adam raises its step until it rocks across the steepest valley, which is the constraint.
        """
        change = linear.push(move)
        estimates = self._estimates(linear.value)
        curvature = change @ (self._estimates(linear.value + change) - estimates)
        slope = gradient @ move
        slope_without_penalty = slope - (estimates - self._terms.anchors) @ change
        allowed = jnp.maximum(-slope, abs(slope_without_penalty))
        return jnp.minimum(divide(allowed, curvature, otherwise=1), 1)

    def _calibrated(self, x: Vector, gradient: Vector, linear: Linearized) -> Self:
        """With weights that suit the gradients at the start."""
        slopes = row_norms(linear.push, x)
        secants = abs(linear.value) / jnp.maximum(_length(x), 1)  # in case a slope is nearly 0
        slopes = _or_one(jnp.maximum(slopes, secants / _GROWTH))
        weights = self.penalty.astype(x.dtype) * _or_one(_length(gradient)) / slopes / slopes
        terms = self._terms._replace(weights=weights, slopes=slopes)
        return self.evolve(_terms=lax.stop_gradient(terms))._with_tolerances(x, linear)

    def _with_tolerances(self, x: Vector, linear: Linearized) -> Self:
        """A constraint can hold only to the rounding of the terms that it adds up."""
        eps = jnp.finfo(x.dtype).eps
        sizes = lax.stop_gradient(row_norms(lambda v: linear.push(x * v), x) + abs(linear.value))
        # Where the terms all go to 0, their first size stands in.
        least = self._terms.least_tolerances
        least = jnp.where(least > 0, least, eps**0.75 * sizes)
        terms = self._terms._replace(
            least_tolerances=least, tolerances=least + eps ** (2 / 3) * sizes
        )
        return self.evolve(_terms=terms)

    def _observed(
        self, params: Named, gradient: Vector, linear: Linearized, ctx: Context
    ) -> tuple[Self, Flag]:
        """Add this step to the round, and say whether `inner` has done its part.

        It has once the gradient that remains is small beside the push that an update would give.
        """
        estimates = self._estimates(linear.value)
        remaining = gradient + linear.pull(estimates)
        push = linear.pull(estimates - self._terms.anchors)
        remaining, push = lax.stop_gradient(self._free_parts(remaining, push, params, ctx))
        merit = self._merit(ctx.value, linear.value).astype(push.dtype)
        old = self._round
        steps = old.steps + 1

        if self._has_solver():
            has_stalled = old.merit - merit <= 4 * jnp.finfo(merit.dtype).eps * abs(merit)
            is_done = (_length(remaining) <= 0.1 * _length(push)) | has_stalled
            is_due = is_done | (steps >= _LONGEST_ROUND)
            opt = self.evolve(_round=old._replace(steps=steps, merit=merit))
        else:
            # The gradient of a network never gets small, so look only along the push.
            total = old.multipliers + estimates
            new = _Round(
                steps, total, old.imbalance + remaining @ push, old.push + push @ push, merit
            )
            is_full = steps >= _WINDOW
            is_due = is_full & (new.imbalance <= 0.5 * new.push)
            estimates = jnp.where(is_full, total / _WINDOW, self._reported())
            opt = self.evolve(_round=select(is_full, _new_round(total), new))

        excess = jnp.where(self.is_inequality(), linear.value, abs(linear.value))
        opt = opt.evolve(violation=jnp.max(excess, initial=0))
        return opt.with_multipliers(as_tree(estimates, self.multipliers)), is_due

    def _updated(self, x: Vector, linear: Linearized) -> Self:
        """Put the estimated multipliers in force, and raise the penalty if progress is slow."""
        opt = self._with_tolerances(x, linear)
        terms = opt._terms
        change = divide(opt._reported() - terms.anchors, terms.weights)
        distance = lax.stop_gradient(_length(change / terms.slopes))
        is_slow = distance > 0.5 * opt._last_distance
        is_feasible = jnp.all(abs(change) <= terms.tolerances)
        # Within rounding, a further update would only add noise.
        anchors = jnp.where(is_slow & is_feasible, terms.anchors, opt._reported())
        opt = opt.evolve(
            _terms=terms._replace(anchors=anchors),
            _round=_new_round(anchors),
            _last_distance=distance,
        )
        return opt._stiffened(is_slow & ~is_feasible)

    def _stiffened(self, is_wanted: Flag) -> Self:
        factor = jnp.where(is_wanted & ~self._is_stiffest(), _GROWTH, 1).astype(self.growth.dtype)
        terms = self._terms._replace(weights=factor * self._terms.weights)
        return self.evolve(_terms=terms, growth=factor * self.growth)

    def _is_stiffest(self) -> Flag:
        return self.growth * jnp.finfo(self.growth.dtype).eps >= 1

    def _free_parts(
        self, gradient: Vector, other: Vector, params: Named, ctx: Context
    ) -> tuple[Vector, Vector]:
        """Both vectors, without what the bounds and the sets of `Projected` hold back."""
        if not ctx.bounds and not self.within("constrains"):
            return gradient, other

        def allowed(x: Vector) -> Vector:
            return as_vector(clipped(ctx.constrain(self.inner, as_tree(x, params)), ctx.bounds))

        x, eps = as_vector(params), jnp.finfo(gradient.dtype).eps
        _, tangential = jax.linearize(allowed, x - 16 * eps * (abs(x) + eps) * jnp.sign(gradient))
        return tangential(gradient), tangential(other)

    def _estimates(self, values: Vector) -> Vector:
        estimates = self._terms.anchors + self._terms.weights * values
        return jnp.where(self.is_inequality() & (estimates <= 0), 0, estimates)

    def _violations(self, values: Vector) -> Vector:
        """An inequality with room to spare counts too, for as long as it has a multiplier."""
        slack = divide(self._terms.anchors, self._terms.weights)
        return jnp.where(self.is_inequality(), jnp.maximum(values, -slack), values)

    def _distance(self, values: Vector) -> Scalar:
        return _length(divide(self._violations(values), self._terms.slopes))

    def _merit(self, loss: Scalar, values: Vector) -> Scalar:
        return loss + jnp.sum(self.penalty_residuals(values) ** 2)

    def _reported(self) -> Vector:
        return as_vector(self.multipliers, self.growth.dtype)

    def _has_solver(self) -> bool:
        return any(isinstance(x, AbstractSolver) for x in self.within("takes_bounds"))

    def _solver(self) -> AbstractSolver:
        return next(x for x in self.within("takes_bounds") if isinstance(x, AbstractSolver))

    def _pair(self, params: Named, ctx: Context) -> tuple[PyTree, PyTree]:
        equal = None if self.equal is None else ctx.call(self.equal, params)
        at_most = None if self.at_most is None else ctx.call(self.at_most, params)
        return equal, at_most

    def _values(self, params: Named, ctx: Context) -> Vector:
        pair = self._pair(params, ctx)
        found, expected = (jax.tree.map(jnp.shape, x) for x in (pair, self.multipliers))
        if found != expected:
            raise TypeError(
                f"The constraints have the shapes {found}, but in init they had {expected}. Each "
                "entry has a multiplier, so give init arguments of the same shapes, as args=."
            )
        return as_vector(pair, self.growth.dtype)

    def _outlines(self, params: Named, ctx: Context) -> tuple[PyTree, PyTree]:
        try:
            pair = jax.eval_shape(lambda params: self._pair(params, ctx), params)
        except TypeError as error:
            raise TypeError(
                f"Constrained could not call its constraints: {error}. They take the arguments of "
                "the loss, so give init examples of those: init(params, args=(...,))."
            ) from error
        for outline in jax.tree.leaves(pair):
            if not is_inexact(outline):
                raise TypeError(
                    f"A constraint must be a floating-point array, not {show(outline)}. For "
                    "a <= b, return a - b from at_most."
                )
        if any(jnp.iscomplexobj(outline) for outline in jax.tree.leaves(pair[1])):
            raise TypeError("at_most must return real values, since complex ones have no order.")
        return pair


def _zeros_for(outline: Any, dtype: Any) -> Array:
    zeros = jnp.zeros(outline.shape, dtype)
    return lax.complex(zeros, zeros) if jnp.iscomplexobj(outline) else zeros


def _new_round(like: Vector) -> _Round:
    zero = jnp.zeros((), like.dtype)
    return _Round(jnp.int32(0), jnp.zeros_like(like), zero, zero, zero + jnp.inf)


def _length(x: Vector) -> Scalar:
    return norm(x)[0]


def _or_one(x: Array) -> Array:
    return jnp.where((x > 0) & (x < jnp.inf), x, 1)
