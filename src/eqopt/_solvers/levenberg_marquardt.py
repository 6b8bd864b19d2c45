"""Levenberg-Marquardt with geodesic acceleration."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import NamedTuple, NoReturn, Self, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._base import AbstractTreeRule, Context, Hyper, Leaf, hyper, tracked
from .._math import (
    Count,
    Flag,
    Named,
    Scalar,
    Tensor,
    all_finite,
    bounds,
    divide,
    norm,
    select,
    while_loop,
)
from .._math.vector import LARGEST_MATRIX, Matrix, Vector, as_tree, as_vector, matrix_of
from .searches.trust_region import Inverse, bounded_step
from .solver import AbstractSolver, Evaluation

_POOR, _GOOD = 0.25, 0.75  # the parts of the foreseen fall at which the radius halves and doubles


class LevenbergMarquardtState(TypedDict):
    column_norm: Tensor  # the largest so far
    last_grad: Tensor  # where the last step began


class LevenbergMarquardt(AbstractSolver, AbstractTreeRule[LevenbergMarquardtState]):
    r"""Levenberg-Marquardt with geodesic acceleration, for a `LeastSquares` loss.

    With $J$ the Jacobian of the residuals $r$, and $r_{vv}$ their second derivative along $v$:

    $$v = -(J^\top J + \lambda D^2)^{-1} J^\top r, \qquad
    a = -(J^\top J + \lambda D^2)^{-1} J^\top r_{vv}, \qquad
    \theta \leftarrow \theta + v + a / 2$$

    The damping $\lambda$ keeps $|D v|$ within a radius, which follows how well the linear
    model foresees the loss. $D$ is 1, except for parameters to which the residuals are far
    less sensitive than to the others. An undamped $v$ takes its length from the loss's true
    curvature, and a trial that falls short is corrected once more, from its own residuals. A
    step retries until a trial is accepted.

    It steps through `descend` only, and uses forward-mode derivatives only. The residuals and
    their number may change between steps. It refuses a Jacobian of over $10^8$ entries. Within
    `Projected`, it takes a `Box` or `NonNegative` as bounds. A step has no derivative, but
    `minimize` has.

    `metrics()` adds the next `radius`, and the last step's `search_trials` and `search_failed`.
    A failure leaves the parameters bit for bit, and means that no more progress can be made.

    Moré, [The Levenberg-Marquardt algorithm: implementation and
    theory](https://doi.org/10.1007/BFb0067700), 1978. Transtrum and Sethna, [Improvements to
    the Levenberg-Marquardt algorithm for nonlinear least-squares
    minimization](https://arxiv.org/abs/1201.5885), 2012.

    Attributes:
        max_steps: The most trials in one step.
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

    needs = ("residuals",)
    traits = ("no_gradient", "takes_bounds")
    exact_slots = ("column_norm", "last_grad")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> LevenbergMarquardtState:
        return {"column_norm": jnp.zeros_like(param), "last_grad": jnp.zeros_like(param)}

    def start(self, params: Named, ctx: Context) -> Self:
        zero = jnp.zeros((), jax.eval_shape(as_vector, params).dtype)
        return self.evolve(radius=zero, _value=zero, _foreseen=zero + jnp.inf)

    def last_evaluation(self, ctx: Context) -> Evaluation:
        return Evaluation(self._value, ctx.slot(self, "last_grad"), grads_are_from_start=True)

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        def residuals(x: Vector) -> Vector:
            return as_vector(ctx.residuals(as_tree(x, params)), x.dtype)

        x = as_vector(params)
        r, linear = jax.linearize(residuals, x)
        if r.size * x.size > LARGEST_MATRIX:
            raise ValueError(
                f"The Jacobian of {r.size:,} residuals in {x.size:,} parameters has over "
                f"{LARGEST_MATRIX:,} entries. Use fewer residuals in each step, or LBFGS."
            )
        if not r.size * x.size:
            return params, self.evolve(_value=r @ r), True
        r, jacobian = _without_derivative(r), matrix_of(linear, x)
        sizes = jnp.maximum(as_vector(ctx.slot(self, "column_norm")), norm(jacobian.T, [1])[:, 0])
        box = bounds.as_vectors(ctx.bounds, params) if ctx.bounds else None
        model = _linear_model(x, r, jacobian, sizes, box)

        def try_step(trial: _Trial) -> _Trial:
            return _tried(self, residuals, model, trial)

        trial = while_loop(lambda trial: trial.going, try_step, _first_trial(self, model))
        found = trial.found | (model.is_sound & jnp.all(model.gradient == 0))
        rule = self.evolve(
            search_failed=~found,
            search_trials=trial.number,
            radius=jnp.where(model.is_sound, jnp.where(trial.found, trial.radius, 0), self.radius),
            _value=jnp.where(trial.found, trial.value, r @ r),
            _foreseen=jnp.where(trial.found, trial.foreseen, self._foreseen),
        )
        sizes = select(model.is_sound, as_tree(sizes, params), ctx.slot(self, "column_norm"))
        rule = ctx.with_slots(rule, column_norm=sizes, last_grad=as_tree(2 * r @ jacobian, params))
        return select(trial.found, as_tree(trial.x, params), params), rule, found


class _Model(NamedTuple):
    """The residuals to first order. Steps are in units of `1 / D`, and residuals of `unit`."""

    x: Vector
    box: tuple[Vector, Vector] | None
    scale: Vector  # D
    unit: Scalar
    residuals: Vector
    jacobian: Matrix  # without the columns that press against a bound
    gradient: Vector
    inverse: Inverse
    noise: Scalar  # a smaller change of the loss may be mere rounding
    is_sound: Bool[Array, ""]


class _Trial(NamedTuple):
    x: Vector
    value: Scalar
    foreseen: Scalar
    radius: Scalar  # for the next
    number: Count
    found: Bool[Array, ""]
    going: Bool[Array, ""]


@jax.jit
def _linear_model(
    x: Vector, r: Vector, jacobian: Matrix, sizes: Vector, box: tuple | None
) -> _Model:
    is_sound, eps = all_finite([r, jacobian]), jnp.finfo(x.dtype).eps
    unit = jnp.where(jnp.max(sizes) > 0, jnp.max(sizes), 1)
    r, jacobian = r / unit, jnp.where(is_sound, jacobian / unit, 0)
    noise = 8 * eps * abs(r) @ (abs(r) + abs(jacobian) @ abs(x))
    # Equal damping keeps a parameter from fleeing to where it has no effect. Only those
    # that would be lost in the rounding of the others are magnified.
    scale = jnp.where(sizes > 0, jnp.minimum(1, sizes / unit / eps ** (1 / 3)), 1)
    jacobian = jacobian / scale[None]
    if box is not None:
        jacobian = jnp.where(bounds.blocked(-r @ jacobian, x, *box)[None], 0, jacobian)
    inverse = Inverse.of(jacobian)
    return _Model(x, box, scale, unit, r, jacobian, r @ jacobian, inverse, noise, is_sound)


@jax.jit
def _first_trial(rule: LevenbergMarquardt, model: _Model) -> _Trial:
    slope = norm(model.gradient)[0]
    steepest = divide(slope, jnp.sum((model.jacobian @ divide(model.gradient, slope)) ** 2))
    fresh = jnp.maximum(norm(model.scale * model.x)[0], steepest)
    zero, radius = jnp.zeros_like(slope), jnp.where(rule.radius > 0, rule.radius, fresh)
    return _Trial(model.x, zero, zero, radius, jnp.int32(0), zero > 0, model.is_sound & (slope > 0))


def _tried(
    rule: LevenbergMarquardt, residuals: Callable[[Vector], Vector], model: _Model, last: _Trial
) -> _Trial:
    x, box, scale, unit, r, jacobian = model[:6]
    room = box and ((box[0] - x) * scale, (box[1] - x) * scale)
    v, inverse, free = bounded_step(jacobian, model.inverse, r, last.radius, room)

    def slope(x: Vector) -> Vector:
        return jax.jvp(residuals, (x,), (v / scale,))[1]

    change, r_vv = jacobian @ v, jax.jvp(slope, (x,), (v / scale,))[1] / unit
    # Residuals that remain add curvature, which Gauss-Newton's length of step leaves out.
    stretch = 1 / (1 + (r + change) @ r_vv / (change @ change))
    is_newton = (inverse.damping == 0) & jnp.all(free | (v == 0))
    stretch = jnp.where(is_newton & (stretch > 0.5) & (stretch < 2), stretch, 1)
    v, r_vv = stretch * v, stretch**2 * r_vv
    foreseen, length = -stretch * change @ (2 * r + change), norm(v)[0]

    def bend(second_order: Vector) -> Vector:
        step = -inverse.times(second_order)
        return jnp.where(free & jnp.isfinite(step), step, 0)

    def evaluate(step: Vector) -> tuple[Vector, Vector, Scalar]:
        point = x + step / scale
        if box and room:  # exactly on a bound, whatever the rounding
            point = jnp.where(step <= room[0], box[0], jnp.where(step >= room[1], box[1], point))
            point = jnp.clip(point, *box)
        new = residuals(point) / unit
        return point, new, jnp.nan_to_num((r - new) @ (r + new), nan=-jnp.inf)

    a = bend(r_vv)
    # Where rounding hides the change of the loss, go on while the model is still converging.
    is_blind = abs(foreseen) <= model.noise
    is_gentle = 2 * norm(a)[0] <= rule.max_acceleration.astype(x.dtype) * length

    def attempt(carry: tuple) -> tuple:
        step, best, attempts = carry
        _, new, fall = trial = evaluate(step)
        return (
            v + bend(new - r - jacobian @ step),
            select(fall > best[2], trial, best),
            attempts + 1,
        )

    def falls_short(carry: tuple) -> Bool[Array, ""]:
        is_short = (carry[1][2] < _GOOD * foreseen) & ~is_blind
        return is_gentle & ((carry[2] == 0) | ((carry[2] == 1) & is_short))

    none = x, r, jnp.full_like(length, -jnp.inf)
    _, (point, new, fall), _ = while_loop(falls_short, attempt, (v + a / 2, none, jnp.int32(0)))
    is_converging = (fall >= -model.noise) & (foreseen * unit**2 < 0.9 * rule._foreseen)
    has_moved = jnp.any(point != x)
    found = has_moved & (foreseen > 0) & ((fall > 1e-4 * foreseen) | (is_blind & is_converging))
    radius = jnp.where(fall > _GOOD * foreseen, jnp.maximum(last.radius, 2 * length), last.radius)
    is_poor = ~found | ((fall < _POOR * foreseen) & ~is_blind)
    radius = jnp.where(is_poor, jnp.minimum(length, last.radius) / 2, radius)
    number = last.number + 1
    going = ~found & ~is_blind & (number < rule.max_steps)
    value = jnp.sum((new * unit) ** 2)
    return _Trial(point, value, foreseen * unit**2, radius, number, found, going)


@jax.custom_jvp
def _without_derivative(x: Vector) -> Vector:
    return x


@_without_derivative.defjvp
def _refuse(primals: tuple, tangents: tuple) -> NoReturn:
    raise TypeError(
        "A step of LevenbergMarquardt has no derivative. Differentiate eqopt.minimize instead."
    )
