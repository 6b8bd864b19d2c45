"""Find out whether a point is a minimum, by trying Newton's step from it.

That an optimizer has stopped moving proves nothing, because poorly scaled parameters, a tiny
learning rate or a wrong gradient stop it too. Newton's step does not depend on the scaling. If the
loss falls along it, the point is no minimum. If it predicts a decrease that does not happen, the
gradient is wrong.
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
from .flat_problem import FlatProblem
from .problem import Problem

MAX_DENSE_HESSIAN = 64  # the most trainable numbers for which the whole Hessian is computed

_LENGTHS = 4.0 ** np.arange(1, -13, -1)  # the multiples of Newton's step that are tried
_EQUAL_UNITS = 30  # units within this factor of each other are treated as equal


class NewtonTest(NamedTuple):
    """What Newton's step shows about a point.

    Attributes:
        units: A diagonal preconditioner, for `ctx.units`.
        lowest: The lowest point that was tried.
        found_lower: Whether the loss there is lower by more than rounding error.
        is_minimum: Whether no lower point was found, and none was predicted either.
        is_precise: Whether the parameters themselves are right to working precision.
    """

    units: Named
    lowest: Named
    found_lower: Flag
    is_minimum: Flag
    is_precise: Flag


class _NewtonStep(NamedTuple):
    """The points to try are `proximal(origin + length * move, steps)`."""

    origin: Vector
    move: Vector
    steps: Vector
    predicted_decrease: Scalar


def newton_test(problem: Problem, params: Named, start: Point, eps: float) -> NewtonTest:
    flat = FlatProblem(problem, params)
    x = as_vector(flat.like)
    value = flat.penalised_merit(x)
    gradient_at = jax.jit(gradient_of(flat.merit, x))
    gradient = gradient_at(x)
    hessian, curvatures = _with_diagonal(hessian_at(gradient_at, x), x)
    units = _units(x, value, gradient, curvatures)
    newton = _newton_step(flat, x, value, gradient, hessian, units)

    def along_newton(length: Scalar) -> Vector:
        return flat.proximal(newton.origin + length * newton.move, newton.steps)

    # A parameter that has run off to a plateau has no slope that shows the way back. So points on
    # the way back to its start are tried as well.
    first = as_vector(start.params, x.dtype)
    distance = abs(x - first)
    is_on_plateau = distance * (abs(gradient) + distance * curvatures) <= eps**0.5 * abs(value)

    def candidate(index: Count) -> Vector:
        """First the points along Newton's step, and then as many on the way back."""
        is_way_back, position = jnp.divmod(index, len(_LENGTHS))
        length = jnp.asarray(_LENGTHS, x.dtype)[position]
        way_back = jnp.where(is_on_plateau, first + length / 16 * (x - first), x)
        return jnp.where(is_way_back > 0, flat.projected(way_back), along_newton(length))

    indices = jnp.arange(2 * len(_LENGTHS))
    decreases = value - lax.map(lambda index: flat.penalised_merit(candidate(index)), indices)
    decreases = jnp.where(jnp.isfinite(decreases), decreases, -jnp.inf)
    lowest = candidate(jnp.argmax(decreases))
    newton_decrease, way_back_decrease = jnp.max(decreases.reshape(2, -1), axis=1)

    # An entry that should be 0 can be only as precise as the other entries are.
    common_size = units * norm(x / units)

    def is_near(other: Vector, tolerance: float) -> Flag:
        sizes = abs(x) + eps ** (1 / 3) * common_size
        return jnp.all(abs(other - x) <= tolerance * sizes + 4 * eps * common_size)

    # A solver reaches working precision. The small steps of other optimizers round away sooner.
    tolerance = 16 * eps if problem.finds_step_length else eps**0.5
    # Any decrease beyond the predicted one is put down to noise in the loss.
    decrease = jnp.minimum(newton_decrease, newton.predicted_decrease)
    found_lower = (decrease > tolerance * abs(value)) & ~is_near(lowest, tolerance)
    found_lower |= jnp.any(is_on_plateau) & (way_back_decrease > eps ** (1 / 3) * abs(value))

    target = along_newton(jnp.ones((), x.dtype))
    decrease_so_far = start.value.astype(x.dtype) - value
    negligible = jnp.maximum(eps**0.5 * abs(value), eps * decrease_so_far)
    predicts_little = (newton.predicted_decrease <= negligible) | is_near(target, eps ** (1 / 3))
    is_minimum = ~found_lower & predicts_little
    is_precise = is_near(target, tolerance)

    tends_to_zero = _tends_to_a_minimum_at_zero(flat, gradient_at, value, start, eps)
    if problem.can_jump:
        jumps_to_zero = tends_to_zero & jnp.any(x != 0)
        lowest = jnp.where(jumps_to_zero, 0, lowest)
        found_lower |= jumps_to_zero
        is_minimum &= ~jumps_to_zero
    else:
        is_minimum |= tends_to_zero

    are_equal = jnp.max(units) <= _EQUAL_UNITS * jnp.min(units)
    units = jnp.where(are_equal, jnp.min(units), units)
    lowest = problem.in_model_dtypes(flat.params(lowest))
    return NewtonTest(flat.real_entries(units), lowest, found_lower, is_minimum, is_precise)


