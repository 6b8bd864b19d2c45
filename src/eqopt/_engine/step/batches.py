"""Which parameters one call of a formula takes stack, and how their arrays are joined."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..._math.control import landmark
from ..._math.platforms import per_platform
from ..._protocol.component import Component, setup_of

_FEWEST_SLICED = 8  # with fewer rows, a kernel for each costs less than sharing one


class Batch(NamedTuple):
    """The parameters of one call, and the keys of their buffers in `state`.

    A batch is one parameter, several parameters with a key each, or a *pack*: several parameters
    whose state is stored stacked under one key, as `Storage(pack=True)` asks.
    """

    names: tuple[str, ...]
    keys: tuple[str, ...]

    @property
    def is_pack(self) -> bool:
        return len(self.names) > len(self.keys)

    def join(self, arrays: list[Any]) -> Any:
        """Combine one array for each parameter into the array that the call takes."""
        return _stacked(arrays) if self.is_pack else stack(arrays)

    def split(self, array: Array) -> list[Array]:
        """Undo `join`."""
        length = len(self.names)
        return _unstacked(array, length) if self.is_pack else unstack(array, length)


def batches_of(component: Component) -> list[Batch]:
    """The batches in which a CPU updates the parameters."""
    buffers = setup_of(component).plan.buffers
    batches = [Batch(names, (key,)) for key, names in buffers.items()]
    return _merged(component, batches, component.batch_limit)


def for_accelerator(component: Component, batches: list[Batch]) -> list[Batch]:
    """The same parameters in the batches that a GPU or TPU uses, which may be larger."""
    if component.accelerator_batch_limit <= component.batch_limit:
        return batches
    return _merged(component, batches, component.accelerator_batch_limit)


def _merged(component: Component, batches: list[Batch], limit: float) -> list[Batch]:
    """Join the single parameters that look alike and have at most `limit` entries."""
    setup = setup_of(component)
    kept, singles = [], []
    for batch in batches:
        first = batch.names[0]
        size = math.prod(setup.trainable[first].shape)
        is_compressed = any(spec.codec for spec in setup.specs[first].values())
        if len(batch.names) == 1 and not is_compressed and 0 < size <= limit:
            singles.append(first)
        else:
            kept.append(batch)
    return kept + [Batch(names, names) for names in setup.plan.alike(singles)]


def stack(trees: list[Any]) -> Any:
    """The trees, stacked along a first axis. A single one stays as it is."""
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def unstack(tree: Any, length: int) -> list[Any]:
    """Undo `stack`."""
    if length == 1:
        return [tree]
    leaves, treedef = jax.tree.flatten(tree)
    rows_of = _unstack_in_one_kernel if length >= _FEWEST_SLICED else jnp.unstack
    columns = [rows_of(leaf) for leaf in leaves]
    return [treedef.unflatten([column[row] for column in columns]) for row in range(length)]


@landmark
def _stacked(rows: list[Array]) -> Array:
    """Stack the arrays of a pack. eqopt's kernel recognises this call, and skips the copy."""
    return stack(rows)


@functools.partial(landmark, static_argnums=1)
def _unstacked(pack: Array, length: int) -> list[Array]:
    return unstack(pack, length)


@jax.custom_jvp
def _unstack_in_one_kernel(x: Array) -> list[Array]:
    """`jnp.unstack`, for which XLA's CPU back end would compile a kernel for each row.

    Rows share a kernel if their indices are its arguments, rather than constants within it. XLA
    would make a constant of a scalar index, so each index is the first entry of a pair, behind an
    optimisation barrier.
    """

    def by_index() -> list[Array]:
        indices = lax.optimization_barrier([np.array([i, 0], np.int32) for i in range(len(x))])
        return [_row(x, pair) for pair in indices]

    return per_platform(cpu=by_index, accelerator=lambda: list(jnp.unstack(x)))


@_unstack_in_one_kernel.defjvp
def _unstack_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[list[Array], list[Array]]:
    return _unstack_in_one_kernel(*primals), list(
        jnp.unstack(*tangents)
    )  # whose transpose is one stack


@jax.jit
def _row(x: Array, pair: Array) -> Array:
    return lax.dynamic_index_in_dim(x, pair[0], keepdims=False, allow_negative_indices=False)
