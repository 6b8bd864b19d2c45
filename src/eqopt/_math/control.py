"""Skip or repeat work at less cost than `lax.cond` and `lax.while_loop` would have."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import eval_jaxpr

from .arrays import is_traced
from .platforms import equations_on_accelerator, per_platform
from .types import Flag, Tree

LANDMARK = "eqopt_"


def landmark(function: Callable[..., Tree], **options: Any) -> Callable[..., Tree]:
    """`function` under jit, with a name by which `_kernel` recognises the call in a jaxpr."""
    named = functools.wraps(function)(lambda *arguments: function(*arguments))
    named.__name__ = LANDMARK + function.__name__.lstrip("_")
    return jax.jit(named, **options)


def select(flag: Flag, new: Tree, old: Tree) -> Tree:
    """`new` if `flag` is set and otherwise `old`, bit for bit."""
    if flag is True:
        return new
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), new, old)


@jax.custom_jvp
def held_if(is_held: Any, old: Any, new: Any) -> Any:
    """`old` where `is_held`, and `new` elsewhere, but always with the derivative of `new`.

    A learning rate of 0 then still gets a gradient, if it is itself being trained.
    """
    return jnp.where(is_held, old, new)


held_if.defjvp(lambda primals, tangents: (held_if(*primals), tangents[2]))


def run_if(
    flag: Flag, body: Callable[[Tree], Tree], carry: Tree, *, is_usual: bool = False
) -> Tree:
    """`body(carry)` if `flag` is set and otherwise `carry`, without copying it.

    `is_usual` says that the flag is nearly always set. An accelerator then runs the body in any
    case and selects the result, because a branch would make it wait for the host.
    """
    if not is_traced(flag):
        return body(carry) if flag else carry
    leaves, treedef = jax.tree.flatten(carry)

    @landmark  # as one call, which each platform's form can repeat without tracing it again
    def skippable(leaves: list) -> list:
        return treedef.flatten_up_to(body(treedef.unflatten(leaves)))

    # Under shard_map, a loop's carry must vary across devices as its result does.
    leaves = [varying_like(x, jax.typeof(flag)) for x in leaves]
    while True:
        traced = jax.make_jaxpr(skippable)(leaves)
        retyped = list(map(varying_like, leaves, traced.out_avals))
        if all(map(operator.is_, retyped, leaves)):
            break
        leaves = retyped
    selects = is_usual and _is_safe_to_run_always(traced.jaxpr)
    # All that the body closes over becomes an argument, as a custom derivative requires.
    return treedef.unflatten(_run_once_or_never(traced.jaxpr, selects, flag, traced.consts, leaves))


def while_loop(
    keep_going: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree
) -> Tree:
    """`lax.while_loop`, or outside jit a Python loop, which spares each call a compilation."""
    while not is_traced((flag := keep_going(carry), carry)):
        if not flag:
            return carry
        carry = body(carry)
    return lax.while_loop(keep_going, body, carry)


def varying_like(x: Any, aval: Any) -> Any:
    """Under shard_map, `x` typed as varying along every mesh axis that `aval` varies along."""
    missing = aval.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def _is_safe_to_run_always(jaxpr: Any) -> bool:
    """Whether a jaxpr is harmless on any input: it cannot print, raise or loop for ever."""
    names = {equation.primitive.name for equation in equations_on_accelerator(jaxpr)}
    return not jaxpr.effects and names.isdisjoint({"while", "pure_callback"})


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_once_or_never(jaxpr: Any, selects: bool, flag: Any, consts: list, carry: list) -> list:
    def as_loop() -> list:
        # On a CPU, XLA updates a loop's buffers in place, but copies those that pass a cond.
        def once(loop: tuple) -> tuple:
            return jnp.zeros_like(loop[0]), _evaluate(jaxpr, consts, loop[1])

        return lax.while_loop(lambda loop: loop[0], once, (flag, carry))[1]

    def as_select() -> list:
        pairs = zip(_evaluate(jaxpr, consts, carry), carry, strict=True)
        return [lax.select(flag, new, old) for new, old in pairs]

    as_cond = functools.partial(_as_cond, jaxpr, flag, consts, carry)
    return per_platform(cpu=as_loop, accelerator=as_select if selects else as_cond)


@_run_once_or_never.defjvp
def _differentiate_as_cond(jaxpr: Any, selects: bool, primals: tuple, tangents: tuple) -> tuple:
    # A while loop has no reverse-mode derivative, and that of a select would let a NaN through.
    return jax.jvp(functools.partial(_as_cond, jaxpr), primals, tangents)


def _as_cond(jaxpr: Any, flag: Any, consts: list, carry: list) -> list:
    return lax.cond(flag, lambda: _evaluate(jaxpr, consts, carry), lambda: carry)


def _evaluate(jaxpr: Any, consts: list, carry: list) -> list:
    return list(map(varying_like, eval_jaxpr(jaxpr, consts, *carry), map(jax.typeof, carry)))
