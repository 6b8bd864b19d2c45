"""Lower the learning rate when a validation metric stalls."""

import math
from dataclasses import KW_ONLY
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array

from .._core.annotations import Count, Flag, Named, Scalar
from .._core.hyper import Hyper, hyper
from .._core.numerics import times
from .._core.objective import Context
from .._core.part import Trait, tracked
from .._core.wrapper import AbstractWrapper


class ReduceOnPlateau(AbstractWrapper):
    """Scale every learning rate within by `factor` when the observed value stalls.

    Feed it with `opt = opt.observe(value)`. An improvement is a value below
    `best - rtol * abs(best)`; NaN is none. Observations count as in PyTorch.

    Attributes:
        patience: How many observations in a row may fail to improve. The next one cuts.
        cooldown: How many observations after a cut do not count against the patience.
        min_scale: The floor of the scale, which `metrics()` shows as `plateau_scale`.

    Example:
        ```python
        opt = eqopt.ReduceOnPlateau(eqopt.Adam(1e-3), factor=0.5, patience=2).init(model)
        opt = opt.observe(loss_fn(model, batch))
        ```
    """

    _: KW_ONLY
    factor: Hyper = hyper(0.1, above=0, below=1)
    patience: Hyper = hyper(10, at_least=0, integer=True)
    rtol: Hyper = hyper(1e-4, at_least=0)
    cooldown: Hyper = hyper(0, at_least=0, integer=True)
    min_scale: Hyper = hyper(0.0, at_least=0, at_most=1)

    _scale: Scalar = tracked(1.0)
    _best: Scalar = tracked(math.inf)
    _stalled: Count = tracked(0)
    _cooling: Count = tracked(0)

    def _traits(self) -> Trait:
        return Trait.LISTENS

    def _observe(self, value: Any) -> Self:
        now, best = self._at(self.count), self._best
        value = jnp.asarray(value).astype(best.dtype)
        margin = jnp.where(jnp.isfinite(best), times(now.rtol, jnp.abs(best)), 0)
        improves = value < best - margin
        stalled = jnp.where(improves | (self._cooling > 0), 0, self._stalled + 1)
        cuts = stalled > now.patience
        cut = jnp.maximum(times(now.factor, self._scale), now.min_scale.astype(best.dtype))
        return self._with(
            _scale=jnp.where(cuts, cut, self._scale),
            _best=jnp.where(improves, value, best),
            _stalled=jnp.where(cuts, 0, stalled),
            _cooling=jnp.where(cuts, now.cooldown, jnp.maximum(self._cooling - 1, 0)),
        )

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        return super()._apply(grads, params, context.scaled_by(self._scale))

    def _own_metrics(self, count: Count) -> dict[str, Array]:
        return {"plateau_scale": self._scale}

    def _metrics(self, count: Count) -> dict[str, Array]:
        return {
            key: times(self._scale, x) if key.rpartition("/")[2] == "learning_rate" else x
            for key, x in super()._metrics(count).items()
        }
