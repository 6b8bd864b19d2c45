"""A learnt factor on all the steps that an optimizer has taken."""

from dataclasses import KW_ONLY
from typing import Self, TypedDict

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._base import AbstractWrapper, Context, Hyper, Inner, Leaf, hyper, option, tracked
from ..._math import (
    Flag,
    Named,
    Scalar,
    Tensor,
    dot,
    global_norm,
    safe_sqrt,
    select,
    squarable,
    times,
    widest_real_dtype,
)


class Path(TypedDict):
    x0: Tensor
    delta: Tensor


class Bets(TypedDict):
    """The arrays of the formula in `Mechanic`, with one entry for each beta."""

    m: Float[Array, " betas"]
    v: Float[Array, " betas"]
    r: Float[Array, " betas"]
    s: Float[Array, " betas"]


class Mechanic(AbstractWrapper[Inner, Path]):
    r"""Learn a factor for `inner`'s learning rate, which you should set to peak at 1.

    With $\Delta$ the sum of the steps that `inner` has subtracted, the weights are
    $\theta_0 - S \Delta$. $S$ is the sum of $n$ estimates $s_i$, each with its own decay
    $\beta_i = 1 - 10^{-i}$:

    $$h = \left\langle \Delta, g + \lambda S \frac{\|g\|}{\|\theta\|} \theta \right\rangle, \qquad
    r_i \leftarrow \beta_i r_i + s_i \operatorname{clip}(h, m_i), \qquad
    m_i \leftarrow \max(\beta_i m_i, |h| + \epsilon)$$

    $$v_i \leftarrow \beta_i^2 v_i + h^2, \qquad
    s_i \leftarrow \frac{s_{\mathrm{init}} m_i / n + \max(r_i, 0)}{\sqrt{v_i} + \epsilon}$$

    `metrics()` reports $S$ as `scale`. This follows optax's `mechanize`, in which $\Delta$
    also shrinks by $S / (S + \epsilon)$ a step. But optax recovers $\Delta$ from the weights,
    and stalls if the first steps are too small to change them. eqopt stores it instead, so nothing
    outside this wrapper may change the weights.

    Cutkosky, Defazio and Mehta, [Mechanic: a learning rate
    tuner](https://arxiv.org/abs/2306.00144), 2023.

    Attributes:
        weight_decay: $\lambda$, which holds $S$ back. It does not decay the weights.
        num_betas: $n$.

    Example:
        ```python
        opt = eqopt.Mechanic(eqopt.AdamW(1.0)).init(model)
        model, opt = opt.step(grads, model)
        scale = opt.metrics()["scale"]
        ```
    """

    _: KW_ONLY
    weight_decay: Hyper = hyper(1e-2, at_least=0)
    eps: Hyper = hyper(1e-8, above=0)
    s_init: Hyper = hyper(1e-6, above=0)
    num_betas: int = option(6, at_least=1)

    scale: Scalar = tracked(None)
    _bets: Bets = tracked(None)

    traits = ("owns_weights",)
    exact_slots = ("x0", "delta")
    refuses = {
        "accumulates": "it would judge the step of many batches by the last batch alone",
        "keeps_weights": ("its copy of the weights would miss the scale", "Keep one of them."),
        "solves": "it finds its own step length, which a scale would undo",
        "searches": ("a scale would undo the step length that it finds", "Keep one of them."),
    }

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Path:
        return {"x0": param, "delta": jnp.zeros_like(param)}

    def start(self, params: Named, ctx: Context) -> Self:
        zero = jnp.zeros(self.num_betas, widest_real_dtype(x.dtype for x in params.values()))
        s = zero + self.s_init.astype(zero.dtype)
        return self.evolve(scale=s.sum(), _bets={"m": zero, "v": zero, "r": zero, "s": s})

    def weight_decay_in_force(self) -> None:
        return None  # its `weight_decay` holds back the scale, not the weights

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        moved, inner, applied = ctx.run(self.inner, grads, params)
        delta = ctx.slot(self, "delta")
        kept = self.scale / (self.scale + self.eps)  # the share of delta that optax keeps
        ratio = global_norm(grads.values()) / (global_norm(params.values()) + self.eps)
        h = dot(delta, grads) + self.weight_decay * self.scale * ratio * dot(delta, params)
        bets = select(applied, self._updated_bets(squarable(kept * h)), self._bets)
        opt = self.evolve(inner=inner, scale=bets["s"].sum(), _bets=bets)
        params, opt = ctx.map(opt, Mechanic._rescaled, params, moved, kept, when=applied)
        return params, opt, applied

    def _updated_bets(self, h: Scalar) -> Bets:
        old = self._bets
        betas = jnp.asarray(1 - 0.1 ** np.arange(1, self.num_betas + 1), old["s"].dtype)
        r = betas * old["r"] + old["s"] * jnp.clip(h, -old["m"], old["m"])
        m = jnp.maximum(betas * old["m"], jnp.abs(h) + self.eps)
        v = betas**2 * old["v"] + h**2
        wealth = self.s_init / self.num_betas * m + jnp.maximum(r, 0)
        return {"m": m, "v": v, "r": r, "s": wealth / (safe_sqrt(v) + self.eps)}

    def _rescaled(
        self, param: Tensor, moved: Tensor, kept: Scalar, state: Path, leaf: Leaf
    ) -> tuple[Tensor, Path]:
        delta = times(kept, state["delta"]) + (param - moved)
        return state["x0"] - self.scale * delta, {**state, "delta": delta}
