"""What the rules that treat a weight as a linear map have in common."""

import abc
import dataclasses
import itertools
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Inexact

from .._engine import (
    AbstractRule,
    Axes,
    Context,
    Hyper,
    Leaf,
    Role,
    Selector,
    hyper,
    option,
    required_hyper,
    selector,
)
from .._math import Named, Scalar, Tensor, average, some

Matrices: TypeAlias = Inexact[Array, "batch rows cols"]
Squares: TypeAlias = Inexact[Array, "batch size size"]
Square: TypeAlias = Inexact[Array, "size size"]

PER_MATRIX = (1, 2)


def adjoint(x: Inexact[Array, "*batch rows cols"]) -> Inexact[Array, "*batch cols rows"]:
    return x.conj().mT


def one_by_one(factorise: Callable[..., Any]) -> Callable[..., Any]:
    """Map a function of single matrices over a batch, in a loop even under `vmap`.

    On CPU, a batched factorisation blocks one of XLA's threads while it waits for the
    others. As many at once as there are cores wait for ever (seen with jaxlib 0.10.2).
    """
    return jax.vmap(sequential_vmap(factorise))


State = TypeVar("State")


class AbstractMatrixRule(AbstractRule[State]):
    """A rule for parameters that hold `(out, in)` matrices, and for no others."""

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()
    outputs_last: bool = option(False)

    decoupled_decay = True
    traits = ("whitens",)
    _usual_rate: ClassVar[str] = "0.02"
    _is_divisible: ClassVar[bool] = False  # `_slot_matrices` describes all of its state

    @abc.abstractmethod
    def _init_matrices(self, param: Tensor, axes: Axes) -> State: ...

    @abc.abstractmethod
    def _step_matrices(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]: ...

    def init_leaf(self, param: Tensor, leaf: Leaf) -> State:
        if leaf.role in (Role.BIAS, Role.NORM) or not leaf.axes.inputs:
            name = type(self).__name__
            raise TypeError(
                f"{name} updates matrices, and this parameter ({leaf.role!r}, shape "
                f"{param.shape}) is not one. Give the others a rule of their own:\n"
                f"    Groups(hidden=(Role.MATRIX, {name}({self._usual_rate})), rest=AdamW(3e-4))\n"
                "Pick arrays that no Equinox layer owns by name, as in '*.kernel'."
            )
        return self._init_matrices(param, self._axes(leaf.role, leaf.axes))

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]:
        if param.size == 0:
            return param, state
        leaf = dataclasses.replace(leaf, axes=self._axes(leaf.role, leaf.axes))
        return self._step_matrices(grad, param, state, leaf)

    def start(self, params: Named, ctx: Context) -> Self:
        facts = (ctx.parameters[name] for name in params)
        is_read = [x.role is Role.OTHER and not x.axes.splits and len(x.shape) > 2 for x in facts]
        if self.outputs_last and any(is_read):
            warnings.warn(
                f"{some(itertools.compress(params, is_read))} could be a stack of layers or a "
                "convolution, and outputs_last=True reads it as one convolution. Say which with "
                "init(model, axes={name: 'stack in out'}), or 'in in in out'.",
                stacklevel=2,
            )
        return self

    def matrix_axes(self, slot: str | None, leaf: Leaf) -> Axes | None:
        """How a slot, or for None the parameter, divides into matrices that step alone."""
        if not self._is_divisible or type(self).step_leaf is not AbstractMatrixRule.step_leaf:
            return None
        return self._slot_matrices(slot, self._axes(leaf.role, leaf.axes))

    def _slot_matrices(self, slot: str | None, axes: Axes) -> Axes | None:
        return axes if slot is None or slot in ("mu", "nu") else None

    def _axes(self, role: Role, axes: Axes) -> Axes:
        if not (self.outputs_last and role is Role.OTHER) or axes.splits:
            return axes
        *inputs, output = range(len(axes.shape))
        return Axes(axes.shape, outputs=(output,), inputs=tuple(inputs))


class AbstractKroneckerRule(AbstractMatrixRule[State]):
    """A matrix rule that averages `G G^H` in the slot `left` and `G^H G` in `right`.

    A side longer than `max_precond_dim` has no slots. Any other slot of a side has the
    side's name as a prefix.
    """

    _: KW_ONLY
    precondition_frequency: Hyper = hyper(10, at_least=1, integer=True)
    max_precond_dim: int = option(10000, at_least=0)

    # Equal shapes share one compiled refresh.
    traits = ("whitens", "batched", "squares")
    _usual_rate: ClassVar[str] = "3e-3"

    def _init_sides(self, param: Tensor, axes: Axes, derived: str, only: str | None = None) -> Any:
        """Zero statistics, and the identity in the slot that is computed from them."""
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

    def _slot_matrices(self, slot: str | None, axes: Axes) -> Axes | None:
        batch, rows, cols = axes.matrix_shape
        size = {"left": rows, "right": cols}.get((slot or "").partition("_")[0])
        if size is None:
            return super()._slot_matrices(slot, axes)
        return Axes((batch, size, size), outputs=(1,), inputs=(2,))

    def slot_axes(self, slot: str, leaf: Leaf) -> tuple[int | None, ...] | None:
        if not slot.startswith(("left", "right")):
            return None
        axes = self._axes(leaf.role, leaf.axes)
        sides = axes.outputs + axes.inputs
        others = (axis for axis in range(len(axes.shape)) if axis not in sides)
        own = axes.outputs if slot.startswith("left") else axes.inputs
        return next(others, None), own[0], None


def factors(grad: Matrices, state: Any) -> dict[str, Matrices]:
    """For each side that has a statistic, the `F` whose `F F^H` it averages."""
    both = {"left": grad, "right": adjoint(grad)}
    return {side: factor for side, factor in both.items() if side in state}


def statistics(grad: Matrices, state: Any, decay: Scalar) -> Any:
    return {
        side: average(state[side], factor @ adjoint(factor), decay)
        for side, factor in factors(grad, state).items()
    }


def sandwich(left: Squares | None, x: Matrices, right: Squares | None) -> Matrices:
    """`left @ x @ right`, where None is the identity."""
    x = x if left is None else left @ x
    return x if right is None else x @ right
