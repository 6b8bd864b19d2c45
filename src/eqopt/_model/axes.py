"""What a parameter does in its layer, and what its axes mean."""

import dataclasses
import enum
import math
import re

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from .._math import Tensor

UNKNOWN = "?"
"""How `summary()` prints the axes of an undeclared array."""

_NO_AXES = "-"
_WORD = re.compile(r"(?:(?P<parts>[1-9][0-9]*)\*(?=in|out))?(?P<kind>in|out|stack)")


class Role(enum.Enum):
    """What a parameter does in the model.

    Attributes:
        MATRIX: The weight of a linear, convolutional or recurrent layer.
        HEAD: The last such weight before the model's output, or that of a router. Only a trace
            or a declaration can distinguish it from a `MATRIX`.
        EMBEDDING: A table whose rows are looked up, or that is added to the data or concatenated
            with it.
        BIAS: A vector that is added to the data.
        NORM: The gain or shift of a normalisation layer.
        OTHER: Any other array, or one whose role is unknown, as in a plain dict without a trace.
    """

    MATRIX = "matrix"
    HEAD = "head"
    EMBEDDING = "embedding"
    BIAS = "bias"
    NORM = "norm"
    OTHER = "other"

    def __repr__(self) -> str:
        return f"Role.{self.name}"


@dataclasses.dataclass(frozen=True)
class Axes:
    """The meaning of a parameter's axes.

    Attributes:
        shape: The parameter's shape.
        outputs: The axes that run over output features.
        inputs: The axes that run over input features, kernel positions included.
        stack: The axes with one entry per layer, such as those that `vmap` added.
        groups: The number of independent blocks in a grouped convolution.
        splits: The number of independent matrices along each axis, as in a fused QKV. It may
            be empty if there is one along each.
        known: False for an undeclared array of rank 2 or more. Its last two axes then stand in
            for the outputs and inputs, which suits only a formula that treats both alike.
        is_dense: Whether it has several input axes but is known, from its layer or the trace, not
            to be a convolution. An example is the output kernel of attention,
            `(heads, size, width)`.
    """

    shape: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    stack: tuple[int, ...] = ()
    groups: int = 1
    splits: tuple[int, ...] = ()
    known: bool = True
    is_dense: bool = False

    def __str__(self) -> str:
        """One word for each axis, as `init(axes=)` takes them."""
        if not self.known:
            return UNKNOWN
        words = []
        for axis in range(len(self.shape)):
            word = "in" if axis in self.inputs else "out" if axis in self.outputs else "stack"
            parts = self.splits[axis] if self.splits else 1
            if self.outputs[:1] == (axis,):
                parts *= self.groups
            words.append(word if parts == 1 else f"{parts}*{word}")
        return " ".join(words) or _NO_AXES

    def require_known(self, needed_by: str, name: str | None = None) -> None:
        """Raise a `TypeError` if it is not known which axes are inputs and which are outputs.

        Args:
            needed_by: The name of the optimizer that has to know, for the message.
            name: The parameter's name. Within `init_leaf`, eqopt adds it for you.
        """
        if not self.known:
            example = "in out" if len(self.shape) == 2 else "... in out"
            raise TypeError(
                f"{needed_by} has to know which axes of {name or 'this array'}, of shape "
                f"{self.shape}, are its inputs and which its outputs, and no layer says. Let init "
                "read that from the model, "
                "init(model, trace=lambda m: loss_fn(m, batch)), or declare it, as in "
                f"init(model, axes={{name: '{example}'}}) for a weight that is used as x @ W."
            )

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


def parse_axes(text: object, name: str, shape: tuple[int, ...]) -> Axes:
    """Read one word for each axis, as in `"stack in 3*out"` or `"... out in"`."""
    words = _words(text, len(shape))
    matches = [match for word in words if (match := _WORD.fullmatch(word))]
    axes_of: dict[str, tuple[int, ...]] = {"out": (), "in": (), "stack": ()}
    for axis, match in enumerate(matches):
        axes_of[match["kind"]] += (axis,)
    lacks_outputs = axes_of["in"] and not axes_of["out"]
    if not len(words) == len(matches) == len(shape) or lacks_outputs:
        raise ValueError(
            f"axes: {text!r} does not describe {name}, of shape {shape}. Give one word for each "
            "axis, out of 'in', 'out' and 'stack', as in 'stack in 3*out'. An 'in' needs an "
            "'out', and '...' stands for any number of stack axes."
        )
    splits = tuple(int(match["parts"] or 1) for match in matches)
    if any(size % parts for size, parts in zip(shape, splits, strict=True)):
        raise ValueError(f"axes: {text!r} does not split {name}, of shape {shape}, evenly.")
    return Axes(shape, axes_of["out"], axes_of["in"], axes_of["stack"], splits=splits)


def _words(text: object, rank: int) -> list[str]:
    if not isinstance(text, str):
        return [repr(text)]
    if text == _NO_AXES:
        return []
    words = text.split()
    if "..." in words:
        at = words.index("...")
        words[at : at + 1] = ["stack"] * (rank - len(words) + 1)
    return words
