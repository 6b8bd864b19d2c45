"""Which parameters one call of a formula takes together, and how it maps over them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .stack import tags

if TYPE_CHECKING:
    from .part import Part

_LARGEST_BATCHED = {  # by trait
    "batched": 2**20,  # a larger matrix fills the machine by itself
    "batched_if_small": 2**12,  # an iteration on a larger one is faster alone, in cache
}
_FEWEST_SLICED = 8


def groups(part: Part) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """The parameters of each call, and the keys of their buffers."""
    plan, batchable = part._plan, []
    largest = max((_LARGEST_BATCHED[x] for x in tags(part) & _LARGEST_BATCHED.keys()), default=-1)
    for key, names in plan.buffers.items():
        size = math.prod(part._layout.trainable[names[0]].shape)
        is_plain = len(names) == 1 and not any(x.held_as for x in plan.specs[key].values())
        if is_plain and size <= largest:
            batchable.append(key)
        else:
            yield names, (key,)
    yield from ((names, names) for names in plan.alike(batchable))


def mapped(function: Callable[..., Any], in_axes: tuple, *args: Any) -> Any:
    """`function` for each parameter of a batch."""
    return jax.vmap(function, in_axes)(*args)


def together(trees: list[Any]) -> Any:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def apart(tree: Any, length: int) -> list[Any]:
    if length == 1:
        return [tree]
    leaves, treedef = jax.tree.flatten(tree)
    columns = [_unstack(leaf) if length >= _FEWEST_SLICED else jnp.unstack(leaf) for leaf in leaves]
    return [treedef.unflatten([column[i] for column in columns]) for i in range(length)]


@jax.custom_jvp
def _unstack(x: Array) -> list[Array]:
    """`jnp.unstack`, in one kernel where XLA's CPU back end would compile one for each row.

    Rows share a kernel if their indices are its arguments. XLA would fold a scalar into it,
    and without the barrier the first of a pair too.
    """
    if jax.default_backend() != "cpu":
        return list(jnp.unstack(x))
    indices = lax.optimization_barrier([np.array([i, 0], np.int32) for i in range(len(x))])
    return [_row(x, pair) for pair in indices]


@_unstack.defjvp
def _unstack_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[list[Array], list[Array]]:
    return _unstack(*primals), list(jnp.unstack(*tangents))  # whose transpose is one stack


@jax.jit
def _row(x: Array, pair: Array) -> Array:
    return lax.dynamic_index_in_dim(x, pair[0], keepdims=False, allow_negative_indices=False)
