"""Find out whether a point is a minimum, by trying Newton's step from it.

Standing still proves nothing, since uneven units, a tiny learning rate or a wrong gradient also
bring an optimizer to rest. Newton's step does not depend on units. If the loss falls along it,
this is no minimum. If the step promises a fall that does not come, the gradient is wrong.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._math import Count, Flag, Named, Scalar, divide, norm
from ..._math.derivatives import VectorFunction, gradient_of, hessian_at
from ..._math.vector import Vector, as_vector, matrix_of
from ..point import Point
from .curvature import equilibrating_units, newton_by_eigenvalues, newton_by_products
from .problem import Landscape, Problem

LARGEST_DENSE = 64  # the most numbers to train for which the whole Hessian is worked out

_LENGTHS = 4.0 ** np.arange(1, -13, -1)  # the multiples of Newton's step that are tried
_EVEN = 30  # units within this factor of each other are treated as equal


class Review(NamedTuple):
    """What Newton's step shows.

    Attributes:
        units: For `ctx.units`.
        lower: The lowest point that was found.
        can_fall: Whether that is lower by more than rounding.
        is_minimum: Whether it is not, and the derivatives agree.
        is_precise: Whether the parameters themselves are right to working precision.
    """

    units: Named
    lower: Named
    can_fall: Flag
    is_minimum: Flag
    is_precise: Flag


class _Newton(NamedTuple):
    """The points to try are `proximal(origin + length * move, steps)`."""

    origin: Vector
    move: Vector
    steps: Vector
    promise: Scalar


def reviewed(problem: Problem, params: Named, start: Point, eps: float) -> Review:
    landscape = Landscape(problem, params)
    x = as_vector(landscape.like)
    value = landscape.total(x)
    gradient_at = jax.jit(gradient_of(landscape.merit, x))
    gradient = gradient_at(x)
    hessian, curvatures = _with_diagonal(hessian_at(gradient_at, x), x)
    units = _units(x, value, gradient, curvatures)
    newton = _newton_step(landscape, x, value, gradient, hessian, units)

    def point_at(length: Scalar) -> Vector:
        return landscape.proximal(newton.origin + length * newton.move, newton.steps)

    # A parameter that has fled to a plateau has no slope to show the way back.
    first = as_vector(start.params, x.dtype)
    distance = abs(x - first)
    has_fled = distance * (abs(gradient) + distance * curvatures) <= eps**0.5 * abs(value)

    def candidate(index: Count) -> Vector:
        is_retreat, rung = jnp.divmod(index, len(_LENGTHS))
        length = jnp.asarray(_LENGTHS, x.dtype)[rung]
        retreat = jnp.where(has_fled, first + length / 16 * (x - first), x)
        retreat = landscape.proximal(retreat, jnp.zeros_like(x))
        return jnp.where(is_retreat > 0, retreat, point_at(length))

    indices = jnp.arange(2 * len(_LENGTHS))
    falls = value - lax.map(lambda index: landscape.total(candidate(index)), indices)
    falls = jnp.where(jnp.isfinite(falls), falls, -jnp.inf)
    lower = candidate(jnp.argmax(falls))
    by_newton, by_retreat = jnp.max(falls.reshape(2, -1), axis=1)

    # An entry that should be 0 can be only as precise as the others, in their common units.
    common_size = units * norm(x / units)

    def is_near(other: Vector, tolerance: float) -> Flag:
        sizes = abs(x) + eps ** (1 / 3) * common_size
        return jnp.all(abs(other - x) <= tolerance * sizes + 4 * eps * common_size)

    # A solver goes on to working precision. Steps of a fixed length round away much sooner.
    tolerance = 16 * eps if problem.finds_step_length else eps**0.5
    target = point_at(jnp.ones((), x.dtype))
    gain = jnp.minimum(by_newton, newton.promise)  # noise in the loss is no gain
    can_fall = (gain > tolerance * abs(value)) & ~is_near(lower, tolerance)
    can_fall |= jnp.any(has_fled) & (by_retreat > eps ** (1 / 3) * abs(value))
    fall_so_far = start.value.astype(x.dtype) - value
    is_negligible = newton.promise <= jnp.maximum(eps**0.5 * abs(value), eps * fall_so_far)
    is_minimum = ~can_fall & (is_negligible | is_near(target, eps ** (1 / 3)))
    is_precise = is_near(target, tolerance)

    at_origin = _is_nearly_at_a_minimum_at_zero(landscape, gradient_at, value, start, eps)
    if problem.may_be_moved:
        at_origin &= jnp.any(x != 0)
        lower, can_fall = jnp.where(at_origin, 0, lower), can_fall | at_origin
        is_minimum &= ~at_origin
    else:
        is_minimum |= at_origin

    is_even = jnp.max(units) <= _EVEN * jnp.min(units)
    units = jnp.where(is_even, jnp.min(units), units)
    lower = problem.stored(landscape.params(lower))
    return Review(landscape.real_entries(units), lower, can_fall, is_minimum, is_precise)


def _with_diagonal(hessian: VectorFunction, x: Vector) -> tuple[VectorFunction, Vector]:
    """Products with the Hessian, and the size of its diagonal."""
    if x.size > LARGEST_DENSE:
        return hessian, divide(1, equilibrating_units(hessian, x)) ** 2
    matrix = matrix_of(hessian, x)
    matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)
    return lambda v: matrix @ v, abs(jnp.diag(matrix))


def _units(x: Vector, value: Scalar, gradient: Vector, curvatures: Vector) -> Vector:
    """Units in which the loss has a curvature of about 1 along each entry."""
    # Where the loss is nearly straight, take the parabola with its slope that touches 0.
    level = jnp.sqrt(2 * abs(value))
    roots = jnp.fmax(jnp.sqrt(curvatures), divide(abs(gradient), level))
    guess = jnp.where(level > 0, level, 1) / jnp.where(x == 0, 1, abs(x))
    is_known = (roots > 0) & (roots < jnp.inf)
    limit = float(jnp.finfo(x.dtype).max) ** 0.45  # so that the squares are finite
    return jnp.clip(1 / jnp.where(is_known, roots, guess), 1 / limit, limit)


def _newton_step(
    landscape: Landscape,
    x: Vector,
    value: Scalar,
    gradient: Vector,
    hessian: VectorFunction,
    units: Vector,
) -> _Newton:
    """Newton's step for `y`, where the parameters are `proximal(y)`.

    The derivative of the proximal map leaves out what a bound or a penalty holds in place, and
    brings in the curvature of a ball. Without either, `y` is the parameters.
    """
    steps = landscape.shared_steps(units**2 / 8)
    origin, rest = x, jnp.zeros_like(value)
    slope, product = gradient, hessian
    if not landscape.problem.is_unrestricted:
        if not landscape.problem.is_separable:
            steps = jnp.full_like(steps, jnp.min(steps))
        origin = x - steps * gradient
        nearest, free = jax.linearize(lambda y: landscape.proximal(y, steps), origin)
        slope = free(hessian(nearest - x) + (x - nearest) / steps)
        rest = (x - nearest) @ ((x - nearest) / steps)

        def restricted(v: Vector) -> Vector:
            return free(hessian(free(v)) + (v - free(v)) / steps)

        product = restricted

    def in_units(v: Vector) -> Vector:
        return units * product(units * v)

    if x.size <= LARGEST_DENSE:
        level = jnp.where(value == 0, 1, abs(value))
        move = units * newton_by_eigenvalues(in_units, units * slope, level)
    else:
        move = units * newton_by_products(in_units, units * slope)
    promise = rest + jnp.maximum(abs(slope @ move), abs(move @ product(move))) / 2
    return _Newton(origin, move, steps, promise)


def _is_nearly_at_a_minimum_at_zero(
    landscape: Landscape, gradient_at: VectorFunction, value: Scalar, start: Point, eps: float
) -> Flag:
    """Floating-point numbers get ever finer towards 0, so only the start can say what is near."""
    x = as_vector(landscape.like)
    first = as_vector(start.params, x.dtype)
    zeros = jnp.zeros_like(x)
    has_shrunk = jnp.all((abs(x) <= eps ** (1 / 3) * abs(first)) | (first == 0))
    has_shrunk &= jnp.max(abs(x)) <= eps ** (1 / 3) * jnp.max(abs(first))
    is_allowed = jnp.all(landscape.proximal(zeros, jnp.ones_like(x)) == 0)
    is_flat = jnp.all(gradient_at(zeros) == 0)
    return (
        has_shrunk & jnp.any(first != 0) & is_allowed & is_flat & (landscape.total(zeros) <= value)
    )
