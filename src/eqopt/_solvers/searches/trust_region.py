"""The linear model of least squares, minimised within a radius and within bounds."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._math import Scalar, divide, while_loop
from ..._math.vector import Matrix, Vector
from .svd import svd

_TOO_LONG = 1.1  # a step may exceed the radius by this factor
_MOST_ITERATIONS = 30


class Inverse(NamedTuple):
    """The damped inverse of a Jacobian, `(J'J + damping)^-1 J'`, held as the thin SVD of `J`.

    That works in the smaller of its two spaces, never squares its condition number, and
    makes every further damping free.
    """

    left: Matrix
    values: Vector
    right: Matrix
    damping: Scalar

    @classmethod
    def of(cls, jacobian: Matrix) -> Self:
        left, values, right = svd(jacobian)
        is_noise = values <= 4 * jnp.finfo(values.dtype).eps * jnp.max(values)
        return cls(left, jnp.where(is_noise, 0, values), right, jnp.zeros_like(values[0]))

    def times(self, residuals: Vector) -> Vector:
        gains = divide(self.values, self.values**2 + self.damping)
        return (gains * (self.left @ residuals)) @ self.right

    def within(self, radius: Scalar, residuals: Vector) -> Self:
        """With the damping that shortens `times(residuals)` to `radius`, by Moré's iteration."""
        pull = self.values * (self.left @ residuals) / radius

        def step(damping: Scalar) -> Vector:
            return divide(pull, self.values**2 + damping)

        def is_too_long(carry: tuple) -> Bool[Array, ""]:
            return (jnp.sum(step(carry[0]) ** 2) > _TOO_LONG**2) & (carry[1] < _MOST_ITERATIONS)

        def newton(carry: tuple) -> tuple:
            damping, iterations = carry
            length = jnp.linalg.norm(p := step(damping))
            slope = jnp.sum(divide((p / length) ** 2, self.values**2 + damping))
            return damping + (length - 1) / slope, iterations + 1

        least = jnp.max(abs(pull) - self.values**2, initial=0)  # no one entry may be too long
        return self._replace(damping=while_loop(is_too_long, newton, (least, jnp.int32(0)))[0])


@jax.jit
def bounded_step(
    jacobian: Matrix,
    inverse: Inverse,
    residuals: Vector,
    radius: Scalar,
    room: tuple[Vector, Vector] | None,
) -> tuple[Vector, Inverse, Bool[Array, " n"]]:
    """The step, the inverse for the entries that it leaves free, and which those are.

    `room` is how far each entry may go either way. One that would go further stops there,
    and the others are solved for again.
    """
    inverse = inverse.within(radius, residuals)
    free = jnp.any(jacobian != 0, axis=0)  # the SVD's rounding must not move the others
    first = jnp.where(free, -inverse.times(residuals), 0), inverse, free
    if room is None:
        return first

    def leaves(carry: tuple) -> Bool[Array, " n"]:
        return (carry[0] < room[0]) | (carry[0] > room[1])

    def pin(carry: tuple) -> tuple:
        free = carry[2] & ~leaves(carry)
        pinned = jnp.where(free, 0, jnp.clip(carry[0], *room))
        rest = residuals + jacobian @ pinned
        inverse = Inverse.of(jnp.where(free[None], jacobian, 0)).within(radius, rest)
        return jnp.where(free, -inverse.times(rest), pinned), inverse, free

    return while_loop(lambda carry: jnp.any(leaves(carry)), pin, first)
