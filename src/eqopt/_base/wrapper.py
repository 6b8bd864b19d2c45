"""The base class of optimizers that wrap another optimizer."""

from typing import Any, ClassVar, Generic, Self

from typing_extensions import TypeVar

from .._engine.step.context import StepContext, mixed_dtypes
from .._engine.step.returns import checked_apply
from .._math import Count, Flag, Named, described, select
from .._protocol.component import Outcome
from .._protocol.context import Context
from .._protocol.hooks import overrides
from .._protocol.nesting import children, having
from .._protocol.settings import Kind, kind_of
from .._protocol.tags import TAGS, Refusals, Tag, check_tags
from .optimizer import AbstractOptimizer
from .rule import State

Inner = TypeVar("Inner", bound=AbstractOptimizer, default=AbstractOptimizer, covariant=True)

_ONE_LOSS = "Sum the batches within the loss instead."

_REFUSED_BY_ALL: Refusals = {"distributes": "every optimizer must see the gradients of all devices"}
_REFUSED_BY_MOVERS: Refusals = {
    "owns_weights": "its state describes the weights that it returns, so nothing may move them"
}
_REFUSED_BY_ACCUMULATORS: Refusals = {
    "searches": ("its line search would see only the last batch", _ONE_LOSS),
    "hvp": ("it would see the curvature of one batch only", _ONE_LOSS),
    "uses_loss": "it works with the loss itself, and would be handed gradients of something else",
}


class AbstractWrapper(AbstractOptimizer, Generic[Inner, State]):
    """An optimizer that wraps another optimizer, which it runs with `ctx.run`.

    Example:
        ```python
        class HalfStep(eqopt.AbstractWrapper):
            def apply(self, grads, params, ctx):
                moved, inner, _ = ctx.run(self.inner, grads, params)
                halfway = {name: (p + moved[name]) / 2 for name, p in params.items()}
                return halfway, self.evolve(inner=inner)
        ```

    Attributes:
        inner: The wrapped optimizer. If it is a dict of optimizers, its keys are groups, which
            prefix their metrics and can be named in `replace(group=...)`.
        moves_weights: Whether it changes the weights that `inner` returns. If so, it cannot wrap an
            optimizer whose state would be wrong after such a change, and the constraints of the
            wrapped optimizers still hold on its result.
        refuses: Maps each trait or need that the wrapped optimizers must not have to the reason, or
            to `(reason, fix)`.
        skips_itself: Promises that `apply` changes nothing when `ctx.when` is false. An outer
            wrapper that skips a step then needs no branch around this one. Set it in a wrapper that
            has branches of its own, because nested branches are slow to compile.
    """

    inner: Inner

    moves_weights: ClassVar[bool] = True
    refuses: ClassVar[Refusals] = {}
    skips_itself: ClassVar[bool] = False

    _eqopt_kind = Kind.WRAPPER

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not isinstance(cls.refuses, property):
            check_tags(f"{cls.__name__}.refuses", cls.refuses, TAGS)

    def __check_init__(self) -> None:
        if type(self) is AbstractWrapper:
            raise TypeError("AbstractWrapper does nothing by itself. Subclass it.")
        wrapped: list[Any] = [self.inner]
        if isinstance(self.inner, dict) and self.inner:
            wrapped = list(self.inner.values())
        for inner in wrapped:
            if not isinstance(inner, AbstractOptimizer):
                raise TypeError(
                    f"{type(self).__name__}'s inner must be an optimizer, not {described(inner)}."
                )
        for tag, refusal in self._refusals().items():
            for component in self.within(tag):
                raise TypeError(self._refusal_of(component, refusal))

    @property
    def count(self) -> Count:
        inner: Any = self.inner
        if isinstance(inner, dict):
            inner = inner[min(inner)]  # all groups have the same count
        return inner.count

    def within(self, *tags: Tag) -> list[Any]:
        """Return the optimizers and transforms inside this one that have any of these tags.

        A tag is a trait, such as `"guards"`, or an entry of `needs`.
        """
        check_tags("within", tags, TAGS)
        return [found for child in children(self).values() for found in having(child, *tags)]

    def apply(
        self, grads: Named, params: Named, ctx: Context
    ) -> tuple[Named, Self] | tuple[Named, Self, Flag]:
        """Return the new parameters and the new wrapper, as `AbstractTreeRule.apply` does.

        By default, this runs `inner` and does nothing else.
        """
        params, inner, applied = ctx.run(self.inner, grads, params)
        return params, self.evolve(inner=inner), applied

    def _advance(self, ctx: StepContext) -> Outcome:
        now = ctx.scheduled(self)
        with mixed_dtypes():
            returned = now.apply(ctx.grads, ctx.params, ctx)
        params, wrapper, applied = checked_apply(self, returned, ctx.params, ctx.state_changes)
        if applied is None:
            applied = self._has_updated(wrapper, ctx)
        has_own_constraint = overrides(self, "constrain") or self._has_constraining_transform()
        if has_own_constraint or (self.moves_weights and having(self, "constrains")):
            params = select(applied, ctx.constrain(self, params), params)
        return Outcome(params, wrapper, applied)

    def _implied_tags(self) -> set[Tag]:
        return {"moves_weights"} if self.moves_weights else set()

    def _has_constraining_transform(self) -> bool:
        """A transform returns no weights, so the wrapper that holds it applies its constraint."""
        transforms = [x for x in children(self).values() if kind_of(x) is Kind.TRANSFORM]
        return any(overrides(x, "constrain") for x in transforms)

    def _has_updated(self, new: Self, ctx: StepContext) -> Flag:
        """Whether an update was made, for an `apply` that did not say so itself."""
        for change in ctx.state_changes:
            is_optimizer = kind_of(change.after) in (Kind.RULE, Kind.WRAPPER)
            # The very same array means that `apply` returned this run's optimizer.
            if is_optimizer and change.after.count is new.count:
                return change.applied
        return new.count != self.count

    def _refusals(self) -> Refusals:
        refusals = dict(_REFUSED_BY_ALL)
        if self.moves_weights or self._has_constraining_transform():
            refusals |= _REFUSED_BY_MOVERS
        if "accumulates" in self.traits:
            refusals |= _REFUSED_BY_ACCUMULATORS
        return refusals | dict(self.refuses)

    def _refusal_of(self, component: Any, refusal: str | tuple[str, str]) -> str:
        outer, name = type(self).__name__, type(component).__name__
        if not isinstance(refusal, str):
            reason, fix = refusal
        elif children(component):
            reason, fix = refusal, f"Put it outside: {name}({outer}(...))."
        else:
            reason, fix = refusal, f"Use {name} without {outer}."
        return f"{name} cannot go inside {outer}: {reason}. {fix}"
