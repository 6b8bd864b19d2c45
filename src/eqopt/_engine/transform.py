"""The base classes of gradient transforms."""

import abc
from typing import ClassVar, Generic, Self

from .._math import Count, Named, Tensor, Tree
from .._model.paths import Flat
from . import checks, driver
from .context import Context
from .fields import tracked
from .hooks import Hooks
from .leaf import Leaf
from .part import Part
from .rule import State
from .stack import layout_of


class AbstractTransform(Part, Generic[State]):
    """Gradients in, gradients out. It applies no learning rate and no sign.

    Put transforms before an optimizer with `Chain`, or use one by itself through `init`
    and `update`. To write one, declare hyperparameters with `hyper`, implement
    `update_leaf`, and implement `init_leaf` if it has state.

    Attributes:
        needs_params: Declares that `update_leaf` reads `param`.
    """

    _count: Count = tracked(0)

    needs_params: ClassVar[bool] = False

    _eqopt_kind = "transform"
    _is_leafwise = True

    @property
    def count(self) -> Count:
        """The number of gradients that it has transformed."""
        return self._count

    def update(self, grads: Tree, params: object = None) -> tuple[Tree, Self]:
        """The transformed gradients, in their own dtypes, and the updated transform."""
        layout, gradient, named = layout_of(self), Flat(grads), None
        if params is not None:
            checks.check_order(gradient, model := Flat(params))
            named = layout.read(model)
        elif self.needs_params:
            raise TypeError(
                f"{type(self).__name__} needs the parameters: call update(grads, params)."
            )
        new, transform = driver.compiled_update(
            self, layout.read(gradient), named, None, None, gradient.structure, False
        )
        return layout.write(gradient, new), transform

    @abc.abstractmethod
    def update_leaf(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]:
        """One parameter's new gradient and new state, under the terms of `step_leaf`.

        `param` is None when `update` is called without parameters.
        """


class AbstractTreeTransform(Hooks, AbstractTransform[State]):
    """A transform that looks at all gradients together. Implement `apply`."""

    _is_leafwise = False

    @abc.abstractmethod
    def apply(self, grads: Named, params: Named | None, ctx: Context) -> tuple[Named, Self]:
        """The new gradients and the new part, under the terms of `AbstractTreeRule.apply`."""

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]:
        raise TypeError(f"{type(self).__name__} acts on the whole tree: call update.")
