"""The base class of rules that treat a weight as a linear map."""

import abc
from dataclasses import KW_ONLY
from typing import ClassVar

from .._math import Tensor, with_decay
from .._math.linalg import Matrices
from .._model.axes import Axes, Role
from .._model.selectors import Selector
from .._protocol.fields import altered, option, selector
from .._protocol.hyper import Hyper, hyper, required_hyper
from .._protocol.leaf import Leaf
from .rule import AbstractRule, State


class AbstractMatrixRule(AbstractRule[State]):
    """A rule for parameters that hold `(out, in)` matrices, such as `Muon` and `Shampoo`.

    Implement `init_matrices` and `step_matrices`. They work like `init_leaf` and `step_leaf`, but
    receive only parameters whose inputs and outputs are known. `leaf.axes.to_matrices` views such a
    parameter as a batch of matrices, whether it is a convolution, a stack of layers or a fused
    projection. The class provides a learning rate and decoupled weight decay, which `moved`
    applies.

    Example:
        ```python
        class UnitRows(eqopt.AbstractMatrixRule):
            def init_matrices(self, param, leaf):
                return {}

            def step_matrices(self, grad, param, state, leaf):
                g = leaf.axes.to_matrices(grad)
                lengths = jnp.linalg.norm(g, axis=2, keepdims=True)
                return self.moved(param, g / (lengths + 1e-8), leaf), state


        opt = eqopt.Groups(hidden=(eqopt.Role.MATRIX, UnitRows(0.01)), rest=eqopt.Adam(1e-3))
        model, opt = opt.init(model).step(grads, model)
        ```

    Attributes:
        no_decay: A selector for the parameters that are exempt from `weight_decay`.
        outputs_last: How to read an array whose axes are not known from its layer, or from `init`'s
            `axes=` or `trace=`. `True` is `(in, out)`, as in Flax and in `x @ W`, and `False` is
            `(..., out, in)`. By default, such an array raises a `TypeError`.
        takes_vectors: Set it in a subclass that accepts biases and other vectors too. Each layer's
            vector is then viewed as one column, and its `leaf.axes.inputs` is empty.
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()
    outputs_last: bool | None = option(None)

    takes_vectors: ClassVar[bool] = False
    decoupled_decay = True
    traits = ("whitens",)

    @abc.abstractmethod
    def init_matrices(self, param: Tensor, leaf: Leaf) -> State:
        """The state of one parameter: a dict from slot names to arrays."""

    @abc.abstractmethod
    def step_matrices(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]:
        """The parameter's new value and new state. Both arrays have the parameter's shape."""

    def moved(self, param: Tensor, direction: Matrices, leaf: Leaf) -> Tensor:
        """Return `param - learning_rate * (direction + weight_decay * param)`.

        `direction` is a batch of matrices, shaped like the result of `leaf.axes.to_matrices`.
        """
        step = with_decay(leaf.axes.from_matrices(direction), param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * step

    def axes_of(self, leaf: Leaf) -> Axes:
        """The axes that `step_matrices` sees, for hooks such as `slot_axes` and `matrix_axes`."""
        axes, name = leaf.axes, type(self).__name__
        if leaf.role in (Role.BIAS, Role.NORM) or not axes.inputs:
            if self.takes_vectors:
                return Axes(axes.shape, outputs=axes.layer, stack=axes.stack)
            raise TypeError(
                f"{name} updates matrices, and this parameter ({leaf.role!r}, shape "
                f"{axes.shape}) is not one. Give the others a rule of their own:\n"
                f"    Groups(hidden=(Role.MATRIX, {name}(...)), rest=AdamW(3e-4))\n"
                "If some arrays belong to no known layer, pass trace= to init to infer their roles."
            )
        if not axes.known and self.outputs_last is not None:
            *stack, first, second = range(len(axes.shape))
            if not self.outputs_last:
                return Axes(axes.shape, outputs=(first,), inputs=(second,), stack=tuple(stack))
            if not stack:  # with more axes, it could be a stack of layers or a convolution
                return Axes(axes.shape, outputs=(second,), inputs=(first,))
        axes.require_known(name)
        return axes

    def init_leaf(self, param: Tensor, leaf: Leaf) -> State:
        return self.init_matrices(param, altered(leaf, axes=self.axes_of(leaf)))

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]:
        if param.size == 0:
            return param, state
        return self.step_matrices(grad, param, state, altered(leaf, axes=self.axes_of(leaf)))

    def can_carry_rows(self, leaf: Leaf) -> bool:
        """True only if the first axis runs over whole matrices, whose state may mix their rows."""
        return 0 in self.axes_of(leaf).stack
