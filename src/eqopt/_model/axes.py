"""What a parameter does in the model, and what its axes mean."""

import dataclasses
import enum
import math
import re
from typing import NamedTuple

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
    """The meaning of a parameter's axes. A rule finds it as `leaf.axes`.

    Most rules need only `layer`, to reduce over each layer of a stack, or `to_matrices` and
    `from_matrices`, to treat any weight as a batch of matrices.

    Attributes:
        shape: The parameter's shape.
        outputs: The axes that run over output features.
        inputs: The axes that run over input features, or over the positions of a kernel.
        stack: The axes with one entry for each layer, expert or member of an ensemble.
        groups: The number of independent blocks in a grouped convolution.
        splits: The number of independent matrices along each axis, such as 3 for the outputs of a
            fused QKV. It may be empty if no axis is split.
        known: False for an undeclared array of rank 2 or more. Its last two axes then stand in
            for the outputs and inputs, which suits only a formula that treats both alike.
        is_dense: True if there are several input axes, and the layer or the trace shows that none
            of them runs over the positions of a kernel. Attention's output kernel, of shape
            `(heads, size, width)`, is an example. It is false for a matrix with one input axis.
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
        sides = dict.fromkeys(self.outputs, "out") | dict.fromkeys(self.inputs, "in")
        words = []
        for axis in range(len(self.shape)):
            word = sides.get(axis, "stack")
            parts = self._parts(axis)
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
                f"{self.shape}, are its inputs and which are its outputs, and eqopt cannot tell. "
                "Let init read that from the computation, with "
                "init(model, trace=lambda m: loss_fn(m, batch)), or declare it, as in "
                f"init(model, axes={{name: '{example}'}}) for a weight that is used as x @ W. "
                "To resume a run that was trained with neither, declare '... out in'."
            )

    @property
    def layer(self) -> tuple[int, ...]:
        """The axes that are not `stack` axes. Reduce over them to get a value for each layer."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.stack)

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """The shape that `to_matrices` returns, which is `(batch, out, in)`."""
        split = self._split()
        batch, out, in_ = map(split.size_of, (split.batch, split.outputs, split.inputs))
        return batch * self.groups, out // self.groups, in_

    def to_matrices(self, x: Tensor) -> Inexact[Array, "batch rows cols"]:
        """View an array of the parameter's shape as a batch of `(out, in)` matrices."""
        split = self._split()
        return jnp.transpose(x.reshape(split.shape), split.order).reshape(self.matrix_shape)

    def from_matrices(self, x: Inexact[Array, "batch rows cols"]) -> Tensor:
        """Undo `to_matrices`."""
        split = self._split()
        x = x.reshape([split.shape[axis] for axis in split.order])
        return jnp.transpose(x, np.argsort(split.order).tolist()).reshape(self.shape)

    def _parts(self, axis: int) -> int:
        return self.splits[axis] if self.splits else 1

    def _split(self) -> "_Split":
        shape, moved = [], {}
        for axis, size in enumerate(self.shape):
            parts = self._parts(axis)
            if parts > 1:
                shape.append(parts)
            moved[axis] = len(shape)
            shape.append(size // parts)
        stack, outputs, inputs = (
            tuple(moved[axis] for axis in axes) for axes in (self.stack, self.outputs, self.inputs)
        )
        others = tuple(a for a in range(len(shape)) if a not in stack + outputs + inputs)
        return _Split(shape, stack + others, outputs, inputs)


class _Split(NamedTuple):
    """A parameter's shape with a new batch axis for each split, and the axes of that shape."""

    shape: list[int]
    batch: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return self.batch + self.outputs + self.inputs

    def size_of(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)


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
            "axis, chosen from 'in', 'out' and 'stack', as in 'stack in 3*out'. An 'in' needs an "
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
