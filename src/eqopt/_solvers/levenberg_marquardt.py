"""Levenberg-Marquardt with geodesic acceleration."""

from dataclasses import KW_ONLY
from typing import NamedTuple, NoReturn, Self, TypedDict

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._base import AbstractTreeRule, Context, Hyper, Leaf, hyper, tracked
from .._math import Count, Flag, Named, Scalar, Tensor, bounds, divide, select, while_loop
from .._math.bounds import Limits
from .._math.derivatives import has_forward_mode
from .._math.vector import Vector, as_tree, as_vector, length
from .residuals import Residuals
from .searches.linear_model import (
    History,
    LinearModel,
    can_hold_jacobian,
    is_level,
    model_of_matrix,
    model_of_products,
)
from .searches.trust_region import HeldJacobian, Step, bounded_step
from .solver import AbstractSolver, Evaluation

# Fractions of the foreseen fall.
_ENOUGH = 1e-4  # for a trial to be accepted
_POOR = 0.25  # below which the radius halves
_GOOD = 0.75  # above which it doubles


class LevenbergMarquardtState(TypedDict):
    column_norm: Tensor  # the largest so far
    last_grad: Tensor  # where the last step began


class LevenbergMarquardt(AbstractSolver, AbstractTreeRule[LevenbergMarquardtState]):
    r"""Levenberg-Marquardt with geodesic acceleration, for a `LeastSquares` loss.

    With $J$ the Jacobian of the residuals $r$, and $r_{vv}$ their second derivative along $v$:

    $$v = -(J^\top J + \lambda D^2)^{-1} J^\top r, \qquad
    a = -(J^\top J + \lambda D^2)^{-1} J^\top r_{vv}, \qquad
    \theta \leftarrow \theta + v + a / 2$$

    The damping $\lambda$ keeps $|D v|$ within a trust radius, which adapts to how well the linear
    model predicts the loss. $D$ is 1, unless the parameters have very different scales, in which
    case it follows the norms of the columns of $J$. The final steps always use those norms, so that
    poor scaling cannot hide a descent direction. When $v$ is not damped, its length is set from the
    true curvature of the loss. A trial that lowers the loss less than predicted gets one more
    correction, computed from its own residuals. Each step keeps trying until a trial is accepted.

    It takes the Jacobian in forward or reverse mode, depending on its shape and on which modes the
    residuals support. For `LeastSquares.pointwise` it takes the Jacobian point by point. If the
    Jacobian would have over $10^8$ entries, it is never built, and $v$ is found by preconditioned
    conjugate gradients on Jacobian-vector products. In that case, or if forward mode is
    unavailable, $a$ is 0.

    It needs `descend` in place of `step`. The residuals and their number may change between steps.
    Within `Projected`, it takes a `Box` or `NonNegative` as bounds. You cannot differentiate
    through a step, but you can differentiate `minimize`.

    `metrics()` adds the next `radius`, and the last step's `search_trials` and `search_failed`.
    A failure leaves the parameters exactly unchanged, and means that no more progress can be made.

    Moré, [The Levenberg-Marquardt algorithm: implementation and
    theory](https://doi.org/10.1007/BFb0067700), 1978. Transtrum and Sethna, [Improvements to
    the Levenberg-Marquardt algorithm for nonlinear least-squares
    minimization](https://arxiv.org/abs/1201.5885), 2012.

    Attributes:
        max_steps: The maximum number of trials in one step.
        max_acceleration: A trial is refused if $2 |D a| / |D v|$ is larger.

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

    radius: Scalar = tracked(None)  # or 0, to choose one afresh
    _value: Scalar = tracked(None)  # the loss where the last step ended
    _foreseen: Scalar = tracked(None)  # the fall that the last step promised
    _is_minimum: Bool[Array, ""] = tracked(False)

    needs = ("residuals",)
    traits = ("no_gradient", "takes_bounds")
    exact_slots = ("column_norm", "last_grad")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> LevenbergMarquardtState:
        return {"column_norm": jnp.zeros_like(param), "last_grad": jnp.zeros_like(param)}

    def start(self, params: Named, ctx: Context) -> Self:
        zero = jnp.zeros((), jax.eval_shape(as_vector, params).dtype)
        return self.evolve(radius=zero, _value=zero, _foreseen=zero + jnp.inf)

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
        history = History(old_norms, self._foreseen, self.search_failed)
        limits = bounds.as_vectors(ctx.bounds, params) if ctx.bounds else None
        if can_hold_jacobian(count, x.size):
            values, matrix = residuals.with_jacobian(x)
            model = model_of_matrix(x, _without_derivative(values), matrix, history, limits)
        else:
            model = model_of_products(x, residuals, history, limits)
        search = _Search(self, residuals, model)
        trial = while_loop(lambda trial: trial.is_going, search.tried, search.first())

        is_flat = model.is_sound & jnp.all(model.gradient == 0)
        found = trial.found | is_flat
        has_ended = is_flat | trial.is_last | (model.is_final & ~trial.found)
        # The radius of a final step is in other units, so the next step chooses its own.
        radius = jnp.where(trial.found & ~model.is_final, trial.radius, 0)
        rule = self.evolve(
            search_failed=~found,
            search_trials=trial.number,
            radius=jnp.where(model.is_sound, radius, self.radius),
            _value=jnp.where(trial.found, trial.value, model.squares * model.unit * model.unit),
            _foreseen=jnp.where(trial.found, trial.foreseen, self._foreseen),
            _is_minimum=model.is_sound & has_ended & is_level(model),
        )
        rule = ctx.with_slots(
            rule,
            column_norm=as_tree(jnp.where(model.is_sound, model.column_norms, old_norms), params),
            last_grad=as_tree(jnp.where(model.is_sound, model.loss_gradient, jnp.nan), params),
        )
        return select(trial.found, as_tree(trial.x, params), params), rule, found


class _Trial(NamedTuple):
    x: Vector
    value: Scalar
    foreseen: Scalar
    radius: Scalar  # for the next trial
    number: Count
    found: Flag
    is_last: Flag  # rounding hides what is left to gain, in units that hide no direction
    is_going: Flag


class _Landing(NamedTuple):
    """Where a move led."""

    x: Vector
    squares: Scalar
    fall: Scalar  # of the loss


class _Attempts(NamedTuple):
    move: Vector  # the next to try
    best: _Landing
    number: Count


class _Search:
    """The trials of one step."""

    def __init__(self, rule: LevenbergMarquardt, residuals: Residuals, model: LinearModel):
        self._rule = rule
        self._residuals = residuals
        self._model = model
        self._room = None
        if model.limits is not None:
            lower, upper = model.limits
            self._room = Limits((lower - model.x) * model.scale, (upper - model.x) * model.scale)
        is_held = isinstance(model.jacobian, HeldJacobian)
        self._accelerates = is_held and has_forward_mode(lambda x: self._slope(x, x), model.x)
        self._bounded_step = _compiled_bounded_step if is_held else bounded_step

    def first(self) -> _Trial:
        model = self._model
        slope = length(model.gradient)
        curvature = model.jacobian.curvature(divide(model.gradient, slope))
        fresh_radius = jnp.maximum(length(model.scale * model.x), divide(slope, curvature))
        is_fresh = model.is_final | (self._rule.radius <= 0)
        radius = jnp.where(is_fresh, fresh_radius, self._rule.radius)
        zero, no = jnp.zeros_like(slope), jnp.array(False)
        is_going = model.is_sound & (slope > 0)
        return _Trial(model.x, zero, zero, radius, jnp.int32(0), no, no, is_going)

    def tried(self, last: _Trial) -> _Trial:
        model, rule = self._model, self._rule
        step = self._bounded_step(model.jacobian, model.residuals, last.radius, self._room)
        curvature = model.jacobian.curvature(step.move)
        foreseen = -2 * model.gradient @ step.move - curvature

        acceleration = jnp.zeros_like(step.move)
        if self._accelerates:
            second = self._second_derivative(step.move)
            remaining = model.residuals + model.jacobian.times(step.move)
            stretch = _stretch(step, remaining @ second / curvature)
            step = step._replace(move=stretch * step.move)
            foreseen = stretch * foreseen
            acceleration = _correction(step, stretch**2 * second)
        distance = length(step.move)
        is_gentle = (
            2 * length(acceleration) <= rule.max_acceleration.astype(distance.dtype) * distance
        )

        is_blind = abs(foreseen) <= model.noise
        aim = jnp.where(is_blind, -jnp.inf, _GOOD * foreseen)
        landing = self._best_landing(step, acceleration, is_gentle, aim)

        # Where rounding hides the change of the loss, go on while the model is still converging.
        promised = foreseen * model.unit * model.unit
        is_converging = (landing.fall >= -model.noise) & (promised < 0.9 * rule._foreseen)
        is_enough = (landing.fall > _ENOUGH * foreseen) | (is_blind & is_converging)
        is_last = is_blind & model.is_final
        if step.inverse is None:
            # Products are always in such units, and too dear to spend on what the loss hides.
            is_last |= is_blind & ~jnp.asarray(step.is_damped)
            is_enough &= ~is_last
        found = is_enough & (foreseen > 0) & jnp.any(landing.x != model.x)

        is_good = landing.fall > _GOOD * foreseen
        is_poor = ~found | ((landing.fall < _POOR * foreseen) & ~is_blind)
        radius = jnp.where(is_good, jnp.maximum(last.radius, 2 * distance), last.radius)
        radius = jnp.where(is_poor, jnp.minimum(distance, last.radius) / 2, radius)

        number = last.number + 1
        is_going = ~found & ~is_blind & (number < rule.max_steps)
        value = landing.squares * model.unit * model.unit
        return _Trial(landing.x, value, promised, radius, number, found, is_last, is_going)

    def _best_landing(
        self, step: Step, acceleration: Vector, is_wanted: Flag, aim: Scalar
    ) -> _Landing:
        """Try the step. If the loss falls by less than `aim`, correct it and try once more."""
        model = self._model
        most = 1 if step.inverse is None else 2

        def falls_short(attempts: _Attempts) -> Flag:
            is_short = (attempts.number == 0) | (attempts.best.fall < aim)
            return is_wanted & is_short & (attempts.number < most)

        def attempt(attempts: _Attempts) -> _Attempts:
            landing, residuals = self._landing(attempts.move)
            best = select(landing.fall > attempts.best.fall, landing, attempts.best)
            expected = model.residuals + model.jacobian.times(attempts.move)
            corrected = step.move + _correction(step, residuals - expected)
            return _Attempts(corrected, best, attempts.number + 1)

        nowhere = _Landing(model.x, model.squares, jnp.full_like(aim, -jnp.inf))
        first = _Attempts(step.move + acceleration / 2, nowhere, jnp.int32(0))
        return while_loop(falls_short, attempt, first).best

    def _landing(self, move: Vector) -> tuple[_Landing, Vector]:
        model = self._model
        x = model.x + move / model.scale
        if model.limits is not None and self._room is not None:
            # An entry that stopped at a bound must be exactly on it, whatever the rounding.
            x = jnp.where(move <= self._room.lower, model.limits.lower, x)
            x = jnp.where(move >= self._room.upper, model.limits.upper, x)
            x = jnp.clip(x, *model.limits)
        residuals = self._residuals(x) / model.unit
        # The difference of two sums would round away a small fall.
        fall = (model.residuals - residuals) @ (model.residuals + residuals)
        squares = residuals @ residuals
        return _Landing(x, squares, jnp.where(jnp.isnan(fall), -jnp.inf, fall)), residuals

    def _slope(self, x: Vector, direction: Vector) -> Vector:
        return jax.jvp(self._residuals, (x,), (direction,))[1]

    def _second_derivative(self, move: Vector) -> Vector:
        model = self._model
        direction = move / model.scale
        _, second = jax.jvp(lambda x: self._slope(x, direction), (model.x,), (direction,))
        return second / model.unit


_compiled_bounded_step = eqx.filter_jit(bounded_step)


def _stretch(step: Step, added_curvature: Scalar) -> Scalar:
    """Residuals that remain add curvature, which the length of a Gauss-Newton step leaves out."""
    stretch = 1 / (1 + added_curvature)
    is_newton = ~jnp.asarray(step.is_damped) & jnp.all(step.is_free | (step.move == 0))
    return jnp.where(is_newton & (stretch > 0.5) & (stretch < 2), stretch, 1)


def _correction(step: Step, error: Vector) -> Vector:
    """The move that makes up for an error in the residuals, with the damping of `step`."""
    if step.inverse is None:
        return jnp.zeros_like(step.move)
    move = -step.inverse.times(error)
    return jnp.where(step.is_free & jnp.isfinite(move), move, 0)


@jax.custom_jvp
def _without_derivative(x: Vector) -> Vector:
    return x


@_without_derivative.defjvp
def _refuse(primals: tuple, tangents: tuple) -> NoReturn:
    raise TypeError(
        "A step of LevenbergMarquardt has no derivative. Differentiate eqopt.minimize instead."
    )
