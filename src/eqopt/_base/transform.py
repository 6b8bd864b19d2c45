"""The base classes of gradient transforms."""

import abc
from typing import ClassVar, Generic, Self

from .._engine import checks
from .._engine.step import driver
from .._engine.step.context import StepContext, mixed_dtypes
from .._engine.step.loop import for_each_parameter
from .._engine.step.returns import checked_apply
from .._math import Count, Named, Tensor, Tree
from .._model.paths import Flat
from .._protocol.component import Outcome, setup_of
from .._protocol.context import Context
from .._protocol.fields import altered, tracked
from .._protocol.hooks import overrides
from .._protocol.leaf import Leaf
from .._protocol.settings import Kind
from .rule import State
from .stateful import AbstractStateful


class AbstractTransform(AbstractStateful, Generic[State]):
    """A map from gradients to gradients. It applies no learning rate and no minus sign.

    Put transforms before an optimizer with `Chain`, or use one by itself through `init`
    and `update`. To write one, declare hyperparameters with `hyper`, implement
    `update_leaf`, and implement `init_leaf` if it has state.

    Attributes:
        needs_params: Declares that `update_leaf` reads `param`.
    """

    _count: Count = tracked(0)

    needs_params: ClassVar[bool] = False

    _eqopt_kind = Kind.TRANSFORM
    _is_per_parameter = True

    def __check_init__(self) -> None:
        if overrides(self, "rate_factors"):
            raise TypeError(
                f"{type(self).__name__}.rate_factors would have no effect, because a transform has "
                "no learning rate and no optimizer inside it. Subclass AbstractWrapper instead."
            )

    @property
    def count(self) -> Count:
        """The number of gradients that it has transformed."""
        return self._count

    def update(self, grads: Tree, params: object = None) -> tuple[Tree, Self]:
        """Return the transformed gradients, in their original dtypes, and the updated transform.

        Args:
            grads: The gradient, as `eqx.filter_grad` or `jax.grad` returns it.
            params: The model, for a transform that reads the weights.
        """
        layout = setup_of(self).layout
        gradient, named = Flat(grads), None
        if params is not None:
            model = Flat(params)
            checks.check_order(gradient, model)
            named = layout.read(model)
        elif self.needs_params or overrides(self, "gradient") or overrides(self, "record"):
            raise TypeError(
                f"{type(self).__name__} needs the parameters: call update(grads, params)."
            )
        named_grads = layout.read_gradients(gradient)
        new, transform = driver.transform_gradients(self, named_grads, named, gradient.structure)
        return layout.write_gradients(gradient, new), transform

    @abc.abstractmethod
    def update_leaf(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]:
        """One parameter's new gradient and new state. Arrays are as for `step_leaf`.

        `param` is None when `update` is called without parameters.
        """

    def _advance(self, ctx: StepContext) -> Outcome:
        grads, state = for_each_parameter(
            ctx.scheduled(self),
            type(self).update_leaf,
            (ctx.grads, ctx.params),
            ctx.update_number,
            is_update=True,
        )
        return Outcome(grads, altered(self, state=state, _count=ctx.update_number), True)


class AbstractTreeTransform(AbstractTransform[State]):
    """A transform that looks at all gradients together. Implement `apply`."""

    _is_per_parameter = False

    @abc.abstractmethod
    def apply(self, grads: Named, params: Named | None, ctx: Context) -> tuple[Named, Self]:
        """The new gradients and the new transform, as for `AbstractTreeRule.apply`."""

    def update_leaf(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]:
        raise TypeError(f"{type(self).__name__} acts on the whole tree: call update.")

    def _advance(self, ctx: StepContext) -> Outcome:
        now = ctx.scheduled(self)
        with mixed_dtypes():
            returned = now.apply(ctx.grads, ctx.params, ctx)
        grads, transform, _ = checked_apply(self, returned, ctx.grads, ctx.state_changes)
        return Outcome(grads, altered(transform, _count=ctx.update_number), True)
