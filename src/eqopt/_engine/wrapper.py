"""The base class of optimizers that are built around another."""

from typing import Any, Generic, Self, cast

from typing_extensions import TypeVar

from .._math import Count, Flag, Named
from .context import Context
from .hooks import Hooks
from .optimizer import AbstractOptimizer
from .rule import State
from .stack import children, having

Inner = TypeVar("Inner", bound=AbstractOptimizer, default=AbstractOptimizer, covariant=True)

_OWNERS = {
    "owns_weights": "its state describes the weights that it returns, so nothing may move them"
}
_OUTERMOST = {"distributes": "every part must see the gradients of all devices"}


class AbstractWrapper(Hooks, AbstractOptimizer, Generic[Inner, State]):
    """An optimizer around another, which it runs with `ctx.run`.

    Example:
        ```python
        class HalfStep(eqopt.AbstractWrapper):
            def apply(self, grads, params, ctx):
                moved, inner, _ = ctx.run(self.inner, grads, params)
                halfway = {name: (p + moved[name]) / 2 for name, p in params.items()}
                return halfway, self.evolve(inner=inner)
        ```

    Attributes:
        inner: The optimizer within.
        moves_weights: Whether it returns other weights than `inner` did. If so it refuses
            parts that own their weights, and constraints within still hold on its result.
        refuses: For each tag that no part within may have, the reason, or `(reason, mend)`.
    """

    inner: Inner

    moves_weights = True
    refuses = cast(Any, {})

    _eqopt_kind = "wrapper"

    def __check_init__(self) -> None:
        if type(self) is AbstractWrapper:
            raise TypeError("AbstractWrapper does nothing by itself. Subclass it.")
        outer, inner = type(self).__name__, self.inner
        for x in inner.values() if isinstance(inner, dict) and inner else (inner,):
            if not isinstance(x, AbstractOptimizer):
                found = f"{x.__name__} (the class)" if isinstance(x, type) else type(x).__name__
                raise TypeError(f"{outer}'s inner must be an optimizer, not {found}.")
        refused = _OUTERMOST | (_OWNERS if self.moves_weights else {}) | self.refuses
        for tag, reason in refused.items():
            for part in self.within(tag):
                reason, mend = (reason, None) if isinstance(reason, str) else reason
                name = type(part).__name__
                swap, drop = (
                    f"Put it outside: {name}({outer}(...)).",
                    f"Use {name} without {outer}.",
                )
                mend = mend or (swap if children(part) else drop)
                raise TypeError(f"{name} cannot go inside {outer}: {reason}. {mend}")

    @property
    def count(self) -> Count:
        inner: Any = self.inner
        return (inner[min(inner)] if isinstance(inner, dict) else inner).count

    def within(self, *tags: str) -> list[Any]:
        """The parts inside this one that have any of these traits or needs."""
        return [part for child in children(self).values() for part in having(child, *tags)]

    def apply(
        self, grads: Named, params: Named, ctx: Context
    ) -> tuple[Named, Self] | tuple[Named, Self, Flag]:
        """As for `AbstractTreeRule`. By default it runs `inner` and does nothing else."""
        params, inner, applied = ctx.run(self.inner, grads, params)
        return params, self.evolve(inner=inner), applied
