"""Put the `aux` of the micro-batches together, as the whole batch would have returned it."""

import numbers
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..._devices.slices import joined_slices
from ..._math import is_inexact_array, is_whole, times, widened
from ..._math.jaxprs import outputs_depending_on
from .accumulation import Outputs
from .tracing import Trace


def joined_aux(
    traces: list[Trace], shares: list[Array], outputs: Outputs, whole: Callable[[], Any]
) -> PyTree:
    """The `aux` of the whole batch. `whole()` gives the shapes of the loss and of that `aux`."""
    layout, jaxpr = traces[0].aux, traces[0].jaxpr
    leaves, shapes = list(layout.leaves), [x.shape for x in traces[0].outline.aux]
    # To see which axes and Python numbers depend on the size of the batch, trace the loss on the
    # whole batch too.
    if any(shapes) or any(isinstance(x, numbers.Number) for x in leaves):
        _, aux = whole()
        leaves = layout.structure.flatten_up_to(aux)
        shapes = [leaves[position].shape for position in layout.arrays]
    for position, number in layout.states.items():
        leaves[position] = outputs.extras.states[number]

    is_one_microbatch = sum(map(len, shares)) == 1
    _, *depends_on_batch = outputs_depending_on(jaxpr, jaxpr.invars)

    for i, (position, name) in enumerate(layout.arrays.items()):
        stacks = [run[i] for run in outputs.extras.aux]
        if any(stack.shape[1:] != shapes[i] for stack in stacks):
            leaves[position] = _rows(name, stacks, shapes[i])
        elif depends_on_batch[i] and not (is_one_microbatch and shapes[i]):
            leaves[position] = _mean(name, stacks, shares)
        else:
            leaves[position] = stacks[0][0]
    return layout.structure.unflatten(leaves)


def _rows(name: str, stacks: list[Array], shape: tuple[int, ...]) -> Array:
    """Join the micro-batches' arrays along the axis that grows with the batch."""

    def without(axis: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:axis] + shape[axis + 1 :]

    for axis, length in enumerate(shape):
        others_agree = all(without(axis, x.shape[1:]) == without(axis, shape) for x in stacks)
        has_axis = all(x.ndim == len(shape) + 1 for x in stacks)
        if others_agree and has_axis and sum(len(x) * x.shape[axis + 1] for x in stacks) == length:
            return joined_slices(stacks, axis)
    raise TypeError(
        f"{name} has the shape {stacks[0].shape[1:]} for a micro-batch and {shape} for the whole "
        "batch, so its parts cannot be joined. Return a scalar, or a row for each example."
    )


def _mean(name: str, stacks: list[Array], shares: list[Float[Array, " count"]]) -> Array:
    first = stacks[0]
    is_integer_scalar = is_whole(first) and first.ndim == 1
    if not is_inexact_array(first) and not is_integer_scalar:
        raise TypeError(
            f"{name} has the dtype {first.dtype} and no row for each example, so it can be "
            "neither averaged nor joined. Return it for each example, or as a mean in floats."
        )
    values = widened(jnp.concatenate(stacks))
    weights = jnp.concatenate(shares).reshape(-1, *[1] * (first.ndim - 1))
    mean = jnp.sum(times(weights, jnp.where(weights == 0, 0, values)), axis=0)
    return mean if is_integer_scalar else mean.astype(first.dtype)
