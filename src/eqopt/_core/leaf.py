"""What a rule knows about the parameter that it is updating."""

import dataclasses
import enum
import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from .annotations import Count, Tensor


class Role(enum.Enum):
    """What a parameter does in the Equinox layer that owns it.

    Attributes:
        MATRIX: The weight of a linear, convolutional or recurrent layer.
        EMBEDDING: The table of an `Embedding`.
        BIAS: The bias of a linear, convolutional or recurrent layer.
        NORM: The gain or shift of a normalisation layer.
        OTHER: An array that no such layer owns, like those in a plain dict.
    """

    MATRIX = "matrix"
    EMBEDDING = "embedding"
    BIAS = "bias"
    NORM = "norm"
    OTHER = "other"

    def __repr__(self) -> str:
        return f"Role.{self.name}"


@dataclasses.dataclass(frozen=True)
class Axes:
    """The meaning of a parameter's axes.

    An array that no layer owns is read as `(..., out, in)`.

    Attributes:
        shape: The parameter's shape.
        outputs: The axes that run over output features.
        inputs: The axes that run over input features, kernel positions included.
        stack: The leading axes that `vmap` added, one entry per layer.
        groups: The number of independent blocks in a grouped convolution.
    """

    shape: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    stack: tuple[int, ...] = ()
    groups: int = 1

    @property
    def layer(self) -> tuple[int, ...]:
        """Every axis but the stacking ones: reduce over these for a per-layer value."""
        return tuple(range(len(self.stack), len(self.shape)))

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """`(batch, out, in)`: the linear maps that the parameter holds."""
        batch, out, in_ = (
            math.prod(self.shape[axis] for axis in axes)
            for axes in (self._batch, self.outputs, self.inputs)
        )
        return batch * self.groups, out // self.groups, in_

    def to_matrices(self, x: Tensor) -> Inexact[Array, "batch rows cols"]:
        """View an array of the parameter's shape as a batch of `(out, in)` matrices."""
        return jnp.transpose(x, self._order).reshape(self.matrix_shape)

    def from_matrices(self, x: Inexact[Array, "batch rows cols"]) -> Tensor:
        """Undo `to_matrices`."""
        x = x.reshape([self.shape[axis] for axis in self._order])
        return jnp.transpose(x, np.argsort(self._order).tolist())

    @property
    def _batch(self) -> tuple[int, ...]:
        used = self.outputs + self.inputs
        return tuple(axis for axis in range(len(self.shape)) if axis not in used)

    @property
    def _order(self) -> tuple[int, ...]:
        return self._batch + self.outputs + self.inputs


class Leaf(eqx.Module):
    """The facts about one parameter that `init_leaf` and `step_leaf` receive.

    Attributes:
        count: 1 on this parameter's first update, even if it joined the run late.
        role: What the parameter does in its layer.
        axes: What its axes mean.
        decays: False if the rule's `no_decay` selector picks it.
    """

    count: Count
    role: Role = eqx.field(static=True)
    axes: Axes = eqx.field(static=True)
    decays: bool = eqx.field(static=True)
