"""Tests that spot a bad gradient, for the `should_skip` of `MultiSteps`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from ..._math import (
    countable,
    is_inexact,
    squared_global_norm,
)


def skip_not_finite(grads: PyTree) -> tuple[Array, dict[str, Array]]:
    """A `should_skip` for `MultiSteps`: skip if any element is inf or NaN.

    Returns:
        The decision, and a dict with `should_skip` and `num_not_finite`, a count of elements.
    """
    counts = (jnp.sum(~jnp.isfinite(x), dtype=jnp.int32) for x in _floats(grads))
    num_not_finite = sum(counts, jnp.zeros((), jnp.int32))
    skip = num_not_finite > 0
    return skip, {"should_skip": skip, "num_not_finite": num_not_finite}


def skip_large_updates(
    grads: PyTree, max_squared_norm: ArrayLike
) -> tuple[Array, dict[str, Array]]:
    """A `should_skip` for `MultiSteps`: skip unless the squared norm is below the limit.

    That skips inf and NaN too. Bind the limit with `functools.partial`.

    Returns:
        The decision, and a dict with `should_skip` and `norm_squared`.
    """
    scaled, scale = squared_global_norm(_floats(grads))
    norm_squared = scaled / scale / scale
    skip = ~(norm_squared < jnp.asarray(max_squared_norm, norm_squared.dtype))
    return skip, {"should_skip": skip, "norm_squared": norm_squared}


def _floats(tree: PyTree) -> list[Array]:
    return [jnp.asarray(x) for x in jax.tree.leaves(countable(tree)) if is_inexact(x)]
