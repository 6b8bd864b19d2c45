"""A running average of the weights, to evaluate with."""

from typing import Any, Self, TypedDict

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._base import (
    AbstractWrapper,
    Context,
    Inner,
    Leaf,
    OptionalHyper,
    required_hyper,
)
from ..._math import Flag, Named, Tensor, divide


class Average(TypedDict):
    average: Tensor
    residue: Tensor  # what rounding has left out of the average
    # The total weight of the updates so far. Each row has its own, since `Carry` can add rows.
    weight: Float[Array, "*rows"]


class AverageWeights(AbstractWrapper[Inner, Average]):
    r"""Keep a running average of the weights after each update, for `eval_params`.

    $$\bar\theta_t = \frac{1 - d}{1 - d^t} \sum_{i=1}^{t} d^{t-i} \theta_i$$

    $d$ is `decay`. With `decay=None` all updates weigh the same, as in SWA. Training itself is
    unchanged. Skipped steps do not count, nor do calls that only accumulate a gradient. If $d$
    changes, each update enters with the weight $1 - d$, which is then multiplied by every later
    $d$. Around a schedule-free rule it averages that rule's evaluation weights.

    The state is twice the size of the weights. Its second half holds rounding errors, without which
    a `decay` near 1 would stall the average.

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
        _, opt = ctx.map(self, AverageWeights._blend, params, when=applied)
        return opt

    def evaluate(self, params: Named, ctx: Context) -> Named:
        average, weight = ctx.slot(self, "average"), ctx.slot(self, "weight")
        return {name: jnp.where(weight[name] > 0, average[name], x) for name, x in params.items()}

    def upgrade(self, ctx: Context) -> dict[str, Array]:
        def weight(name: str, like: Array) -> Array:
            age = ctx.leaf(self, name).count.astype(like.dtype)
            if self.decay is None:
                return jnp.full_like(like, age)
            decay: Any = self.decay(self.count) if callable(self.decay) else self.decay
            return jnp.full_like(like, 1 - decay.astype(age.dtype) ** age)

        found = {}
        for name, like in ctx.slot(self, "weight").items():
            found[f"weight/{name}"] = weight(name, like)
        for name, like in ctx.slot(self, "residue").items():
            found[f"residue/{name}"] = jnp.zeros_like(like)
        return found

    def _blend(self, param: Tensor, state: Average, leaf: Leaf) -> tuple[Tensor, Average]:
        decay, latest_weight = 1, 1
        if self.decay is not None:
            decay, latest_weight = self.decay, 1 - self.decay
        weight = decay * state["weight"] + latest_weight
        share = divide(jnp.asarray(latest_weight), weight)
        # With a decay near 1, an increment can be smaller than the last bit of the average.
        # Kahan's summation keeps what is rounded away, and adds it to the next increment.
        gap = (param - state["average"]) - state["residue"]
        increment = share * gap + state["residue"]
        average = state["average"] + increment
        residue = increment - (average - state["average"])
        return param, {"average": average, "residue": residue, "weight": weight}
