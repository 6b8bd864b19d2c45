"""Gradient accumulation."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.annotations import Count, Flag, Named, Slots
from .._core.hyper import Hyper, hyper, show
from .._core.leaf import Leaf
from .._core.objective import Context
from .._core.part import Trait, tracked
from .._core.wrapper import AbstractWrapper, apply_if, refuse, refuse_loss_evaluation


class MultiSteps(AbstractWrapper):
    """Gather `every_k` gradients, then hand their mean to `inner` as one.

    In between, the parameters come back bit for bit and `inner` does not run.

    Attributes:
        every_k: An integer, or a function of the number of updates so far.
        use_grad_mean: If false, hand over the sum.
        should_skip: Takes the gradients and returns `(skip, info)`, as `skip_not_finite`
            and `skip_large_updates` do. A skipped micro-step does not count.
        has_updated: Whether its last step updated the parameters. A step that an outer
            guard skipped shows only in `metrics()`.
        mini_step: How many gradients are waiting.

    Example:
        ```python
        opt = eqopt.MultiSteps(eqopt.AdamW(1e-3), 4).init(model)
        model, opt = opt.step(grads, model)
        assert not opt.has_updated and opt.mini_step == 1
        ```
    """

    every_k: Hyper = hyper(at_least=1, integer=True)
    _: KW_ONLY
    use_grad_mean: bool = eqx.field(static=True, default=True)
    should_skip: Callable | None = eqx.field(static=True, default=None)

    has_updated: Bool[Array, ""] = tracked(False)
    mini_step: Count = tracked(0)

    def __check_init__(self) -> None:
        refuse(
            self,
            Trait.SEARCHES,
            "it would judge the step of many batches on one",
            "Sum the batches within the loss instead.",
        )
        refuse_loss_evaluation(self)

    def _traits(self) -> Trait:
        return Trait.ACCUMULATES | (Trait.NONE if self.should_skip is None else Trait.GUARDS)

    def _init_leaf(self, param: Array, leaf: Leaf) -> Slots:
        return {"acc_grads": jnp.zeros_like(param)}

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        accepted = self._accepts(grads, context)
        params, opt, applied = apply_if(accepted, self, grads, params, context, MultiSteps._gather)
        return params, opt._with(has_updated=applied), applied

    def _accepts(self, grads: Named, context: Context) -> Flag:
        if self.should_skip is None:
            return True
        verdict = self.should_skip(self._layout.as_tree(context.structure, grads))
        if not (isinstance(verdict, tuple) and len(verdict) == 2 and jnp.shape(verdict[0]) == ()):
            raise TypeError(
                f"should_skip must return (skip, info) with a scalar skip, not {show(verdict)}."
            )
        return jnp.logical_not(verdict[0])

    def _gather(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        seen = self.mini_step + 1

        def gathered(old: Array, grad: Array) -> Array:
            # A running mean cannot overflow, as a sum of finite gradients can.
            share = 1 / seen.astype(old.real.dtype)
            return (1 - share) * old + share * grad if self.use_grad_mean else old + grad

        acc_grads = {name: gathered(x, grads[name]) for name, x in self._slot("acc_grads").items()}
        opt = self._with_slots(acc_grads=acc_grads)._with(mini_step=seen)
        is_full = opt.mini_step >= self._at(self.count).every_k
        return apply_if(is_full, opt, {}, params, context, MultiSteps._release)

    def _release(self, _: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        grads = self._slot("acc_grads")
        params, inner, applied = self.inner._apply(grads, params, context)
        opt = self._with_slots(acc_grads={name: jnp.zeros_like(x) for name, x in grads.items()})
        return params, opt._with(inner=inner, mini_step=jnp.zeros_like(self.mini_step)), applied

    def _own_metrics(self, count: Count) -> dict[str, Array]:
        return {"has_updated": self.has_updated, "mini_step": self.mini_step}
