"""The base class of optimizers that are built around another."""

from typing import Any, Self

import jax.numpy as jnp

from .annotations import Count, Flag, Named
from .control import run_if
from .objective import Context
from .optimizer import AbstractOptimizer
from .part import Trait

EVALUATES_LOSS = Trait.NEEDS_LOSS | Trait.SCALES_LOSS


class AbstractWrapper(AbstractOptimizer):
    inner: AbstractOptimizer

    @property
    def count(self) -> Count:
        return self.inner.count

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        params, inner, applied = self.inner._apply(grads, params, context)
        return params, self._with(inner=inner), applied


def refuse(outer: Any, traits: Trait, reason: str, mend: str | None = None) -> None:
    """Refuse a nesting in which `outer` holds a part with any of `traits`.

    The mend defaults to turning the two inside out.
    """
    for inner in outer._inners():
        for part in inner._having(traits):
            a, b = type(outer).__name__, type(part).__name__
            if mend is None and not part._inners():
                mend = f"Use {b} without {a}."
            raise TypeError(
                f"{b} cannot go inside {a}: {reason}. "
                + (mend or f"Put it outside: {b}({a}(...)).")
            )


def refuse_loss_evaluation(outer: Any) -> None:
    refuse(
        outer,
        EVALUATES_LOSS,
        "it works with the loss itself, and would be handed gradients of something else",
    )


def refuse_owners_of_weights(outer: Any) -> None:
    refuse(
        outer,
        Trait.OWNS_WEIGHTS,
        "its state describes the weights that it returns, so nothing may move them",
    )


def apply_if(
    flag: Flag, opt: Any, grads: Named, params: Named, context: Context, apply: Any = None
) -> tuple[Named, Any, Flag]:
    """`opt._apply(...)`, or another such method, if `flag` is set; otherwise nothing runs.

    This is the one place where steps are skipped.
    """
    apply = apply or type(opt)._apply

    def body(carry: tuple) -> tuple:
        params, opt, applied = apply(carry[1], grads, carry[0], context)
        return params, opt, jnp.asarray(applied, bool)

    return run_if(flag, body, (params, opt, jnp.array(False)))
