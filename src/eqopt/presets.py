"""Complete recipes that need no tuning."""

import math
from typing import Any

from ._base import AbstractOptimizer, IfAny, Parameter, Role, Selector, Where
from ._math import is_real, is_traced, show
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
    """An optimizer for training a transformer from scratch, with its schedule and weight decay.

    It gives the hidden matrices to `WhitenedMuon` and the other parameters to `QHAdam`. The
    learning rates depend on each layer's width and on the length of the run. Print the result to
    see the recipe, and call `init` on it as on any other optimizer.

    It treats each parameter according to its `Role`, so give `init` a `trace=`. `init` raises an
    error if it cannot identify the output layer, or the axes of some array. Only hidden matrices,
    output layers and embeddings get weight decay.

    Args:
        total_steps: The number of updates in the run. The learning rates reach zero there.
        head: A selector for the output layer, or `None` if that is tied to the embedding. You
            need it only if you give `init` no trace.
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
    warmup_steps = steps // 20
    decay_steps = math.ceil(0.75 * steps)

    def settings(learning_rate: float, total_decay: float) -> dict[str, Any]:
        """A rule's schedule and weight decay.

        Args:
            learning_rate: The peak learning rate for a run of 200 steps.
            total_decay: The product of weight decay, peak learning rate and number of steps.
        """
        length = max(steps, 100)
        peak = learning_rate * (200 / length) ** 0.3
        schedule = WarmupStableDecay(peak * rate_scale, warmup_steps, steps, decay_steps)
        return {"learning_rate": schedule, "weight_decay": total_decay / (peak * length)}

    def adam(exclude: Selector = None) -> AbstractOptimizer:
        rule = QHAdam(
            **settings(learning_rate=0.018, total_decay=1),
            b1=0.88,
            b2=0.99,
            momentum_share=0.64,
            no_decay=(Role.BIAS, Role.NORM, Role.OTHER),
        )
        return ScaleRatesByWidth(rule, 64, exponent=0.5, exclude=exclude)

    muon = WhitenedMuon(**settings(learning_rate=0.08, total_decay=1.5), max_precond_dim=4096)
    hidden = IfAny(Role.MATRIX), muon
    if head is None:
        groups = Groups(hidden=hidden, rest=adam())
    else:
        rest = ScaleRates(adam(exclude=Role.EMBEDDING), {Role.EMBEDDING: 3})
        if head is Role.HEAD:
            head = IfAny(head)  # a model that consists only of tables has no head
        heads = head, IfAny(Where(_is_tied))
        groups = Groups(head=(heads, adam()), hidden=hidden, rest=rest)
    return Chain(ClipByGlobalNorm(1.0), groups)


def _is_tied(parameter: Parameter) -> bool:
    return parameter.is_tied
