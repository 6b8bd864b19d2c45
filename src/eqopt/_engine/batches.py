"""Which parameters one call of a formula takes together, and how it maps over them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from .stack import tags

if TYPE_CHECKING:
    from .part import Part

_LARGEST_BATCHED = 2**20  # a larger matrix fills the machine by itself


def groups(part: Part) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """The parameters of each call, and the keys of their buffers."""
    plan, batches, batchable = part._plan, "batched" in tags(part), []
    for key, names in plan.buffers.items():
        size = math.prod(part._layout.trainable[names[0]].shape)
        is_plain = len(names) == 1 and not any(x.held_as for x in plan.specs[key].values())
        if batches and is_plain and size <= _LARGEST_BATCHED:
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
    columns = [jnp.unstack(leaf) for leaf in leaves]
    return [treedef.unflatten([column[i] for column in columns]) for i in range(length)]
