"""The base classes of update rules."""

import abc
from typing import ClassVar, Generic, Self

from typing_extensions import TypeVar

from .._math import Count, Flag, Named, Slots, Tensor
from .context import Context
from .fields import domains, tracked
from .hooks import Hooks
from .leaf import Leaf
from .optimizer import AbstractOptimizer

State = TypeVar("State", default=Slots)


class AbstractRule(AbstractOptimizer, Generic[State]):
    """An optimizer defined by its formula for one parameter.

    Declare `learning_rate` and any other hyperparameters with `hyper`, and implement
    `init_leaf` and `step_leaf`. The engine walks the tree, checks, casts, evaluates
    schedules, stores and shards. The type argument, if any, declares the slots, which
    jaxtyping then checks with `*shape` bound to the parameter's.

    A matrix rule that declares its slots can have devices share out its work, by defining
    `matrix_axes(self, slot, leaf)`. That gives the `Axes` which cut a slot, or for `None` the
    parameter, into matrices that step independently, or `None` if there are no such axes.

    Example:
        ```python
        from typing import TypedDict

        from jaxtyping import Array, Inexact


        class Trace(TypedDict):
            trace: Inexact[Array, "*shape"]


        class SignMomentum(eqopt.AbstractRule[Trace]):
            learning_rate: eqopt.Hyper = eqopt.hyper(at_least=0)
            decay: eqopt.Hyper = eqopt.hyper(0.9, at_least=0, below=1)

            def init_leaf(self, param, leaf):
                return {"trace": jnp.zeros_like(param)}

            def step_leaf(self, grad, param, state, leaf):
                trace = self.decay * state["trace"] + (1 - self.decay) * grad
                return param - self.learning_rate * jnp.sign(trace), {"trace": trace}
        ```

    Attributes:
        exact_slots: Slots that `Storage` must not compress, such as copies of weights.
        decoupled_decay: Declares that `weight_decay` does nothing but subtract
            `learning_rate * weight_decay * param`, which the modifiers need to know.
        elementwise: Promises that entries are independent, so that the rate or
            `leaf.count` may arrive as an array that broadcasts.
    """

    _count: Count = tracked(0)

    exact_slots: ClassVar[tuple[str, ...]] = ()
    decoupled_decay: ClassVar[bool] = False
    elementwise = False

    _is_leafwise = True

    def __check_init__(self) -> None:
        if "learning_rate" not in domains(self):
            raise TypeError(
                f"{type(self).__name__} must declare "
                "learning_rate: eqopt.Hyper = eqopt.hyper(at_least=0)."
            )

    @property
    def count(self) -> Count:
        return self._count

    @abc.abstractmethod
    def init_leaf(self, param: Tensor, leaf: Leaf) -> State:
        """The state of one parameter: a dict from slot names to arrays.

        A slot made from the values of `param` starts from the weights of the first update.
        """

    @abc.abstractmethod
    def step_leaf(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]:
        """The parameter's new value and new state.

        Arrays are at least float32, complex gradients are already conjugated, and each
        hyperparameter on `self` is a scalar of the same precision.
        """

    def eval_leaf(self, param: Tensor, state: State, leaf: Leaf) -> Tensor:
        """The value to evaluate with. Override it if that is not the one trained on."""
        return param

    def _has_eval_leaf(self) -> bool:
        return type(self).eval_leaf is not AbstractRule.eval_leaf


class AbstractTreeRule(Hooks, AbstractOptimizer, Generic[State]):
    """An optimizer that sees all parameters at once, or needs more than their gradients.

    Implement `apply`, and `init_leaf` if it keeps state for each parameter.

    Example:
        ```python
        class Polyak(eqopt.AbstractTreeRule):
            learning_rate: eqopt.Hyper = eqopt.hyper(1.0, at_least=0)
            needs = ("value",)

            def apply(self, grads, params, ctx):
                rate = jnp.minimum(self.learning_rate, ctx.value / eqopt.tree.vdot(grads, grads))
                return {name: p - rate * grads[name] for name, p in params.items()}, self
        ```
    """

    _count: Count = tracked(0)

    @property
    def count(self) -> Count:
        return self._count

    @abc.abstractmethod
    def apply(
        self, grads: Named, params: Named, ctx: Context
    ) -> tuple[Named, Self] | tuple[Named, Self, Flag]:
        """The new parameters and the new part, from dicts by name in working precision.

        Schedules on `self` are already evaluated. The engine restores every hyperparameter,
        counts, and checks what comes back. A third value may say that no update was made.
        """
