"""The derivative of a minimum, by the implicit function theorem.

A minimum solves a set of equations: the gradient of the Lagrangian is balanced by any bounds, sets
and penalties, and the constraints that are tight hold. Its derivative keeps them solved.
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
from .problem import Landscape, Problem, rounding

_LARGEST_DIRECT = 2048  # unknowns, above which the linear system is solved by iteration
_ACCURATE = 64  # a curvature within this factor of its rounding gives no usable derivative


class Minimum(NamedTuple):
    params: Named
    value: Scalar
    multipliers: Vector  # empty without constraints


@eqx.filter_custom_jvp
def with_derivative(minimum: Minimum, problem: Problem, start: Named, converged: Flag) -> Minimum:
    """`minimum`, moving with `problem` so that it stays one. NaN unless the run converged."""
    return minimum


@with_derivative.def_jvp
def _differentiate(primals: tuple, tangents: tuple) -> tuple[Minimum, Minimum]:
    _, problem, _, converged = primals
    _, problem_tangent, start_tangent, _ = tangents
    minimum = with_derivative(*primals)
    with highest_precision():
        moves = _Equations(minimum, problem).derivative(problem, problem_tangent)

    # A run that stopped short depends on everything, its start and its optimizer too.
    inputs = filter(is_inexact_array, jax.tree.leaves((problem_tangent, start_tangent)))
    poison = total(jnp.sum(x.real) for x in inputs)
    poison *= jnp.where(converged, 0, jnp.nan).astype(poison.dtype)

    def poisoned(x: jax.Array, move: jax.Array | None) -> jax.Array:
        spread = jnp.broadcast_to(poison.astype(x.dtype), x.shape)
        return spread if move is None else move + spread

    return minimum, jax.tree.map(poisoned, minimum, moves)


class _Equations:
    """The unknowns are the multipliers, and a `y` for which the parameters are `proximal(y)`."""

    def __init__(self, minimum: Minimum, problem: Problem):
        self._minimum = minimum
        self._x = as_vector(Landscape(problem, minimum.params).like)
        self._is_tight = jnp.zeros(0, bool)
        if problem.constrained_optimizer is not None:
            is_inequality = problem.constrained_optimizer.is_inequality()
            self._is_tight = (minimum.multipliers > 0) | ~is_inequality

        def gradient(x: Vector) -> Vector:
            return self._gradient(x, minimum.multipliers, problem)

        if not has_forward_mode(gradient, self._x):
            raise TypeError(
                "The derivative of a minimum needs the loss's second derivative in forward mode, "
                "which a custom_vjp in it forbids. Use a custom_jvp, or with diffrax pass "
                "adjoint=diffrax.ForwardMode()."
            )
        self._y = self._x
        self._steps = jnp.ones_like(self._x)
        if not problem.is_unrestricted:
            self._steps = lax.stop_gradient(self._visible_steps(gradient, problem))
            self._y = self._x - self._steps * gradient(self._x)
        _, self._free = jax.linearize(lambda y: self._params(y, problem), self._y)

    def derivative(self, problem: Problem, tangent: Problem) -> Minimum:
        unknowns = jnp.concatenate([self._y, self._minimum.multipliers])
        _, push = eqx.filter_jvp(self._imbalance, (unknowns, problem), (None, tangent))
        shift = None
        if push is not None and unknowns.size:
            _, linear = jax.linearize(lambda z: self._imbalance(z, problem), unknowns)
            shift = _solve(linear, -push, is_definite=problem.constraints is None)
        _, moves = eqx.filter_jvp(self._outputs, (unknowns, problem), (shift, tangent))
        return moves

    def _imbalance(self, unknowns: Vector, problem: Problem) -> Vector:
        """Zero at the minimum. Leaving out what is held in place makes its Jacobian symmetric."""
        y, multipliers = jnp.split(unknowns, [self._x.size])
        x = self._params(y, problem)
        forces = self._gradient(x, multipliers, problem)
        if not problem.is_unrestricted:
            forces = self._free(forces + (y - x) / self._steps)
        return jnp.concatenate([forces, self._tight_values(x, problem)])

    def _outputs(self, unknowns: Vector, problem: Problem) -> Minimum:
        y, multipliers = jnp.split(unknowns, [self._x.size])
        params = as_tree(self._params(y, problem), self._minimum.params)
        return Minimum(params, problem.value(params).astype(self._minimum.value.dtype), multipliers)

    def _params(self, y: Vector, problem: Problem) -> Vector:
        return Landscape(problem, self._minimum.params).proximal(y, self._steps)

    def _tight_values(self, x: Vector, problem: Problem) -> Vector:
        if problem.constraints is None:
            return x[:0]
        params = Landscape(problem, self._minimum.params).params(x)
        return jnp.where(self._is_tight, problem.constraint_values(params), 0)

    def _gradient(self, x: Vector, multipliers: Vector, problem: Problem) -> Vector:
        def lagrangian(x: Vector) -> Scalar:
            value = problem.value(Landscape(problem, self._minimum.params).params(x))
            return value.astype(x.dtype) + multipliers @ self._tight_values(x, problem)

        return gradient_of(lagrangian, x)(x)

    def _visible_steps(self, gradient_at: VectorFunction, problem: Problem) -> Vector:
        """Steps down the gradient that show what is held in place, and go no further."""
        x = self._x
        eps = float(jnp.finfo(x.dtype).eps)
        gradient, bent = jax.jvp(gradient_at, (x,), (probe(0, x),))
        if problem.is_separable:
            moves = 4 * rounding(x, self._minimum.value, gradient)
            moves = jnp.where(moves > 0, moves, eps**2)
            steps = divide(moves, abs(gradient), otherwise=eps)
            return Landscape(problem, self._minimum.params).shared_steps(steps)
        # The curvature of a ball is the difference of two terms, so the step must be long.
        curvature = norm(bent) / x.size**0.5
        inverse = jnp.maximum(curvature, divide(norm(gradient), norm(x)))
        return jnp.broadcast_to(divide(1, inverse, otherwise=1), x.shape)


def _solve(linear: VectorFunction, target: Vector, is_definite: bool) -> Vector:
    eps = float(jnp.finfo(target.dtype).eps)

    def directly(linear: VectorFunction, target: Vector) -> Vector:
        _, directions, values, noise = diagonalised(linear, target)
        is_ignored = abs(values) <= noise  # the loss does not depend on such a direction
        is_accurate = jnp.all(is_ignored | (abs(values) > _ACCURATE * noise))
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

    solve = directly if target.size <= _LARGEST_DIRECT else by_iteration
    return lax.custom_linear_solve(linear, target, solve, solve, symmetric=True)
