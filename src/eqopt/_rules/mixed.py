"""The base of the matrix rules that take every other parameter too."""

from .._engine import Axes, Leaf, Role
from .._math import Tensor
from .matrix import AbstractMatrixRule, State


class AbstractMixedRule(AbstractMatrixRule[State]):
    """It sees each layer of what is no matrix as one column, whose `axes.inputs` is empty."""

    def init_leaf(self, param: Tensor, leaf: Leaf) -> State:
        return self._init_matrices(param, self._axes(leaf.role, leaf.axes))

    def _axes(self, role: Role, axes: Axes) -> Axes:
        if role in (Role.BIAS, Role.NORM) or not axes.inputs:
            return Axes(axes.shape, outputs=axes.layer, stack=axes.stack)
        return super()._axes(role, axes)


def batch_axis(axes: Axes) -> int | None:
    """The parameter's axis behind the first of `axes.to_matrices`."""
    return min(set(range(len(axes.shape))) - {*axes.outputs, *axes.inputs}, default=None)
