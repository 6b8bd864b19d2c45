"""The base classes of update rules."""

import abc
from typing import Any, ClassVar, Self

from jaxtyping import Array

from .annotations import Count, Flag, Named, Slots, Tensor
from .arrays import own_copy
from .hyper import domains
from .leaf import Leaf
from .leafwise import Leaves
from .numerics import increment, times
from .objective import Context
from .optimizer import AbstractOptimizer
from .part import Part, Trait, tracked


class AbstractTreeRule(AbstractOptimizer):
    """An innermost optimizer: it owns the count and, as a rule, a learning rate.

    One that couples its parameters implements `_apply` itself.
    """

    _count: Count = tracked(0)

    # False if its slots have the usual names but hold something else, which `carry` must not mix.
    _has_usual_slots: ClassVar[bool] = True

    @property
    def count(self) -> Count:
        return self._count

    def _now(self, context: Context) -> Self:
        """A copy with the hyperparameters of the coming update."""
        rule: Any = self._at(self.count)
        if context.rate_scale is None:
            return rule
        return rule._with(learning_rate=times(context.rate_scale, rule.learning_rate))

    def _own_metrics(self, count: Count) -> dict[str, Array]:
        if "learning_rate" not in domains(self):
            return {}
        return {"learning_rate": vars(self._at(count))["learning_rate"]}

    def _lineage(self) -> type:
        return AbstractTreeRule if self._has_usual_slots else type(self)

    def _counting_on_from(self, old: Part) -> Self:
        return self._with(_count=own_copy(old.count))


class AbstractRule(AbstractTreeRule):
    """An optimizer defined by its formula for one parameter.

    Declare `learning_rate` and any other hyperparameters with `hyper`, and implement
    `init_leaf` and `step_leaf`. The base class walks the tree, checks, casts, evaluates
    schedules, stores and shards.

    Example:
        ```python
        class SignMomentum(eqopt.AbstractRule):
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
    """

    exact_slots: ClassVar[tuple[str, ...]] = ()
    decoupled_decay: ClassVar[bool] = False

    _follows_storage: ClassVar[bool] = True
    _is_modifiable: ClassVar[bool] = True  # false if its update is no plain step at its rate
    _batches_leaves: ClassVar[bool] = False  # worth it where a step is matrix products

    def __check_init__(self) -> None:
        if "learning_rate" not in domains(self):
            raise TypeError(
                f"{type(self).__name__} must declare "
                "learning_rate: eqopt.Hyper = eqopt.hyper(at_least=0)."
            )

    @abc.abstractmethod
    def init_leaf(self, param: Tensor, leaf: Leaf) -> Slots:
        """The state of one parameter: a dict from slot names to arrays."""

    @abc.abstractmethod
    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Slots, leaf: Leaf
    ) -> tuple[Tensor, Slots]:
        """The parameter's new value and new state.

        Arrays are at least float32, complex gradients are already conjugated, and each
        hyperparameter on `self` is a scalar of the same precision.
        """

    def eval_leaf(self, param: Tensor, state: Slots, leaf: Leaf) -> Tensor:
        """The value to evaluate with. Override it if that is not the one trained on."""
        return param

    def _traits(self) -> Trait:
        averages = type(self).eval_leaf is not AbstractRule.eval_leaf
        return Trait.AVERAGES | Trait.OWNS_WEIGHTS if averages else Trait.NONE

    def _init_leaf(self, param: Array, leaf: Leaf) -> Slots:
        return self.init_leaf(param, leaf)

    def _is_compressible(self, slot: str) -> bool:
        return slot not in self.exact_slots

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        count = increment(self.count)
        leaves = Leaves(self._now(context), count)
        params, state = leaves.update(
            type(self).step_leaf, grads, params, batch=self._batches_leaves
        )
        return params, self._with(state=state, _count=count), True

    def _evaluation(self, params: Named) -> Named:
        if not self._traits() & Trait.AVERAGES:
            return params
        return Leaves(self._at(self.count), self.count).update(_eval_leaf, params)[0]


def _eval_leaf(rule: AbstractRule, param: Array, state: Slots, leaf: Leaf) -> tuple[Array, Slots]:
    return rule.eval_leaf(param, state, leaf), state
