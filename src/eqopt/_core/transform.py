"""The base classes of gradient transforms."""

import abc
from typing import ClassVar, Self, TypeVar

import jax
from jaxtyping import Array, PyTree

from . import checks, sharding, weights
from .annotations import Count, Named, Slots, Tensor, Tree
from .leaf import Leaf
from .leafwise import Leaves
from .numerics import increment
from .part import tracked
from .paths import Flat
from .stateful import Stateful

T = TypeVar("T", bound="AbstractTransform")


class AbstractTransform(Stateful):
    """Gradients in, gradients out. It applies no learning rate and no sign.

    Put transforms before an optimizer with `Chain`, or use one by itself through `init`
    and `update`. To write one, declare hyperparameters with `hyper`, implement
    `update_leaf`, and implement `init_leaf` if it has state.

    Attributes:
        needs_params: Declares that `update_leaf` reads `param`.
    """

    _count: Count = tracked(0)

    needs_params: ClassVar[bool] = False
    _follows_storage: ClassVar[bool] = True

    @property
    def count(self) -> Count:
        """The number of gradients that it has transformed."""
        return self._count

    def update(self: T, grads: Tree, params: PyTree | None = None) -> tuple[Tree, T]:
        """The transformed gradients, in their own dtypes, and the updated transform."""
        layout, gradient, named = checks.layout_of(self), Flat(grads), None
        if params is not None:
            checks.check_order(gradient, model := Flat(params))
            named = layout.read(model)
        elif self.needs_params:
            raise TypeError(
                f"{type(self).__name__} needs the parameters: call update(grads, params)."
            )
        new, transform = _compiled_update(self, layout.read(gradient), named)
        return layout.write(gradient, new), transform

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Slots:
        """The state of one parameter: a dict from slot names to arrays."""
        return {}

    @abc.abstractmethod
    def update_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        """One parameter's new gradient and new state, under the terms of `step_leaf`.

        `param` is None when `update` is called without parameters.
        """

    def _init_leaf(self, param: Array, leaf: Leaf) -> Slots:
        return self.init_leaf(param, leaf)

    def _is_stateful(self) -> bool:
        return type(self).init_leaf is not AbstractTransform.init_leaf

    def _advance(self, grads: Named, params: Named | None, step: Count) -> tuple[Named, Self]:
        """Schedules see `step`, which in a `Chain` is the optimizer's count."""
        grads, transform = self._transform(grads, params, step)
        return grads, transform._with(_count=increment(self.count))

    def _transform(self, grads: Named, params: Named | None, step: Count) -> tuple[Named, Self]:
        leaves = Leaves(self._at(step), increment(self.count))
        grads, state = leaves.update(type(self).update_leaf, grads, params)
        return grads, self._with(state=state)


class AbstractTreeTransform(AbstractTransform):
    """A transform that looks at all gradients together."""

    _follows_storage: ClassVar[bool] = False

    @abc.abstractmethod
    def _transform(self, grads: Named, params: Named | None, step: Count) -> tuple[Named, Self]: ...

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        raise TypeError(f"{type(self).__name__} acts on the whole tree: call update.")


@jax.jit(inline=True)
def _compiled_update(transform: T, grads: Named, params: Named | None) -> tuple[Named, T]:
    layout = transform._layout
    if params is not None:
        checks.check_params(transform, params)
    checks.check_grads(transform, grads)
    checks.check_state(transform)

    def update(transform: T, raw: Named, params: Named | None) -> tuple[Named, T]:
        params = None if params is None else weights.working_params(transform, params)
        new, transform = transform._advance(
            weights.working_grads(layout, raw), params, transform.count
        )
        # Back to the convention of jax.grad, so that the result can go to any optimizer.
        return {n: weights.conjugate(x).astype(raw[n].dtype) for n, x in new.items()}, transform

    grads = layout.pick(grads)
    return sharding.same_shardings(update, (grads, transform), transform, grads, params)
