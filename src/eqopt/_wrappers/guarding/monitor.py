"""Norms and non-finite counts, parameter by parameter."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..._base import AbstractWrapper, Context, Inner, tracked
from ..._math import Count, Flag, Named, Scalar, Tensor, abs2, global_norm, norm, run_if
from ..._math.platforms import per_platform

# On a CPU, a pass over an array of this many entries costs more than a branch that avoids it.
_LARGE = 2**18


class Reading(NamedTuple):
    grad_norm: Scalar
    nonfinite: Count
    update_norm: Scalar
    param_norm: Scalar


class Monitor(AbstractWrapper[Inner]):
    """Add four metrics for each trainable parameter, which describe the latest step.

    | Metric | Meaning |
    |---|---|
    | `grad_norm/NAME` | The L2 norm of its gradient |
    | `nonfinite/NAME` | How many entries of that gradient are inf or NaN |
    | `update_norm/NAME` | How far it moved, which is 0 if the step was skipped |
    | `param_norm/NAME` | Its norm after the step |

    They are computed in at least float32, before any rounding to half precision. Make it the
    outermost wrapper, except for `Distributed`. Inside `SkipNonFinite` or `LossScale` it never
    sees a skipped step, and inside a `Chain` it sees the gradient after the transforms. Training
    itself is unchanged.

    Example:
        ```python
        opt = eqopt.Monitor(eqopt.SkipNonFinite(eqopt.AdamW(1e-3))).init(model)
        model, opt = opt.step(grads, model)
        assert opt.metrics()["nonfinite/layers.0.weight"] == 0
        ```
    """

    _readings: Named = tracked(None)

    traits = ("spans_shards",)
    moves_weights = False

    def start(self, params: Named, ctx: Context) -> Self:
        def blank(x: Tensor) -> Reading:
            zero = jnp.zeros((), jnp.finfo(x.dtype).dtype)
            return Reading(zero, jnp.zeros((), jnp.int32), zero, zero)

        return self._with_readings({name: blank(x) for name, x in params.items()})

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        moved, inner, applied = ctx.run(self.inner, grads, params)
        readings = {}
        for name, old in params.items():
            arrays = lax.stop_gradient((grads[name], old, moved[name]))
            if ctx.shards:
                readings[name] = _read_shards(*arrays, name, ctx)
            elif old.size < _LARGE:
                readings[name] = _read_without_branches(*arrays)
            else:
                readings[name] = _read_large(*arrays, applied)
        return moved, self._with_readings(readings).evolve(inner=inner), applied

    def report(self, metrics: dict[str, Array]) -> dict[str, Array]:
        # An inner `Monitor` has the same keys. Its metrics stay available under a prefix.
        shadowed = {f"inner/{key}": x for key, x in metrics.items() if key in self._readings}
        return metrics | shadowed | self._readings

    def _with_readings(self, readings: dict[str, Reading]) -> Self:
        kinds = ("update_norm", "param_norm") if self.within("no_gradient") else Reading._fields
        flat = {f"{k}/{name}": getattr(x, k) for name, x in readings.items() for k in kinds}
        return self.evolve(_readings=flat)


@jax.jit
def _read_without_branches(grad: Tensor, old: Tensor, new: Tensor) -> Reading:
    grad_norm, update_norm, param_norm = map(_norm, (grad, new - old, new))
    return Reading(grad_norm, _count_nonfinite(grad), update_norm, param_norm)


@jax.jit(inline=True)
def _read_large(grad: Tensor, old: Tensor, new: Tensor, applied: Flag) -> Reading:
    return per_platform(
        cpu=lambda: _read_with_branches(grad, old, new, applied),
        accelerator=lambda: _read_without_branches(grad, old, new),
    )


def _read_with_branches(grad: Tensor, old: Tensor, new: Tensor, applied: Flag) -> Reading:
    """One pass for each norm, and more only where a sum of squares is out of range."""
    step = new - old  # made along with `new`, so that `old` need not be copied
    grad_norm, squares = global_norm([grad]), jnp.sum(abs2(step))
    info = jnp.finfo(squares.dtype)
    is_out_of_range = (squares < float(info.tiny / info.eps**2)) | (squares == jnp.inf)
    return Reading(
        grad_norm,
        run_if(~jnp.isfinite(grad_norm), lambda _: _count_nonfinite(grad), jnp.int32(0)),
        run_if(applied & is_out_of_range, lambda _: _norm(step), jnp.sqrt(squares)),
        global_norm([new]),
    )


def _read_shards(grad: Tensor, old: Tensor, new: Tensor, name: str, ctx: Context) -> Reading:
    # `ctx.norm` counts a replicated parameter once, so count bad entries by a squared norm of ones.
    arrays = grad, jnp.where(jnp.isfinite(grad), 0, jnp.ones_like(grad)), new - old, new
    grad_norm, root, update_norm, param_norm = (ctx.norm({name: x}) for x in arrays)
    return Reading(grad_norm, jnp.round(root**2).astype(jnp.int32), update_norm, param_norm)


def _norm(x: Tensor) -> Scalar:
    return norm(x).reshape(())


def _count_nonfinite(x: Tensor) -> Count:
    return jnp.sum(~jnp.isfinite(x), dtype=jnp.int32)
