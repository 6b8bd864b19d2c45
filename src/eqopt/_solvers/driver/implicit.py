"""The derivative of a minimum, by the implicit function theorem.

A minimum satisfies the optimality conditions: the gradient of the Lagrangian is cancelled by any
bounds, sets and penalties, and the active constraints are 0. When the problem changes, the minimum
moves so that these equations still hold, which takes one linear solve.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg, gmres

from ..._math import Flag, Named, Scalar, divide, is_inexact_array, norm, total
from ..._math.derivatives import (
    VectorFunction,
    gradient_of,
    has_forward_mode,
    highest_precision,
    probe,
)
from ..._math.vector import Vector, as_tree, as_vector
from .curvature import diagonalised, equilibrating_units
from .flat_problem import FlatProblem
from .problem import Problem, negligible_move

_MAX_DIRECT_SOLVE = 2048  # unknowns, above which the linear system is solved by iteration
_MIN_SIGNAL_TO_NOISE = 64  # of a curvature, for the derivative to be accurate


class Minimum(NamedTuple):
    params: Named
    value: Scalar
    multipliers: Vector  # empty without constraints


@eqx.filter_custom_jvp
def with_derivative(minimum: Minimum, problem: Problem, start: Named, converged: Flag) -> Minimum:
    """`minimum`, with its derivative with respect to `problem`, which is NaN unless `converged`."""
    return minimum


@with_derivative.def_jvp
def _differentiate(primals: tuple, tangents: tuple) -> tuple[Minimum, Minimum]:
    _, problem, _, converged = primals
    _, problem_tangent, start_tangent, _ = tangents
    minimum = with_derivative(*primals)
    with highest_precision():
        moves = _OptimalityConditions(minimum, problem).derivative(problem, problem_tangent)

    # If the run did not converge, every derivative is NaN, even that with respect to the start.
    # The NaN multiplies all the tangents, so that it also appears in reverse mode.
    inputs = filter(is_inexact_array, jax.tree.leaves((problem_tangent, start_tangent)))
    nan_or_zero = total(jnp.sum(x.real) for x in inputs)
    nan_or_zero *= jnp.where(converged, 0, jnp.nan).astype(nan_or_zero.dtype)

    def with_nan_unless_converged(x: jax.Array, move: jax.Array | None) -> jax.Array:
        spread = jnp.broadcast_to(nan_or_zero.astype(x.dtype), x.shape)
        return spread if move is None else move + spread

    return minimum, jax.tree.map(with_nan_unless_converged, minimum, moves)


class _OptimalityConditions:
    """The equations that a minimum satisfies.

    Their unknowns are the multipliers, and a vector `y` such that the parameters are `proximal(y)`.
    That covers bounds, sets and penalties alike. Without any of those, `y` is the parameters.
    """

    def __init__(self, minimum: Minimum, problem: Problem):
        self._minimum = minimum
        self._x = as_vector(self._flat(problem).like)
        self._is_active = jnp.zeros(0, bool)
        if problem.constrained_optimizer is not None:
            is_inequality = problem.constrained_optimizer.is_inequality()
            self._is_active = (minimum.multipliers > 0) | ~is_inequality

        def gradient(x: Vector) -> Vector:
            return self._gradient(x, minimum.multipliers, problem)

        if not has_forward_mode(gradient, self._x):
            raise TypeError(
                "The derivative of a minimum needs the loss's second derivative in forward mode, "
                "which a custom_vjp in the loss prevents. Use a custom_jvp, or with diffrax "
                "pass adjoint=diffrax.ForwardMode()."
            )
        self._y = self._x
        self._steps = jnp.ones_like(self._x)
        if not problem.is_unrestricted:
            self._steps = lax.stop_gradient(self._proximal_steps(gradient, problem))
            self._y = self._x - self._steps * gradient(self._x)
        _, self._free_part = jax.linearize(lambda y: self._params(y, problem), self._y)

    def derivative(self, problem: Problem, tangent: Problem) -> Minimum:
        unknowns = jnp.concatenate([self._y, self._minimum.multipliers])
        _, change = eqx.filter_jvp(self._optimality, (unknowns, problem), (None, tangent))
        shift = None
        if change is not None and unknowns.size:
            _, linear = jax.linearize(lambda z: self._optimality(z, problem), unknowns)
            shift = _solve(linear, -change, is_definite=problem.constraints is None)
        _, moves = eqx.filter_jvp(self._outputs, (unknowns, problem), (shift, tangent))
        return moves

    def _optimality(self, unknowns: Vector, problem: Problem) -> Vector:
        """Zero at the minimum. Dropping the fixed directions makes its Jacobian symmetric."""
        y, multipliers = jnp.split(unknowns, [self._x.size])
        x = self._params(y, problem)
        gradient = self._gradient(x, multipliers, problem)
        if not problem.is_unrestricted:
            gradient = self._free_part(gradient + (y - x) / self._steps)
        return jnp.concatenate([gradient, self._active_values(x, problem)])

    def _outputs(self, unknowns: Vector, problem: Problem) -> Minimum:
        y, multipliers = jnp.split(unknowns, [self._x.size])
        params = as_tree(self._params(y, problem), self._minimum.params)
        return Minimum(params, problem.value(params).astype(self._minimum.value.dtype), multipliers)

    def _flat(self, problem: Problem) -> FlatProblem:
        return FlatProblem(problem, self._minimum.params)

    def _params(self, y: Vector, problem: Problem) -> Vector:
        return self._flat(problem).proximal(y, self._steps)

    def _active_values(self, x: Vector, problem: Problem) -> Vector:
        if problem.constraints is None:
            return x[:0]
        params = self._flat(problem).params(x)
        return jnp.where(self._is_active, problem.constraint_values(params), 0)

    def _gradient(self, x: Vector, multipliers: Vector, problem: Problem) -> Vector:
        def lagrangian(x: Vector) -> Scalar:
            value = problem.value(self._flat(problem).params(x))
            return value.astype(x.dtype) + multipliers @ self._active_values(x, problem)

        return gradient_of(lagrangian, x)(x)

    def _proximal_steps(self, gradient_at: VectorFunction, problem: Problem) -> Vector:
        """Step sizes just long enough for a gradient step to reveal the active bounds and sets."""
        x = self._x
        eps = float(jnp.finfo(x.dtype).eps)
        gradient, gradient_change = jax.jvp(gradient_at, (x,), (probe(0, x),))
        if problem.is_separable:
            moves = 4 * negligible_move(x, self._minimum.value, gradient)
            moves = jnp.where(moves > 0, moves, eps**2)
            steps = divide(moves, abs(gradient), otherwise=eps)
            return self._flat(problem).shared_steps(steps)
        # A ball's curvature appears as a difference of two terms, which a short step would lose.
        curvature = norm(gradient_change) / x.size**0.5
        inverse = jnp.maximum(curvature, divide(norm(gradient), norm(x)))
        return jnp.broadcast_to(divide(1, inverse, otherwise=1), x.shape)


def _solve(linear: VectorFunction, target: Vector, is_definite: bool) -> Vector:
    eps = float(jnp.finfo(target.dtype).eps)

    def directly(linear: VectorFunction, target: Vector) -> Vector:
        found = diagonalised(linear, target)
        directions, values, noise = found.directions, found.values, found.noise
        is_ignored = abs(values) <= noise  # the loss does not depend on such a direction
        is_accurate = jnp.all(is_ignored | (abs(values) > _MIN_SIGNAL_TO_NOISE * noise))
        gains = jnp.where(is_ignored, 0, divide(1, values))
        return jnp.where(is_accurate, directions @ (gains * (target @ directions)), jnp.nan)

    def by_iteration(linear: VectorFunction, target: Vector) -> Vector:
        units = equilibrating_units(linear, target)

        def in_units(v: Vector) -> Vector:
            return units * linear(units * v)

        scaled = units * target
        if is_definite:
            solution, _ = cg(in_units, scaled, tol=eps**0.75)
        else:
            solution, _ = gmres(in_units, scaled, tol=eps**0.75, restart=50, maxiter=200)
        is_solved = norm(in_units(solution) - scaled) <= eps**0.5 * norm(scaled)
        return jnp.where(is_solved, units * solution, jnp.nan)

    solve = directly if target.size <= _MAX_DIRECT_SOLVE else by_iteration
    return lax.custom_linear_solve(linear, target, solve, solve, symmetric=True)
