"""An Armijo line search along another optimizer's step."""

from dataclasses import KW_ONLY
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._base import AbstractWrapper, Context, Hyper, Inner, Leaf, hyper, option, tracked
from .._math import Flag, Named, Scalar, Tensor, all_finite, any_nonzero, difference, dot, select
from .searches import line
from .searches.armijo import Ladder, armijo_search
from .solver import AbstractLineSearch, Evaluation, StoredGradient

_LEFT_BEHIND = "it keeps weights of its own, which a shortened step would leave behind"


class Backtracking(AbstractLineSearch, AbstractWrapper[Inner, StoredGradient]):
    r"""Shorten the inner optimizer's step until the loss falls enough.

    With $d$ the step that `inner` proposes, it takes the first $\alpha$ among
    $\alpha_0, \rho \alpha_0, \rho^2 \alpha_0, \dots$ for which

    $$f(\theta + \alpha d) \le f(\theta) + c \min(0, \alpha \nabla f(\theta)^\top d)$$

    and the loss is finite. So the loss never rises. It needs `descend` in place of `step`.

    If no trial passes, the parameters are returned exactly unchanged. The state and the count of
    `inner` still advance, unless the gradient is not finite, so that momentum can change direction.
    Each failure in a row squares $\rho$, which soon reaches even a step that is many orders of
    magnitude shorter. Constraints of `inner` hold at every trial, so start from parameters that
    meet them.

    `metrics()` adds `search_failed`, `search_trials` and `step_size` ($\alpha$, or 0 after
    a failure), which all describe the last step.

    Armijo, [Minimization of functions having Lipschitz continuous first partial
    derivatives](https://doi.org/10.2140/pjm.1966.16.1), 1966. Vaswani et al., [Painless
    Stochastic Gradient](https://arxiv.org/abs/1905.09997), 2019, for the choice of
    $\alpha_0$.

    Attributes:
        inner: The optimizer that proposes the step.
        max_steps: How many times one search may shorten the step.
        store_grad: Keep the loss and its gradient at the new parameters, for
            `value_and_grad_from_state`.
        slope_rtol: $c$, the fraction of the decrease predicted by the slope that a step must
            achieve.
        decrease_factor: $\rho$.
        increase_factor: $\alpha_0$ is the last accepted $\alpha$ times this.
        max_learning_rate: The largest $\alpha_0$. At 1, no step is longer than that of `inner`.

    Example:
        ```python
        opt = eqopt.Backtracking(eqopt.SGD(1.0)).init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        assert loss_fn(model, batch) <= loss
        ```
    """

    max_steps: Hyper = hyper(15, at_least=1, integer=True)
    store_grad: bool = option(False)
    _: KW_ONLY
    slope_rtol: Hyper = hyper(1e-4, at_least=0, below=1)
    decrease_factor: Hyper = hyper(0.8, above=0, below=1)
    increase_factor: Hyper = hyper(1.5, at_least=1, at_most=float("inf"))
    max_learning_rate: Hyper = hyper(1.0, above=0)

    _last_accepted: Scalar = tracked(None)
    _stride: Scalar = tracked(None)  # the power of `decrease_factor` between two trials

    # Each trial is constrained already, and the one that passed must not move again.
    moves_weights = False
    exact_slots = ("grad",)
    refuses = {
        "accumulates": (
            "its step comes from several batches, and the search would judge it on one",
            "Sum the batches within the loss instead.",
        ),
        "owns_weights": (_LEFT_BEHIND, "Search along the step of another rule."),
        "averages": _LEFT_BEHIND,
        "keeps_weights": _LEFT_BEHIND,
    }

    def init_leaf(self, param: Tensor, leaf: Leaf) -> StoredGradient:
        return {"grad": jnp.zeros_like(param)} if self.store_grad else {}

    def start(self, params: Named, ctx: Context) -> Self:
        search = super().start(params, ctx)
        return search.evolve(_last_accepted=search.step_size + 1, _stride=search.step_size + 1)

    def last_evaluation(self, ctx: Context) -> Evaluation | None:
        return super().last_evaluation(ctx) if self.store_grad else None

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        proposal, inner, proposed = ctx.run(self.inner, grads, params)
        direction = difference(proposal, params)
        is_sound, is_still, descends = _inspect(grads, ctx.value_and_grad()[1], direction)
        may_move = is_sound & proposed

        def settle(point: Named) -> Named:
            return ctx.rounded(ctx.constrain(inner, point), "kept")

        outcome, has_room = armijo_search(
            ctx,
            params,
            direction,
            settle,
            self._ladder(),
            self.slope_rtol,
            wanted=may_move & ~is_still,
            with_grads=self.store_grad,
        )
        search = self._adapted(outcome, has_room, descends, self.max_learning_rate)
        params = select(outcome.found, settle(line.along(params, outcome.step, direction)), params)
        outcome = line.differentiable(outcome, params, ctx)
        # A step of zero leaves nothing to search for, which is no failure.
        outcome = outcome._replace(found=outcome.found | (may_move & is_still))
        if not self.within("guards"):  # a guard must get to count what it refused
            inner = select(is_sound, inner, self.inner)
        return params, search.evolve(inner=inner)._reporting(outcome, ctx), outcome.found

    def _ladder(self) -> Ladder:
        grow, shrink, largest = (
            x.astype(self._stride.dtype)
            for x in (self.increase_factor, self.decrease_factor, self.max_learning_rate)
        )
        first = jnp.minimum(grow * self._last_accepted, largest)
        return Ladder(first, shrink**self._stride, self.max_steps)

    def _adapted(
        self, outcome: line.Outcome, has_room: Array, descends: Array, largest: Scalar
    ) -> Self:
        """Reach further if every trial was too long, and start over if one was too short."""
        dtype = self._stride.dtype
        last = jnp.where(has_room, self._last_accepted, largest.astype(dtype))
        stride = jnp.where(descends & (outcome.trials > 0), 2 * self._stride, self._stride)
        return self.evolve(
            _last_accepted=jnp.where(outcome.found, outcome.step.astype(dtype), last),
            _stride=jnp.where(outcome.found | ~has_room, 1, stride),
        )


@jax.jit
def _inspect(grads: Named, true_grads: Named, direction: Named) -> tuple[Bool[Array, ""], ...]:
    is_sound = all_finite([*grads.values(), *true_grads.values()])
    return is_sound, ~any_nonzero(direction), dot(true_grads, direction) < 0
