"""Optimizers that average weights."""

from typing import Self, TypedDict

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._base import (
    AbstractWrapper,
    Context,
    Hyper,
    Inner,
    Leaf,
    OptionalHyper,
    hyper,
    required_hyper,
)
from ..._math import Flag, Named, Tensor, divide, select, times


class Average(TypedDict):
    average: Tensor
    residue: Tensor  # what rounding has left out of the average
    weight: Float[Array, "*rows"]  # of all that it holds, by row, since `Carry` can add rows


class SlowWeights(TypedDict):
    slow: Tensor


class AverageWeights(AbstractWrapper[Inner, Average]):
    r"""Keep a running average of the weights after each update, for `eval_params`.

    $$\bar\theta_t = \frac{1 - d}{1 - d^t} \sum_{i=1}^{t} d^{t-i} \theta_i$$

    $d$ is `decay`. With `decay=None` all updates weigh the same, as in SWA. Training
    itself is unchanged, and skipped steps and micro-steps do not count. If $d$ changes, each update
    enters with the weight $1 - d$, which is then multiplied by every later $d$. Around a
    schedule-free rule it averages that rule's evaluation weights.

    Izmailov et al., [Averaging weights leads to wider optima and better
    generalization](https://arxiv.org/abs/1803.05407), 2018.

    Example:
        ```python
        opt = eqopt.AverageWeights(eqopt.AdamW(1e-3), 0.999).init(model)
        model, opt = opt.step(grads, model)
        averaged_model = opt.eval_params(model)
        ```
    """

    decay: OptionalHyper = required_hyper(at_least=0, below=1, optional=True)

    moves_weights = False
    elementwise = True
    exact_slots = ("average", "residue", "weight")

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Average:
        rows = param.shape[:1] + (1,) * (param.ndim - 1)
        zeros = jnp.zeros_like(param)
        return {"average": zeros, "residue": zeros, "weight": jnp.zeros(rows, param.real.dtype)}

    def record(self, params: Named, applied: Flag, ctx: Context) -> Self:
        if self.within("owns_weights"):
            params = ctx.evaluate(self.inner, params)
        return ctx.map(self, AverageWeights._blend, params, when=applied)[1]

    def evaluate(self, params: Named, ctx: Context) -> Named:
        average, weight = ctx.slot(self, "average"), ctx.slot(self, "weight")
        return {name: jnp.where(weight[name] > 0, average[name], x) for name, x in params.items()}

    def upgrade(self, ctx: Context) -> dict[str, Array]:
        def weight(name: str, like: Array) -> Array:
            age, decay = ctx.leaf(self, name).count.astype(like.dtype), self.decay
            decay = decay(self.count) if callable(decay) else decay
            return jnp.full_like(like, age if decay is None else 1 - decay.astype(age.dtype) ** age)

        found = {}
        for name, like in ctx.slot(self, "weight").items():
            found[f"weight/{name}"] = weight(name, like)
        for name, like in ctx.slot(self, "residue").items():
            found[f"residue/{name}"] = jnp.zeros_like(like)
        return found

    def _blend(self, param: Tensor, state: Average, leaf: Leaf) -> tuple[Tensor, Average]:
        fade, entry = (1, 1) if self.decay is None else (self.decay, 1 - self.decay)
        weight = fade * state["weight"] + entry
        share = divide(jnp.asarray(entry), weight)
        # With a decay near 1, an increment can be smaller than the last bit of the average.
        # Kahan's summation keeps what is rounded away, and adds it to the next increment.
        gap = (param - state["average"]) - state["residue"]
        increment = share * gap + state["residue"]
        average = state["average"] + increment
        residue = increment - (average - state["average"])
        return param, {"average": average, "residue": residue, "weight": weight}


class Lookahead(AbstractWrapper[Inner, SlowWeights]):
    r"""Every `sync_period` updates, pull slow weights toward the model's and restart there.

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
