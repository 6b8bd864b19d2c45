"""Take derivatives in whichever mode a function allows.

A `while_loop` has forward-mode derivatives only, and a `custom_vjp` reverse-mode ones only.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from .noise import mix
from .numerics import divide
from .types import Named, Scalar
from .vector import Matrix, Vector, matrix_of

VectorFunction: TypeAlias = Callable[[Vector], Vector]

NO_REVERSE_MODE = (ValueError, NotImplementedError)
"""What JAX raises for a function that has no reverse-mode derivative."""
_NO_FORWARD_MODE = (TypeError, NotImplementedError)

_PROBES = 16


def highest_precision() -> Any:
    """A context in which matrix products use full precision, unlike an accelerator's default."""
    return jax.default_matmul_precision("highest")


class Term(NamedTuple):
    """Some of the residuals of a least-squares loss.

    Attributes:
        function: Takes the parameters by name and one point, and gives that point's residuals.
        points: A tree of arrays with a row for each point, or `None` for a term that is not
            given point by point.
    """

    function: Callable[[Named, Any], PyTree]
    points: PyTree = None


def has_forward_mode(function: VectorFunction, x: Vector) -> bool:
    def push(x: Vector) -> Vector:
        # Without the vmap, a custom_vjp would be refused only when it is compiled.
        return jax.vmap(lambda v: jax.jvp(function, (x,), (v,))[1])(x[None])

    return _traces(push, x, _NO_FORWARD_MODE)


def has_reverse_mode(function: VectorFunction, x: Vector) -> bool:
    def pull(x: Vector) -> Vector:
        value, pullback = jax.vjp(function, x)
        return pullback(value)[0]

    return _traces(pull, x, NO_REVERSE_MODE)


def _traces(function: VectorFunction, x: Vector, refusals: tuple[type[Exception], ...]) -> bool:
    try:
        jax.eval_shape(function, x)
    except refusals:
        return False
    return True


def forward_gradient(function: Callable[[Vector], Scalar], x: Vector) -> Vector:
    """The gradient, by one forward pass for each entry."""
    return matrix_of(lambda v: jax.jvp(function, (x,), (v,))[1][None], x)[0].astype(x.dtype)


def gradient_of(function: Callable[[Vector], Scalar], like: Vector) -> VectorFunction:
    """The gradient as a function: by reverse mode if that works, or else by forward mode."""
    if has_reverse_mode(function, like):
        return jax.grad(function)
    return lambda x: forward_gradient(function, x)


def value_and_jacobian(function: VectorFunction, x: Vector) -> tuple[Vector, Matrix]:
    """The value and the Jacobian, by forward mode unless reverse mode is cheaper or required."""
    is_wide = jax.eval_shape(function, x).size < x.size
    if (is_wide and has_reverse_mode(function, x)) or not has_forward_mode(function, x):
        value, pullback = jax.vjp(function, x)
        return value, matrix_of(lambda u: pullback(u)[0], value).T
    value, push = jax.linearize(function, x)
    return value, matrix_of(push, x)


class Linearized(NamedTuple):
    """A function's value at one point, and products with its Jacobian `J` there."""

    value: Vector
    push: VectorFunction  # J @ v
    pull: VectorFunction  # u @ J


def linearized(function: VectorFunction, x: Vector) -> Linearized:
    """Linearise a function at `x`.

    If the function lacks the mode that one of the products needs, that product is computed from the
    other one, entry by entry.
    """
    if not has_reverse_mode(function, x):
        value, push = jax.linearize(function, x)
        return Linearized(value, push, _transposed_by_entries(push, x))

    value, pullback = jax.vjp(function, x)

    def pull(u: Vector) -> Vector:
        return pullback(u)[0]

    if has_forward_mode(function, x):
        return Linearized(value, jax.linearize(function, x)[1], pull)
    if has_reverse_mode(pull, value):
        _, transposed = jax.vjp(pull, value)
        return Linearized(value, lambda v: transposed(v)[0], pull)
    return Linearized(value, _transposed_by_entries(pull, value), pull)


def _transposed_by_entries(linear: VectorFunction, like: Vector) -> VectorFunction:
    return lambda u: matrix_of(lambda v: (u @ linear(v))[None], like)[0]


def hessian_at(gradient: VectorFunction, x: Vector) -> VectorFunction:
    """Hessian-vector products at `x`: exact if possible, or else by finite differences."""
    if has_forward_mode(gradient, x):
        return jax.linearize(gradient, x)[1]
    here = gradient(x)
    sizes = jnp.where(x == 0, 1, abs(x))

    def by_differences(v: Vector) -> Vector:
        step = divide(float(jnp.finfo(x.dtype).eps) ** 0.5, jnp.max(abs(v) / sizes))
        return divide(gradient(x + step * v) - here, step)

    return by_differences


def probe(index: Any, like: Vector) -> Vector:
    """The `index`-th of a fixed series of random vectors, with a mean of 0 and a variance of 1."""
    positions = lax.iota(np.uint32, like.size)
    bits = mix(mix(positions) + jnp.asarray(index).astype(np.uint32))
    uniform = (bits >> np.uint32(8)).astype(like.dtype) / 2**24
    return 12**0.5 * (uniform - 0.5)


def row_norms(linear: VectorFunction, like: Vector, probes: int = _PROBES, seed: Any = 0) -> Vector:
    """The norms of the rows of a linear function's matrix, estimated from a few products."""

    def add(index: Any, norms: Vector) -> Vector:
        return jnp.hypot(norms, linear(probe(seed * probes + index, like)))

    zeros = jnp.zeros_like(jax.eval_shape(linear, like))
    return lax.fori_loop(0, probes, add, zeros) / probes**0.5
