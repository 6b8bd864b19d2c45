"""The derivative of a minimum, by the implicit function theorem."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import bicgstab, cg

from ..._math import Named, Scalar, widened
from ..._math.bounds import as_vectors, blocked
from ..._math.vector import Vector, as_tree, as_vector, matrix_of
from .problem import Point, Problem

_LARGEST_DIRECT = 2048  # parameters, above which the linear system is solved by iteration


@eqx.filter_custom_jvp
def with_derivative(minimum: tuple[Named, Scalar], problem: Problem) -> tuple[Named, Scalar]:
    """The parameters and the loss, moving with `problem` so that they stay a minimum."""
    return minimum


@with_derivative.def_jvp
def _differentiate(primals: tuple, tangents: tuple) -> tuple:
    (params, value), problem = with_derivative(*primals), primals[1]
    like = jax.tree.map(widened, params)
    x = as_vector(like)

    def loss(x: Vector, problem: Problem) -> Scalar:
        return problem.value(as_tree(x, like))

    gradient = _gradient_of(loss, x, problem)
    is_box = (bounds := problem.bounds(like)) is not None
    held = is_low = jnp.zeros(x.size, bool)
    if bounds:
        slope = gradient(x, problem)
        pressed = as_vector(problem.pressed(Point(like, value, as_tree(slope, like))))
        lower, upper = as_vectors(bounds, like)
        held, is_low = blocked(-slope, pressed, lower, upper), pressed <= lower

    def placed(z: Vector, problem: Problem) -> Vector:
        """Entries that a bound holds move with that bound."""
        if not bounds:
            return z
        lower, upper = as_vectors(problem.bounds(like) or {}, like)
        return jnp.where(held, jnp.where(is_low, lower, upper), z)

    def condition(z: Vector, problem: Problem) -> Vector:
        g = gradient(placed(z, problem), problem)
        if is_box:
            return jnp.where(held, z - lax.stop_gradient(x), g)
        return as_vector(problem.unbalanced(Point(as_tree(z, like), value, as_tree(g, like))))

    def outputs(z: Vector, problem: Problem) -> tuple[Named, Scalar]:
        z = placed(z, problem)
        return as_tree(z, params), loss(z, problem).astype(value.dtype)

    _, push = eqx.filter_jvp(condition, (x, problem), (None, tangents[1]))
    shift = None
    if push is not None and x.size:
        shift = _solve(jax.linearize(lambda z: condition(z, problem), x)[1], -push, is_box)
    _, moves = eqx.filter_jvp(outputs, (x, problem), (shift, tangents[1]))
    return (params, value), jax.tree.map(
        lambda x, move: jnp.zeros_like(x) if move is None else move, (params, value), moves
    )


def _gradient_of(loss: Callable[..., Scalar], x: Vector, problem: Problem) -> Callable[..., Vector]:
    try:
        jax.eval_shape(lambda x: jax.grad(loss)(x, problem), x)
    except (ValueError, NotImplementedError):  # it has forward-mode derivatives only
        return jax.jacfwd(loss)
    return jax.grad(loss)


def _solve(linear: Callable[[Vector], Vector], b: Vector, symmetric: bool) -> Vector:
    eps = float(jnp.finfo(b.dtype).eps)

    def directly(linear: Callable[[Vector], Vector], b: Vector) -> Vector:
        # A pseudo-inverse, for parameters that the loss ignores, and whatever their units.
        matrix = matrix_of(linear, b)
        diagonal = abs(jnp.diag(matrix))
        units = jnp.where(diagonal > 0, diagonal, 1) ** -0.5
        inverse = jnp.linalg.pinv(jnp.outer(units, units) * matrix, rtol=4 * eps * b.size**0.5)
        return units * (inverse @ (units * b))

    def by_iteration(linear: Callable[[Vector], Vector], b: Vector) -> Vector:
        x, _ = (cg if symmetric else bicgstab)(linear, b, tol=eps**0.75)
        is_solved = jnp.linalg.norm(linear(x) - b) <= eps ** (1 / 3) * jnp.linalg.norm(b)
        return jnp.where(is_solved, x, jnp.nan)

    solve = directly if b.size <= _LARGEST_DIRECT else by_iteration
    return lax.custom_linear_solve(linear, b, solve, solve, symmetric=symmetric)
