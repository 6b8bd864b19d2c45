"""Lower the learning rate when a validation metric stalls."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array

from ..._base import AbstractWrapper, Hyper, Inner, Leaf, Parameter, hyper, tracked
from ..._math import Count, Scalar, times

_PER_PARAMETER = {"grad_norm", "update_norm", "param_norm", "nonfinite"}  # the metrics of `Monitor`


class ReduceOnPlateau(AbstractWrapper[Inner]):
    """Multiply every learning rate in `inner` by `factor` when the observed value stalls.

    Report each value with `opt = opt.observe(value)`. An improvement is a value below
    `best - rtol * abs(best)`; NaN never counts as one. Observations are counted as in PyTorch.

    Attributes:
        patience: How many observations in a row may fail to improve. One more failure reduces the
            learning rate.
        cooldown: How many observations after a reduction do not count against the patience.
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

    plateau_scale: Scalar = tracked(1.0, key="scale")
    _best: Scalar = tracked(math.inf)
    _stalled: Count = tracked(0)
    _cooling: Count = tracked(0)

    moves_weights = False
    elementwise = True

    def listen(self, value: Scalar) -> Self:
        best, scale = self._best, self.plateau_scale
        value = value.astype(best.dtype)
        margin = jnp.where(jnp.isfinite(best), times(self.rtol, jnp.abs(best)), 0)
        improves = value < best - margin
        stalled = jnp.where(improves | (self._cooling > 0), 0, self._stalled + 1)
        cuts = stalled > self.patience
        cut = jnp.maximum(times(self.factor, scale), self.min_scale.astype(scale.dtype))
        return self.evolve(
            plateau_scale=jnp.where(cuts, cut, scale),
            _best=jnp.where(improves, value, best),
            _stalled=jnp.where(cuts, 0, stalled),
            _cooling=jnp.where(cuts, self.cooldown, jnp.maximum(self._cooling - 1, 0)),
        )

    def rate_factors(self, parameters: Mapping[str, Parameter]) -> Scalar:
        return self.plateau_scale

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def report(self, metrics: dict[str, Array]) -> dict[str, Array]:
        keys = filter(_is_learning_rate, metrics)
        return metrics | {key: times(self.plateau_scale, metrics[key]) for key in keys}


def _is_learning_rate(key: str) -> bool:
    """Whether a metric is a rule's learning rate, and not about a parameter of that name."""
    *prefixes, name = key.split("/")
    return name == "learning_rate" and _PER_PARAMETER.isdisjoint(prefixes)
