"""Solve the trust-region subproblem: minimise `|residuals + J @ move|` within a radius."""

import abc
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._math import Count, Flag, Scalar, divide, while_loop
from ..._math.bounds import Limits
from ..._math.derivatives import Linearized
from ..._math.vector import Matrix, Vector
from .svd import SVD, svd

_RADIUS_TOLERANCE = 1.1  # a step may exceed the radius by this factor
_MAX_DAMPING_ITERATIONS = 30
_MIN_CG_ITERATIONS = 20
_MAX_CG_ITERATIONS = 2000
_MIN_RELATIVE_DECREASE = 0.01  # of one iteration of conjugate gradients, relative to their mean


class DampedInverse(NamedTuple):
    """The damped inverse of a Jacobian, `(J'J + damping)^-1 J'`, stored as the thin SVD of `J`.

    The SVD suits both tall and wide matrices, does not square the condition number, and can be
    reused for any damping.
    """

    factors: SVD
    damping: Scalar

    def times(self, residuals: Vector) -> Vector:
        left, values, right = self.factors
        gains = divide(values, values**2 + self.damping)
        return (gains * (left @ residuals)) @ right


class Step(NamedTuple):
    """A step that lowers `|residuals + J @ move|`."""

    move: Vector
    is_free: Bool[Array, " n"]  # the entries that it was solved for
    is_damped: Flag  # whether the radius shortened it
    inverse: DampedInverse | None  # for the free entries, if the Jacobian is dense


class AbstractJacobian(eqx.Module):
    """A Jacobian `J`, in the units in which a step's length is measured."""

    @abc.abstractmethod
    def times(self, move: Vector) -> Vector:
        """`J @ move`."""

    def curvature(self, move: Vector) -> Scalar:
        """`|J @ move|^2`."""
        return jnp.sum(self.times(move) ** 2)

    @abc.abstractmethod
    def restricted(self, is_free: Bool[Array, " n"]) -> Self:
        """The Jacobian with zeros in the columns that are not free."""

    @abc.abstractmethod
    def step(self, residuals: Vector, radius: Scalar) -> Step:
        """The best step that is not much longer than `radius`."""


class DenseJacobian(AbstractJacobian):
    """A Jacobian that is stored as a matrix, with its singular value decomposition."""

    matrix: Matrix
    is_free: Bool[Array, " n"]  # the columns that are not zero
    factors: SVD

    def __init__(self, matrix: Matrix, is_free: Bool[Array, " n"]):
        factors = svd(matrix)
        is_noise = factors.values <= 4 * jnp.finfo(matrix.dtype).eps * jnp.max(factors.values)
        self.matrix = matrix
        self.is_free = is_free
        self.factors = factors._replace(values=jnp.where(is_noise, 0, factors.values))

    def times(self, move: Vector) -> Vector:
        return self.matrix @ move

    def curvature(self, move: Vector) -> Scalar:
        _, values, right = self.factors
        return jnp.sum((values * (right @ move)) ** 2)

    def restricted(self, is_free: Bool[Array, " n"]) -> Self:
        return type(self)(jnp.where(is_free[None], self.matrix, 0), is_free)

    def step(self, residuals: Vector, radius: Scalar) -> Step:
        inverse = DampedInverse(self.factors, _damping(self.factors, residuals, radius))
        # The SVD's rounding must not move the other entries.
        move = jnp.where(self.is_free, -inverse.times(residuals), 0)
        return Step(move, self.is_free, inverse.damping > 0, inverse)


class _Damping(NamedTuple):
    value: Scalar
    iterations: Count


def _damping(factors: SVD, residuals: Vector, radius: Scalar) -> Scalar:
    """The damping that shortens the step to `radius`, by Moré's iteration."""
    squares = factors.values**2
    gradient = factors.values * (factors.left @ residuals) / radius

    def is_too_long(damping: _Damping) -> Flag:
        step = divide(gradient, squares + damping.value)
        return (jnp.sum(step**2) > _RADIUS_TOLERANCE**2) & (
            damping.iterations < _MAX_DAMPING_ITERATIONS
        )

    def newton(damping: _Damping) -> _Damping:
        step = divide(gradient, squares + damping.value)
        length = jnp.linalg.norm(step)
        slope = jnp.sum(divide((step / length) ** 2, squares + damping.value))
        return _Damping(damping.value + (length - 1) / slope, damping.iterations + 1)

    # Start from the damping that keeps each single component within the radius.
    least = jnp.max(abs(gradient) - squares, initial=0)
    return while_loop(is_too_long, newton, _Damping(least, jnp.int32(0))).value


