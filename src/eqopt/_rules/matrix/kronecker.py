"""What the rules that precondition each side of a matrix have in common."""

import math
from dataclasses import KW_ONLY
from typing import Any, TypeVar

import jax.numpy as jnp
from jaxtyping import Array

from ..._base import AbstractMatrixRule, Axes, Hyper, Leaf, hyper, option
from ..._math import Scalar, Tensor, average
from ..._math.linalg import Matrices, Squares, adjoint

BATCH_LIMIT = 2**20
"""On a CPU, matrices of one shape with up to this many entries are refreshed together."""

ACCELERATOR_BATCH_LIMIT = math.inf
"""On an accelerator each branch waits for the host, so matrices of any size share one."""

State = TypeVar("State")


class AbstractKroneckerRule(AbstractMatrixRule[State]):
    """A matrix rule that averages `G G^H` in the slot `left` and `G^H G` in `right`.

    A side longer than `max_precond_dim` has no slots. Any other slot of a side has the
    side's name as a prefix.
    """

    _: KW_ONLY
    precondition_frequency: Hyper = hyper(10, at_least=1, integer=True)
    max_precond_dim: int = option(10000, at_least=0)

    traits = ("whitens", "squares")
    batch_limit = BATCH_LIMIT
    accelerator_batch_limit = ACCELERATOR_BATCH_LIMIT

    def _init_sides(self, param: Tensor, axes: Axes, derived: str, only: str | None = None) -> Any:
        """For each side, a statistic of zeros, and the identity in the slot `{side}_{derived}`."""
        batch, rows, cols = axes.matrix_shape
        slots = {}
        for side, size in (("left", rows), ("right", cols)):
            if size <= self.max_precond_dim and only in (None, side):
                slots[side] = jnp.zeros((batch, size, size), param.dtype)
                slots[f"{side}_{derived}"] = slots[side] + jnp.eye(size, dtype=param.dtype)[None]
        return slots

    def _is_due(self, leaf: Leaf) -> Array:
        """Whether to refresh: on the first update, and periodically from there."""
        return (leaf.count - 1) % self.precondition_frequency == 0

    def _matrices_of(self, slot: str | None, leaf: Leaf) -> Axes:
        """For `matrix_axes`: a side's slot is a batch of squares. Others are like the weight."""
        axes = self.axes_of(leaf)
        batch, rows, cols = axes.matrix_shape
        side, _, _ = (slot or "").partition("_")
        size = {"left": rows, "right": cols}.get(side)
        if size is None:
            return axes
        return Axes((batch, size, size), outputs=(1,), inputs=(2,))

    def slot_axes(self, slot: str, leaf: Leaf) -> tuple[int | None, ...] | None:
        if not slot.startswith(("left", "right")):
            return None
        axes = self.axes_of(leaf)
        side = axes.outputs if slot.startswith("left") else axes.inputs
        return batch_axis(axes), side[0], None


def batch_axis(axes: Axes) -> int | None:
    """The parameter's axis that becomes the batch axis of `axes.to_matrices`, if there is one."""
    return min(set(range(len(axes.shape))) - {*axes.outputs, *axes.inputs}, default=None)


def factors(grad: Matrices, state: Any) -> dict[str, Matrices]:
    """For each side that has a statistic, the `F` whose `F F^H` it averages."""
    both = {"left": grad, "right": adjoint(grad)}
    return {side: factor for side, factor in both.items() if side in state}


def statistics(grad: Matrices, state: Any, decay: Scalar) -> Any:
    """The new averages. In TF32 or bfloat16, rounding would bury their small eigenvalues."""
    averages = {}
    for side, factor in factors(grad, state).items():
        latest = jnp.matmul(factor, adjoint(factor), precision="highest")
        averages[side] = average(state[side], latest, decay)
    return averages


def sandwich(left: Squares | None, x: Matrices, right: Squares | None) -> Matrices:
    """`left @ x @ right`, where None is the identity."""
    x = x if left is None else left @ x
    return x if right is None else x @ right
