"""Control flow that is cheap where `lax.cond` and `lax.while_loop` are not."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from .annotations import Flag, Tree
from .arrays import is_traced


def select(flag: Flag, new: Tree, old: Tree) -> Tree:
    """`new` if `flag` is set and otherwise `old`, bit for bit."""
    if flag is True:
        return new
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), new, old)


def run_if(flag: Flag, body: Callable[[Tree, Any], Tree], carry: Tree, inputs: Any) -> Tree:
    """`body(carry, inputs)` if `flag` is set and otherwise `carry`, without copying it.

    `body` must not close over traced values: pass them in `inputs`.
    """
    if flag is True:
        return body(carry, inputs)
    if not is_traced((flag, carry, inputs)):
        return body(carry, inputs) if flag else carry
    return _run_once_or_never(body, flag, _varying_like_result(body, flag, carry, inputs), inputs)


def while_loop(
    keep_going: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree
) -> Tree:
    """`lax.while_loop`, but run by Python outside jit, where each call would compile."""
    while not is_traced((flag := keep_going(carry), carry)):
        if not flag:
            return carry
        carry = body(carry)
    return lax.while_loop(keep_going, body, carry)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_once_or_never(body: Callable, flag: Any, carry: Any, inputs: Any) -> Any:
    # XLA updates a loop's buffers in place, but copies those that pass through a cond.
    def once(loop: tuple) -> tuple:
        return jnp.zeros_like(loop[0]), jax.tree.map(_varying_like, body(loop[1], inputs), carry)

    return lax.while_loop(lambda loop: loop[0], once, (flag, carry))[1]


@_run_once_or_never.defjvp
def _differentiate_as_cond(body: Callable, primals: tuple, tangents: tuple) -> tuple:
    # A while loop has no reverse-mode derivative.
    def as_cond(flag: Any, carry: Any, inputs: Any) -> Any:
        return lax.cond(flag, body, lambda carry, _: carry, carry, inputs)

    return jax.jvp(as_cond, primals, tangents)


def _varying_like_result(body: Callable, flag: Any, carry: Tree, inputs: Any) -> Tree:
    """Under `shard_map`, a loop's carry must vary across devices as its result does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return carry

    leaves, treedef = jax.tree.flatten(jax.tree.map(lambda x: _varying_like(x, flag), carry))
    while True:
        results = jax.make_jaxpr(body)(treedef.unflatten(leaves), inputs).out_avals
        widened = list(map(_varying_like, leaves, results))
        if all(a is b for a, b in zip(widened, leaves, strict=True)):
            return treedef.unflatten(leaves)
        leaves = widened


def _varying_like(x: Any, other: Any) -> Any:
    def varying(y: Any) -> frozenset:
        return (y if isinstance(y, ShapedArray) else jax.typeof(y)).manual_axis_type.varying

    missing = varying(other) - varying(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x
