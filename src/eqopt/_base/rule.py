"""The base classes of update rules."""

import abc
import inspect
from typing import Any, ClassVar, Generic, Self

import jax
import jax.numpy as jnp
from typing_extensions import TypeVar

from .._engine.step.context import StepContext, mixed_dtypes
from .._engine.step.loop import for_each_parameter
from .._engine.step.returns import checked_apply
from .._math import Count, Flag, Named, Slots, Tensor, all_finite, select, some, times
from .._protocol.component import Outcome
from .._protocol.context import Context
from .._protocol.fields import altered, tracked
from .._protocol.hooks import hook, overrides
from .._protocol.hyper import domains
from .._protocol.leaf import Leaf
from .._protocol.tags import Tag
from .optimizer import AbstractOptimizer

State = TypeVar("State", default=Slots)


class AbstractRule(AbstractOptimizer, Generic[State]):
    """An optimizer defined by its formula for one parameter.

    Declare `learning_rate` and any other hyperparameters with `hyper`, and implement
    `init_leaf` and `step_leaf`. eqopt loops over the parameters, checks and casts them, evaluates
    schedules, and stores and shards the state. Each state array that a rule keeps for a parameter
    is called a *slot*. The optional type argument declares the slots, and jaxtyping then checks
    them with `*shape` bound to the parameter's shape.

    A rule may also override hooks, such as `start` and `report`. If its update needs all parameters
    at once, subclass `AbstractTreeRule` instead.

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
        decoupled_decay: Declares that `weight_decay` does nothing but subtract
            `learning_rate * weight_decay * param`, which wrappers such as `Cautious` need to know.
    """

    _count: Count = tracked(0)

    decoupled_decay: ClassVar[bool] = False

    _is_per_parameter = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        apply = vars(cls).get("apply")
        is_meant_as_hook = callable(apply) and "ctx" in inspect.signature(apply).parameters
        if is_meant_as_hook and cls._advance is AbstractRule._advance:
            raise TypeError(
                f"{cls.__name__}.apply would never run, because a rule for one parameter steps "
                "through step_leaf. Subclass AbstractTreeRule, or wrap the rule in an "
                "AbstractWrapper."
            )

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
        """Return the initial state of one parameter, as a dict from slot names to arrays.

        A slot that depends on the values of `param` is computed again from the weights that the
        first update receives. So a user can load pretrained weights after `init`.
        """

    @abc.abstractmethod
    def step_leaf(
        self, grad: Tensor, param: Tensor, state: State, leaf: Leaf
    ) -> tuple[Tensor, State]:
        """Return the parameter's new value and its new state.

        The arrays are at least float32, and complex gradients are already conjugated. Each
        hyperparameter on `self` is a scalar of the same precision, even if it is a schedule.
        """

    def eval_leaf(self, param: Tensor, state: State, leaf: Leaf) -> Tensor:
        """Return the parameter's value for `eval_params`. By default, that is its trained value."""
        return param

    @hook
    def evaluate(self, params: Named, ctx: Context) -> Named:
        """The weights for `eval_params`. By default, those that `eval_leaf` gives."""
        params, _ = ctx.map(self, _evaluated, params)
        return params

    def _advance(self, ctx: StepContext) -> Outcome:
        params, state = for_each_parameter(
            ctx.scheduled(self),
            type(self).step_leaf,
            (ctx.grads, ctx.params),
            ctx.update_number,
            is_update=True,
            rate_factors=ctx.rates,
        )
        params = ctx.constrain(self, params)
        return Outcome(params, altered(self, state=state, _count=ctx.update_number), True)

    def _implied_tags(self) -> set[Tag]:
        if type(self).eval_leaf is AbstractRule.eval_leaf:
            return set()
        return {"averages", "owns_weights"}


def _evaluated(rule: AbstractRule, param: Tensor, state: Slots, leaf: Leaf) -> tuple[Tensor, Slots]:
    return rule.eval_leaf(param, state, leaf), state


class AbstractTreeRule(AbstractOptimizer, Generic[State]):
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
        """Return the new parameters and the new rule.

        `grads` and `params` are dicts keyed by parameter name, in at least float32. Schedules on
        `self` are already evaluated. Afterwards, eqopt restores every hyperparameter, advances the
        count and checks the result. You may return a third value that says whether an update was
        made.
        """

    def _advance(self, ctx: StepContext) -> Outcome:
        if scaled := [name for name in ctx.params if name in ctx.rates]:
            raise TypeError(
                f"{type(self).__name__} takes one step for all parameters, so a wrapper cannot "
                f"scale the learning rate of {some(scaled)} separately. Give it one scalar factor, "
                "or use eqopt.Groups."
            )
        now = ctx.scheduled(self)
        with mixed_dtypes():
            returned = now.apply(ctx.grads, ctx.params, ctx)
        params, rule, applied = checked_apply(self, returned, ctx.params, ctx.state_changes)

        if ctx.common_rate is not None and "learning_rate" not in domains(self):
            # There is no learning rate to scale, so scale the step itself.
            for name, old in ctx.params.items():
                params[name] = old + times(ctx.common_rate, params[name] - old)

        if applied is None:
            applied = True
        if overrides(self, "constrain"):
            params = select(applied, ctx.constrain(self, params), params)
        if applied is True:
            return Outcome(params, altered(rule, _count=ctx.update_number), True)
        # A failed attempt counts too, so that schedules move on, unless its input was not finite.
        is_finite = all_finite(jax.tree.leaves((ctx.grads, ctx.loss_value)))
        count = jnp.where(applied | is_finite, ctx.update_number, self.count)
        return Outcome(params, altered(rule, _count=count), applied)

    def _implied_tags(self) -> set[Tag]:
        return {"whole_tree"}
