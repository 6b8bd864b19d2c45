"""The linear model of least squares, minimised within a radius and within bounds."""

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

_TOO_LONG = 1.1  # a step may exceed the radius by this factor
_MOST_DAMPINGS = 30
_FEWEST_PRODUCTS = 20
_MOST_PRODUCTS = 2000
_WORTHWHILE = 0.01  # of the mean gain so far, for conjugate gradients to go on


class Inverse(NamedTuple):
    """The damped inverse of a Jacobian, `(J'J + damping)^-1 J'`, held as the thin SVD of `J`.

    That works in the smaller of its two spaces, never squares its condition number, and
    makes every further damping free.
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
    inverse: Inverse | None  # for the free entries, if further solutions cost nothing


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
        """With zeros in all other columns."""

    @abc.abstractmethod
    def step(self, residuals: Vector, radius: Scalar) -> Step:
        """The best step that is not much longer than `radius`."""


class HeldJacobian(AbstractJacobian):
    """A matrix, solved by its singular value decomposition."""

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
        inverse = Inverse(self.factors, _damping(self.factors, residuals, radius))
        # The SVD's rounding must not move the other entries.
        move = jnp.where(self.is_free, -inverse.times(residuals), 0)
        return Step(move, self.is_free, inverse.damping > 0, inverse)


class _Damping(NamedTuple):
    value: Scalar
    iterations: Count


def _damping(factors: SVD, residuals: Vector, radius: Scalar) -> Scalar:
    """The damping that shortens the step to `radius`, by Moré's iteration."""
    squares = factors.values**2
    pull = factors.values * (factors.left @ residuals) / radius

    def is_too_long(damping: _Damping) -> Flag:
        step = divide(pull, squares + damping.value)
        return (jnp.sum(step**2) > _TOO_LONG**2) & (damping.iterations < _MOST_DAMPINGS)

    def newton(damping: _Damping) -> _Damping:
        step = divide(pull, squares + damping.value)
        length = jnp.linalg.norm(step)
        slope = jnp.sum(divide((step / length) ** 2, squares + damping.value))
        return _Damping(damping.value + (length - 1) / slope, damping.iterations + 1)

    least = jnp.max(abs(pull) - squares, initial=0)  # no single entry may be too long
    return while_loop(is_too_long, newton, _Damping(least, jnp.int32(0))).value


class _Iterate(NamedTuple):
    move: Vector
    residuals: Vector  # of the linear model, after the move
    direction: Vector
    slope: Scalar  # the squared norm of the model's gradient
    gain: Scalar
    number: Count
    is_cut: Flag
    is_going: Flag


class JacobianProducts(AbstractJacobian):
    """A Jacobian that is known only by its products, solved by conjugate gradients.

    Attributes:
        linear: The products, in the units of the parameters.
        factors: One for each column. They precondition it, and 0 leaves a column out.
        noise: A gain that is too small to be worth any further product.
    """

    linear: Linearized
    factors: Vector
    noise: Scalar

    def times(self, move: Vector) -> Vector:
        return self.linear.push(self.factors * move)

    def restricted(self, is_free: Bool[Array, " n"]) -> Self:
        return type(self)(self.linear, jnp.where(is_free, self.factors, 0), self.noise)

    def step(self, residuals: Vector, radius: Scalar) -> Step:
        """Steihaug's method: the iterates grow in length, so stop at the one that leaves."""

        def descent(residuals: Vector) -> Vector:
            return -self.factors * self.linear.pull(residuals)

        def iterate(last: _Iterate) -> _Iterate:
            change = self.times(last.direction)
            best = divide(last.slope, change @ change)
            furthest = _reach(last.move, last.direction, radius)
            length = jnp.minimum(best, furthest)
            residuals = last.residuals + length * change
            downhill = descent(residuals)
            slope = downhill @ downhill

            # Nash and Sofer's test: stop once an iteration adds little to those before it.
            gained = length * (2 * last.slope - length * (change @ change))
            gain = last.gain + gained
            number = last.number + 1
            mean_gain = jnp.maximum(gain, self.noise) / number.astype(gain.dtype)
            is_worthwhile = (gained > _WORTHWHILE * mean_gain) | (number < _FEWEST_PRODUCTS)
            is_cut = best >= furthest
            is_going = is_worthwhile & ~is_cut & (slope > solved) & (number < _MOST_PRODUCTS)

            move = last.move + length * last.direction
            direction = downhill + divide(slope, last.slope) * last.direction
            return _Iterate(move, residuals, direction, slope, gain, number, is_cut, is_going)

        downhill = descent(residuals)
        slope = downhill @ downhill
        solved = (8 * jnp.finfo(slope.dtype).eps) ** 2 * slope
        first = _Iterate(
            move=jnp.zeros_like(downhill),
            residuals=residuals,
            direction=downhill,
            slope=slope,
            gain=jnp.zeros_like(slope),
            number=jnp.int32(0),
            is_cut=jnp.array(False),
            is_going=slope > 0,
        )
        last = while_loop(lambda last: last.is_going, iterate, first)
        return Step(last.move, self.factors != 0, last.is_cut, None)


def _reach(start: Vector, direction: Vector, radius: Scalar) -> Scalar:
    """The multiple of `direction` that leads from `start` to the sphere of this radius."""
    length = jnp.linalg.norm(direction)
    along = start @ divide(direction, length) / radius
    room = jnp.maximum(1 - jnp.sum((start / radius) ** 2), 0)
    return divide(radius * (jnp.sqrt(along**2 + room) - along), length)


def bounded_step(
    jacobian: AbstractJacobian, residuals: Vector, radius: Scalar, room: Limits | None
) -> Step:
    """`room` is how far each entry may go either way.

    An entry that would go further stops there, and the others are solved for again.
    """
    first = jacobian.step(residuals, radius)
    if room is None:
        return first

    def leaves(step: Step) -> Bool[Array, " n"]:
        return (step.move < room.lower) | (step.move > room.upper)

    def pin(step: Step) -> Step:
        is_free = step.is_free & ~leaves(step)
        pinned = jnp.where(is_free, 0, jnp.clip(step.move, *room))
        step = jacobian.restricted(is_free).step(residuals + jacobian.times(pinned), radius)
        return step._replace(move=jnp.where(is_free, step.move, pinned), is_free=is_free)

    return while_loop(lambda step: jnp.any(leaves(step)), pin, first)