class _Iterate(NamedTuple):
    move: Vector
    residuals: Vector  # of the linear model, after the move
    direction: Vector
    slope: Scalar  # the squared norm of the model's gradient
    decrease: Scalar  # of the model, over all iterations so far
    number: Count
    is_on_boundary: Flag
    keep_going: Flag


class MatrixFreeJacobian(AbstractJacobian):
    """A Jacobian that is known only by its products. Conjugate gradients find its steps.

    Attributes:
        linear: The products, in the units of the parameters.
        factors: A factor on each column, as a preconditioner. A factor of 0 leaves a column out.
        noise: The rounding error of the loss. A smaller decrease is not worth another product.
    """

    linear: Linearized
    factors: Vector
    noise: Scalar

    def times(self, move: Vector) -> Vector:
        return self.linear.push(self.factors * move)

    def restricted(self, is_free: Bool[Array, " n"]) -> Self:
        return type(self)(self.linear, jnp.where(is_free, self.factors, 0), self.noise)

    def step(self, residuals: Vector, radius: Scalar) -> Step:
        """Steihaug's method: the iterates grow in length, so stop on reaching `radius`."""

        def descent(residuals: Vector) -> Vector:
            return -self.factors * self.linear.pull(residuals)

        def iterate(last: _Iterate) -> _Iterate:
            change = self.times(last.direction)
            best = divide(last.slope, change @ change)
            furthest = _distance_to_boundary(last.move, last.direction, radius)
            length = jnp.minimum(best, furthest)
            residuals = last.residuals + length * change
            downhill = descent(residuals)
            slope = downhill @ downhill

            # Nash and Sofer's test: stop once an iteration adds little to those before it.
            step_decrease = length * (2 * last.slope - length * (change @ change))
            decrease = last.decrease + step_decrease
            number = last.number + 1
            mean_decrease = jnp.maximum(decrease, self.noise) / number.astype(decrease.dtype)
            is_worthwhile = (step_decrease > _MIN_RELATIVE_DECREASE * mean_decrease) | (
                number < _MIN_CG_ITERATIONS
            )
            is_on_boundary = best >= furthest
            keep_going = is_worthwhile & ~is_on_boundary & (slope > negligible_slope)
            keep_going &= number < _MAX_CG_ITERATIONS

            move = last.move + length * last.direction
            direction = downhill + divide(slope, last.slope) * last.direction
            return _Iterate(
                move, residuals, direction, slope, decrease, number, is_on_boundary, keep_going
            )

        downhill = descent(residuals)
        slope = downhill @ downhill
        negligible_slope = (8 * jnp.finfo(slope.dtype).eps) ** 2 * slope
        first = _Iterate(
            move=jnp.zeros_like(downhill),
            residuals=residuals,
            direction=downhill,
            slope=slope,
            decrease=jnp.zeros_like(slope),
            number=jnp.int32(0),
            is_on_boundary=jnp.array(False),
            keep_going=slope > 0,
        )
        last = while_loop(lambda last: last.keep_going, iterate, first)
        return Step(last.move, self.factors != 0, last.is_on_boundary, None)


def _distance_to_boundary(start: Vector, direction: Vector, radius: Scalar) -> Scalar:
    """The multiple of `direction` that leads from `start` to the sphere of this radius."""
    length = jnp.linalg.norm(direction)
    along = start @ divide(direction, length) / radius
    room = jnp.maximum(1 - jnp.sum((start / radius) ** 2), 0)
    return divide(radius * (jnp.sqrt(along**2 + room) - along), length)


def bounded_step(
    jacobian: AbstractJacobian, residuals: Vector, radius: Scalar, limits: Limits | None
) -> Step:
    """The best step within `radius` whose entries also stay within `limits`.

    An entry that would cross a limit is fixed there, and the others are solved for again.
    """
    first = jacobian.step(residuals, radius)
    if limits is None:
        return first

    def is_outside(step: Step) -> Bool[Array, " n"]:
        return (step.move < limits.lower) | (step.move > limits.upper)

    def fix_at_limits(step: Step) -> Step:
        is_free = step.is_free & ~is_outside(step)
        fixed_move = jnp.where(is_free, 0, jnp.clip(step.move, *limits))
        step = jacobian.restricted(is_free).step(residuals + jacobian.times(fixed_move), radius)
        return step._replace(move=jnp.where(is_free, step.move, fixed_move), is_free=is_free)

    return while_loop(lambda step: jnp.any(is_outside(step)), fix_at_limits, first)
