"""Complete recipes that need no tuning."""

import math
from typing import Any

from ._base import AbstractOptimizer, Role, Selector
from ._math import is_real, is_traced, show
from ._model.selectors import IfAny, Tied
from ._rules.adam.qhadam import QHAdam
from ._rules.matrix.whitened_muon import WhitenedMuon
from ._transforms.clipping import ClipByGlobalNorm
from ._wrappers.composing.chain import Chain
from ._wrappers.composing.groups import Groups
from ._wrappers.rates.scale_rates import ScaleRates
from ._wrappers.rates.width_rates import ScaleRatesByWidth
from .schedules import WarmupStableDecay

__all__ = ["transformer"]


def transformer(
    total_steps: int, *, head: Selector = Role.HEAD, rate_scale: float = 1.0
) -> AbstractOptimizer:
    """A template that trains a transformer from scratch, with its schedule, groups and decay.

    Hidden matrices go to `WhitenedMuon` and all else to `QHAdam`, at learning rates that depend on
    each layer's width and the length of the run. Print the result to see the recipe.

    It treats each parameter according to its `Role`, so give `init` a `trace=`. `init` refuses a
    model if it cannot tell the output layer, or the axes of some array. Only matrices, heads and
    embeddings are decayed.

    Args:
        total_steps: The number of updates in the run. The learning rates reach zero there.
        head: Without a trace, a selector for the output layer, or `None` if that is tied to
            the embedding.
        rate_scale: A factor on every learning rate.

    Example:
        ```python
        opt = eqopt.presets.transformer(1000).init(model, trace=lambda m: loss_fn(m, batch))
        model, opt = opt.step(grads, model)
        ```
    """
    if not is_real(total_steps) or not 1 <= total_steps < math.inf or total_steps % 1:
        raise ValueError(f"total_steps must be a whole number above 0, not {show(total_steps)}.")
    if not is_traced(rate_scale) and not (is_real(rate_scale) and 0 < rate_scale < math.inf):
        raise ValueError(f"rate_scale must be a finite number above 0, not {show(rate_scale)}.")
    steps = int(total_steps)
    warmup, fall = steps // 20, math.ceil(0.75 * steps)

    def settings(rate: float, lifetimes: float) -> dict[str, Any]:
        """`rate` suits 200 steps. At its peak, weights would decay by e `lifetimes` times a run."""
        length = max(steps, 100)
        rate *= (200 / length) ** 0.3
        schedule = WarmupStableDecay(rate * rate_scale, warmup, steps, fall)
        return {"learning_rate": schedule, "weight_decay": lifetimes / (rate * length)}

    def adam(exclude: Selector = None) -> AbstractOptimizer:
        spared = Role.BIAS, Role.NORM, Role.OTHER
        rule = QHAdam(**settings(0.018, 1), b1=0.88, b2=0.99, momentum_share=0.64, no_decay=spared)
        return ScaleRatesByWidth(rule, 64, exponent=0.5, exclude=exclude)

    muon = WhitenedMuon(**settings(0.08, 1.5), max_precond_dim=4096)
    hidden: Any = IfAny(Role.MATRIX), muon
    if head is None:
        groups = Groups(hidden=hidden, rest=adam())
    else:
        rest = ScaleRates(adam(exclude=Role.EMBEDDING), {Role.EMBEDDING: 3})
        heads: Any = head, Tied.TABLES
        if head is Role.HEAD:
            heads = IfAny(heads)  # a model of tables alone has none
        groups = Groups(head=(heads, adam()), hidden=hidden, rest=rest)
    return Chain(ClipByGlobalNorm(1.0), groups)
