"""What a parameter does in its layer, and what its axes mean."""

import dataclasses
import enum
import math
import re

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from .._math import Tensor

_WORD = re.compile(r"(?:(?P<parts>[1-9][0-9]*)\*(?=in|out))?(?P<kind>in|out|stack)")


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
        stack: The axes with one entry per layer, such as those that `vmap` added.
        groups: The number of independent blocks in a grouped convolution.
        splits: The number of independent matrices along each axis, where `init` was given
            `axes=`. Otherwise it is empty.
    """

    shape: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    stack: tuple[int, ...] = ()
    groups: int = 1
    splits: tuple[int, ...] = ()

    @property
    def layer(self) -> tuple[int, ...]:
        """Every axis but the stacking ones: reduce over these for a per-layer value."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.stack)

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """`(batch, out, in)`: the linear maps that the parameter holds."""
        shape, sides = self._split()
        batch, out, in_ = (math.prod(shape[axis] for axis in axes) for axes in sides)
        return batch * self.groups, out // self.groups, in_

    def to_matrices(self, x: Tensor) -> Inexact[Array, "batch rows cols"]:
        """View an array of the parameter's shape as a batch of `(out, in)` matrices."""
        shape, sides = self._split()
        return jnp.transpose(x.reshape(shape), sum(sides, ())).reshape(self.matrix_shape)

    def from_matrices(self, x: Inexact[Array, "batch rows cols"]) -> Tensor:
        """Undo `to_matrices`."""
        shape, sides = self._split()
        order = sum(sides, ())
        x = x.reshape([shape[axis] for axis in order])
        return jnp.transpose(x, np.argsort(order).tolist()).reshape(self.shape)

    def _split(self) -> tuple[list[int], tuple[tuple[int, ...], ...]]:
        """The shape with an axis for each split, and its batch, output and input axes."""
        shape, moved = [], {}
        for axis, size in enumerate(self.shape):
            parts = self.splits[axis] if self.splits else 1
            shape += [parts] * (parts > 1) + [size // parts]
            moved[axis] = len(shape) - 1
        stack, outputs, inputs = (
            tuple(moved[axis] for axis in axes) for axes in (self.stack, self.outputs, self.inputs)
        )
        others = tuple(a for a in range(len(shape)) if a not in stack + outputs + inputs)
        return shape, (stack + others, outputs, inputs)


def declared_axes(text: str, name: str, shape: tuple[int, ...]) -> Axes:
    """Read one word for each axis, as in `"stack in 3*out"`."""
    words = [_WORD.fullmatch(word) for word in text.split()] if isinstance(text, str) else [None]
    kinds = [word["kind"] for word in words if word]
    if not all(words) or len(words) != len(shape) or not {"in", "out"} <= set(kinds):
        raise ValueError(
            f"axes: {text!r} does not describe {name}, of shape {shape}. Give one word for each "
            "axis, with at least one 'in' and one 'out', as in 'stack in 3*out'."
        )
    parts = tuple(int(word["parts"] or 1) for word in words if word)
    if any(size % n for size, n in zip(shape, parts, strict=True)):
        raise ValueError(f"axes: {text!r} does not split {name}, of shape {shape}, evenly.")
    outputs, inputs, stack = (
        tuple(axis for axis, kind in enumerate(kinds) if kind == wanted)
        for wanted in ("out", "in", "stack")
    )
    return Axes(shape, outputs, inputs, stack, splits=parts)
