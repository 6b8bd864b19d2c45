"""A second optimizer, for the distance that the first has covered."""

from dataclasses import KW_ONLY
from typing import Self, TypedDict

import jax.numpy as jnp

from ..._base import AbstractWrapper, Context, Hyper, Inner, Leaf, hyper, option
from ..._math import Flag, Named, Tensor, heavy_ball, select


class OuterState(TypedDict):
    slow: Tensor
    trace: Tensor


class OuterMomentum(AbstractWrapper[Inner, OuterState]):
    r"""Every `sync_period` updates, treat the distance moved as a gradient for SGD with momentum.

    $$\Delta = \phi - \theta, \qquad b \leftarrow \mu b + \Delta, \qquad
    \phi \leftarrow \phi - \alpha (\mu b + \Delta), \qquad \theta \leftarrow \phi$$

    $\alpha$ is `slow_step_size` and $\mu$ is `momentum`. Without `nesterov`, the step is
    $\alpha b$. The model holds the fast weights $\theta$; $\phi$ is `state["slow"]`, and
    `inner` keeps its state throughout. This is SNOO, or DiLoCo with one worker. With no
    momentum it is `Lookahead`. DiLoCo's own settings are `sync_period=500`, `slow_step_size=0.7`
    and `momentum=0.9`.

    Douillard et al., [DiLoCo: Distributed low-communication training of language
    models](https://arxiv.org/abs/2311.08105), 2023.
    Kallusky et al., [SNOO: Step-K Nesterov outer optimizer](https://arxiv.org/abs/2510.15830),
    2025.

    Example:
        ```python
        opt = eqopt.OuterMomentum(eqopt.AdamW(1e-3), sync_period=20).init(model)
        ```
    """

    sync_period: Hyper = hyper(30, at_least=1, integer=True)
    slow_step_size: Hyper = hyper(0.7, above=0)
    _: KW_ONLY
    momentum: Hyper = hyper(0.5, at_least=0, below=1)
    nesterov: bool = option(True)

    traits = ("keeps_weights",)
    elementwise = True
    exact_slots = ("slow",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> OuterState:
        return {"slow": param, "trace": jnp.zeros_like(param)}

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        fast, inner, applied = ctx.run(self.inner, grads, params)
        syncs = applied & (inner.count % self.sync_period == 0)
        slow, opt = ctx.map(self, OuterMomentum._outer_step, fast, when=syncs)
        slow = select(syncs, ctx.constrain(inner, slow), fast)
        opt = ctx.with_slots(opt, slow=select(syncs, slow, ctx.slot(opt, "slow")))
        return slow, opt.evolve(inner=inner), applied

    def _outer_step(self, fast: Tensor, state: OuterState, leaf: Leaf) -> tuple[Tensor, OuterState]:
        step, trace = heavy_ball(state["trace"], state["slow"] - fast, self.momentum, self.nesterov)
        return state["slow"] - self.slow_step_size * step, {"slow": state["slow"], "trace": trace}
