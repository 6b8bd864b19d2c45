"""Call the user's constraint functions, and check what they return."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from ..._base import Context
from ..._math import Named, is_inexact, show
from ..._math.vector import Vector, as_vector
from .interface import AbstractConstrained


def constraint_values(opt: AbstractConstrained, params: Named, ctx: Context, dtype: Any) -> Vector:
    """The values of all constraints as one vector, with the equalities first."""
    pair = _evaluate(opt, params, ctx)
    found, expected = jax.tree.map(jnp.shape, pair), jax.tree.map(jnp.shape, opt.multipliers)
    if found != expected:
        raise TypeError(
            f"The constraints have the shapes {found}, but in init they had {expected}. Each "
            "entry has its own multiplier, so give init example arguments of the same shapes: "
            "init(params, args=(...,))."
        )
    return as_vector(pair, dtype)


def zero_multipliers(
    opt: AbstractConstrained, params: Named, ctx: Context, dtype: Any
) -> tuple[PyTree, PyTree]:
    """Zeros in the shapes of the constraints, which are traced but not computed."""
    try:
        equal, at_most = jax.eval_shape(lambda params: _evaluate(opt, params, ctx), params)
    except TypeError as error:
        raise TypeError(
            f"Constrained could not call its constraints: {error}. They take the arguments of "
            "the loss, so give init examples of those: init(params, args=(...,))."
        ) from error
    for leaf in jax.tree.leaves((equal, at_most)):
        if not is_inexact(leaf):
            raise TypeError(
                f"A constraint must be a floating-point array, not {show(leaf)}. To require "
                "a <= b, return a - b from at_most."
            )
    if any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(at_most)):
        raise TypeError("at_most must return real values, since complex ones have no order.")

    def zeros_like(leaf: Any) -> Array:
        zeros = jnp.zeros(leaf.shape, dtype)
        return lax.complex(zeros, zeros) if jnp.iscomplexobj(leaf) else zeros

    return jax.tree.map(zeros_like, (equal, at_most))


def _evaluate(opt: AbstractConstrained, params: Named, ctx: Context) -> tuple[PyTree, PyTree]:
    equal = None if opt.equal is None else ctx.call(opt.equal, params)
    at_most = None if opt.at_most is None else ctx.call(opt.at_most, params)
    return equal, at_most