def _with_diagonal(hessian: VectorFunction, x: Vector) -> tuple[VectorFunction, Vector]:
    """Products with the Hessian, and the magnitudes of its diagonal, or estimates of them."""
    if x.size > MAX_DENSE_HESSIAN:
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
    flat: FlatProblem,
    x: Vector,
    value: Scalar,
    gradient: Vector,
    hessian: VectorFunction,
    units: Vector,
) -> _NewtonStep:
    """Newton's step for `y`, where the parameters are `proximal(y)`.

    The derivative of the proximal map leaves out what a bound or a penalty holds in place, and
    brings in the curvature of a ball. Without either, `y` is the parameters.
    """
    steps = flat.shared_steps(units**2 / 8)
    origin = x
    slope, product = gradient, hessian
    proximal_decrease = jnp.zeros_like(value)  # what one proximal gradient step would gain
    if not flat.problem.is_unrestricted:
        if not flat.problem.is_separable:
            steps = jnp.full_like(steps, jnp.min(steps))
        origin = x - steps * gradient
        nearest, free = jax.linearize(lambda y: flat.proximal(y, steps), origin)
        slope = free(hessian(nearest - x) + (x - nearest) / steps)
        proximal_decrease = (x - nearest) @ ((x - nearest) / steps)

        def restricted(v: Vector) -> Vector:
            return free(hessian(free(v)) + (v - free(v)) / steps)

        product = restricted

    def in_units(v: Vector) -> Vector:
        return units * product(units * v)

    if x.size <= MAX_DENSE_HESSIAN:
        level = jnp.where(value == 0, 1, abs(value))
        move = units * newton_by_eigenvalues(in_units, units * slope, level)
    else:
        move = units * newton_by_products(in_units, units * slope)
    predicted = proximal_decrease + jnp.maximum(abs(slope @ move), abs(move @ product(move))) / 2
    return _NewtonStep(origin, move, steps, predicted)


def _tends_to_a_minimum_at_zero(
    flat: FlatProblem, gradient_at: VectorFunction, value: Scalar, start: Point, eps: float
) -> Flag:
    """Whether 0 is a minimum, and the parameters have become tiny compared with their start.

    Floating-point numbers get ever finer towards 0, so such a run would never stop making progress.
    """
    x = as_vector(flat.like)
    first = as_vector(start.params, x.dtype)
    zeros = jnp.zeros_like(x)
    has_shrunk = jnp.all((abs(x) <= eps ** (1 / 3) * abs(first)) | (first == 0))
    has_shrunk &= jnp.max(abs(x)) <= eps ** (1 / 3) * jnp.max(abs(first))
    is_allowed = jnp.all(flat.proximal(zeros, jnp.ones_like(x)) == 0)
    is_stationary = jnp.all(gradient_at(zeros) == 0)
    is_no_higher = flat.penalised_merit(zeros) <= value
    return has_shrunk & jnp.any(first != 0) & is_allowed & is_stationary & is_no_higher
