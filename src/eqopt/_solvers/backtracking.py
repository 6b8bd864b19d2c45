"""An Armijo line search along another optimizer's step."""

from dataclasses import KW_ONLY
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._base import AbstractWrapper, Context, Hyper, Inner, Leaf, hyper, option, tracked
from .._math import Flag, Named, Scalar, Tensor, all_finite, any_nonzero, difference, dot, select
from .searches import line
from .searches.armijo import StepSizes, armijo_search
from .solver import AbstractLineSearch, Evaluation, StoredGradient

_STORES_WEIGHTS = "it stores a copy of the weights, which would be wrong after a shortened step"


class Backtracking(AbstractLineSearch, AbstractWrapper[Inner, StoredGradient]):
    r"""Shorten the inner optimizer's step until the loss falls enough.

    With $d$ the step that `inner` proposes, it takes the first $\alpha$ among
    $\alpha_0, \rho \alpha_0, \rho^2 \alpha_0, \dots$ for which

    $$f(\theta + \alpha d) \le f(\theta) + c \min(0, \alpha \nabla f(\theta)^\top d)$$

    and the loss is finite. So the loss never rises. Use `descend` in place of `step`.

    If no trial passes, the parameters are returned exactly unchanged. The state and the count of
    `inner` still advance, unless the gradient is not finite, so that momentum can change direction.
    Each consecutive failure squares $\rho$, so the search soon reaches steps that are many orders
    of magnitude shorter. Every trial is projected onto the constraints of `inner`, so start from
    parameters that meet them.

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
    _exponent: Scalar = tracked(None, key="stride")  # of `decrease_factor`, between two trials

    # Each trial has been projected already, so the accepted one is not moved again.
    moves_weights = False
    exact_slots = ("grad",)
    refuses = {
        "accumulates": (
            "its step comes from several batches, and the search would judge it on one",
            "Sum the batches within the loss instead.",
        ),
        "owns_weights": (_STORES_WEIGHTS, "Search along the step of another rule."),
        "averages": _STORES_WEIGHTS,
        "keeps_weights": _STORES_WEIGHTS,
    }

    def init_leaf(self, param: Tensor, leaf: Leaf) -> StoredGradient:
        return {"grad": jnp.zeros_like(param)} if self.store_grad else {}

    def start(self, params: Named, ctx: Context) -> Self:
        search = super().start(params, ctx)
        return search.evolve(_last_accepted=search.step_size + 1, _exponent=search.step_size + 1)

    def last_evaluation(self, ctx: Context) -> Evaluation | None:
        return super().last_evaluation(ctx) if self.store_grad else None

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        proposal, inner, proposed = ctx.run(self.inner, grads, params)
        direction = difference(proposal, params)
        _, loss_grads = ctx.value_and_grad()  # `grads` may have been transformed on the way here
        is_finite, is_zero, is_downhill = _inspect(grads, loss_grads, direction)
        may_move = is_finite & proposed

        def as_params(point: Named) -> Named:
            return ctx.rounded(ctx.constrain(inner, point), "kept")

        outcome, can_shrink = armijo_search(
            ctx,
            params,
            direction,
            as_params,
            self._step_sizes(),
            self.slope_rtol,
            when=may_move & ~is_zero,
            with_grads=self.store_grad,
        )
        search = self._adapted(outcome, can_shrink, is_downhill)
        params = select(
            outcome.found, as_params(line.along(params, outcome.step, direction)), params
        )
        outcome = line.differentiable(outcome, params, ctx)
        # A step of zero leaves nothing to search for, which is no failure.
        outcome = outcome._replace(found=outcome.found | (may_move & is_zero))
        if not self.within("guards"):  # an inner guard must keep its count of skipped steps
            inner = select(is_finite, inner, self.inner)
        return params, search.evolve(inner=inner)._with_outcome(outcome, ctx), outcome.found

    def _step_sizes(self) -> StepSizes:
        dtype = self._exponent.dtype
        increased = self.increase_factor.astype(dtype) * self._last_accepted
        first = jnp.minimum(increased, self.max_learning_rate.astype(dtype))
        factor = self.decrease_factor.astype(dtype) ** self._exponent
        return StepSizes(first, factor, self.max_steps)

    def _adapted(self, outcome: line.Outcome, can_shrink: Array, is_downhill: Array) -> Self:
        """Shrink faster if every trial was too long. Start over if one was too short to move."""
        dtype = self._exponent.dtype
        last = jnp.where(can_shrink, self._last_accepted, self.max_learning_rate.astype(dtype))
        exponent = jnp.where(is_downhill & (outcome.trials > 0), 2 * self._exponent, self._exponent)
        return self.evolve(
            _last_accepted=jnp.where(outcome.found, outcome.step.astype(dtype), last),
            _exponent=jnp.where(outcome.found | ~can_shrink, 1, exponent),
        )


@jax.jit
def _inspect(grads: Named, loss_grads: Named, direction: Named) -> tuple[Bool[Array, ""], ...]:
    """Whether the gradients are finite, the direction is zero, and the direction is downhill."""
    is_finite = all_finite([*grads.values(), *loss_grads.values()])
    return is_finite, ~any_nonzero(direction), dot(loss_grads, direction) < 0
