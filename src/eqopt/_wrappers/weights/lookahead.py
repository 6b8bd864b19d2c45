"""Slow weights that the model's weights are pulled back to."""

from typing import Self, TypedDict

from ..._base import (
    AbstractWrapper,
    Context,
    Hyper,
    Inner,
    Leaf,
    hyper,
)
from ..._math import Flag, Named, Tensor, select, times


class SlowWeights(TypedDict):
    slow: Tensor


class Lookahead(AbstractWrapper[Inner, SlowWeights]):
    r"""Every `sync_period` updates, move a slow copy of the weights, and reset the model to it.

    $$\phi \leftarrow \phi + \alpha (\theta - \phi), \qquad \theta \leftarrow \phi$$

    $\alpha$ is `slow_step_size`. The model holds the fast weights $\theta$, and the
    slow ones are `state["slow"]`.

    Zhang et al., [Lookahead optimizer](https://arxiv.org/abs/1907.08610), 2019.

    Example:
        ```python
        opt = eqopt.Lookahead(eqopt.Adam(1e-3), sync_period=5).init(model)
        ```
    """

    sync_period: Hyper = hyper(5, at_least=1, integer=True)
    slow_step_size: Hyper = hyper(0.5, above=0, at_most=1)

    traits = ("keeps_weights",)
    elementwise = True
    exact_slots = ("slow",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> SlowWeights:
        return {"slow": param}

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        slow = ctx.slot(self, "slow")
        fast, inner, applied = ctx.run(self.inner, grads, params)
        pulled = {name: x + times(self.slow_step_size, fast[name] - x) for name, x in slow.items()}
        pulled = ctx.constrain(inner, pulled)
        syncs = applied & (inner.count % self.sync_period == 0)
        opt = ctx.with_slots(self, slow=select(syncs, pulled, slow))
        return select(syncs, pulled, fast), opt.evolve(inner=inner), applied
