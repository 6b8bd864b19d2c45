"""Norms and non-finite counts, parameter by parameter."""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._engine import AbstractWrapper, Context, Inner, tracked
from .._math import Flag, Named, global_norm


class Monitor(AbstractWrapper[Inner]):
    """Add four metrics for each trainable parameter, about the latest call.

    | Metric | Meaning |
    |---|---|
    | `grad_norm/NAME` | The L2 norm of its gradient |
    | `nonfinite/NAME` | How many entries of that gradient are inf or NaN |
    | `update_norm/NAME` | How far it moved, which is 0 if the step was skipped |
    | `param_norm/NAME` | Its norm after the step |

    They are taken in working precision, before any rounding to half precision. Put it
    outermost: within a guard it never sees a skipped step, and within a `Chain` it sees
    what the transforms made of the gradient. Training itself is unchanged.

    Example:
        ```python
        opt = eqopt.Monitor(eqopt.SkipNonFinite(eqopt.AdamW(1e-3))).init(model)
        model, opt = opt.step(grads, model)
        assert opt.metrics()["nonfinite/layers.0.weight"] == 0
        ```
    """

    _readings: Named = tracked(None)

    moves_weights = False

    def start(self, params: Named, ctx: Context) -> Self:
        blank = {name: jnp.zeros((), x.dtype) for name, x in params.items()}
        return self.evolve(_readings=self._read(blank, blank, blank))

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        moved, inner, applied = ctx.run(self.inner, grads, params)
        readings = self._read(*lax.stop_gradient((grads, params, moved)))
        return moved, self.evolve(inner=inner, _readings=readings), applied

    def report(self, metrics: dict[str, Array]) -> dict[str, Array]:
        shadowed = {f"inner/{key}": x for key, x in metrics.items() if key in self._readings}
        return metrics | shadowed | self._readings

    def _read(self, grads: Named, old: Named, new: Named) -> Named:
        readings = {}
        for name, grad in grads.items():
            readings[f"grad_norm/{name}"] = global_norm([grad])
            readings[f"nonfinite/{name}"] = jnp.sum(~jnp.isfinite(grad), dtype=jnp.int32)
            readings[f"update_norm/{name}"] = global_norm([new[name] - old[name]])
            readings[f"param_norm/{name}"] = global_norm([new[name]])
        return readings
