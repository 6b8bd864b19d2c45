"""Cut a batch into slices, each of which is spread over the same devices as the batch."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from .placement import as_auto, mesh_axes, mesh_of, spec_of


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def stacked_slices(batch: Array, axis: int, start: int, count: int, size: int) -> Array:
    """`count` consecutive slices of `size` along `axis`, stacked along a new first axis.

    A plain reshape would leave each slice on one device, and so have the devices take turns.
    """

    def cut(batch: Array) -> Array:
        rows = lax.slice_in_dim(batch, start, start + count * size, axis=axis)
        shape = (*batch.shape[:axis], count, size, *batch.shape[axis + 1 :])
        return jnp.moveaxis(rows.reshape(shape), axis, 0)

    mesh = mesh_of(batch)
    if mesh is None:
        return cut(batch)

    def cut_across_devices(batch: Array) -> Array:
        stack_is_whole = NamedSharding(mesh_of(batch), P(None, *[P.UNCONSTRAINED] * batch.ndim))
        stack = lax.with_sharding_constraint(cut(batch), stack_is_whole)
        # Under Auto axes only XLA knows how the batch is sharded. A plain slice is sharded in
        # the same way, and writing it over its own copy passes that on to the stack.
        first = lax.slice_in_dim(batch, start, start + size, axis=axis)
        return lax.dynamic_update_index_in_dim(stack, first, 0, 0)

    spec = _dividing(spec_of(batch), mesh, axis, size)
    return as_auto(cut_across_devices, mesh, NamedSharding(mesh, P(None, *spec)))(batch)


def joined_slices(stacks: list[Array], axis: int) -> Array:
    """Undo `stacked_slices`, for stacks that follow one another along `axis`."""

    def join(stacks: list[Array]) -> Array:
        rows = [lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2) for x in stacks]
        return jnp.concatenate(rows, axis)

    mesh = mesh_of(stacks)
    if mesh is None:
        return join(stacks)
    length = sum(len(x) * x.shape[axis + 1] for x in stacks)
    spec = _dividing(spec_of(stacks[0])[1:], mesh, axis, length)
    return as_auto(join, mesh, NamedSharding(mesh, P(*spec)))(stacks)


def _dividing(spec: tuple, mesh: Any, axis: int, length: int) -> tuple:
    """`spec`, with `axis` unsharded unless its devices divide `length`, as Explicit axes need."""
    if axis < len(spec) and length % math.prod(mesh.shape[x] for x in mesh_axes(spec[axis])):
        return (*spec[:axis], None, *spec[axis + 1 :])
    return spec
