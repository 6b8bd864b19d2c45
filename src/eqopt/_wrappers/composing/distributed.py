"""Training under `pmap` and `shard_map`."""

from collections.abc import Hashable, Iterable
from dataclasses import KW_ONLY
from typing import Self

import equinox as eqx

from ..._base import AbstractWrapper, Context, Inner, Refusals
from ..._math import Flag, Named


def _as_axes(axes: Hashable | Iterable[Hashable]) -> tuple[Hashable, ...]:
    if isinstance(axes, Iterable) and not isinstance(axes, str):
        return tuple(axes)
    return (axes,)


class Distributed(AbstractWrapper[Inner]):
    """Synchronise the devices of `pmap` or `shard_map`. It must be the outermost wrapper.

    On each device, give `step` the gradient of that device's own loss, or give `descend` that loss.
    Under `shard_map`'s `check_vma=True`, also pass `step` the loss as `value=`. eqopt reads from
    the loss's JAX type whether the gradient has already been summed or averaged. Code that is
    sharded under plain `jit` needs no wrapper.

    Attributes:
        replicas: Axes along which devices hold the same weights but different data. The loss and
            its gradients are averaged over them, weighted by `weight=` if that is given.
        shards: Axes along which devices hold different parts of the weights. Norms and decisions
            to skip are taken across them. A parameter that every device holds whole is
            counted once. It is recognised by its type under `check_vma=True`, and otherwise by
            having equal weights and gradients everywhere. An optimizer that would give wrong
            results on a shard cannot be wrapped.

    Example:
        ```python
        opt = eqopt.Distributed(eqopt.AdamW(1e-3), replicas="data").init(model)
        step = eqx.filter_pmap(
            lambda batch: opt.descend(loss_fn, model, batch), axis_name="data"
        )
        models, opts, losses = step(batch[None])
        ```
    """

    _: KW_ONLY
    replicas: tuple[Hashable, ...] = eqx.field(static=True, default=(), converter=_as_axes)
    shards: tuple[Hashable, ...] = eqx.field(static=True, default=(), converter=_as_axes)

    moves_weights = False

    def __check_init__(self) -> None:
        if both := set(self.replicas) & set(self.shards):
            raise ValueError(f"The axis {both.pop()!r} is in both replicas and shards.")

    @property
    def refuses(self) -> Refusals:  # pyright: ignore[reportIncompatibleVariableOverride]
        fix = "Shard the model under plain jit instead, where every optimizer is right."
        refusals = {}
        if self.replicas:
            refusals["residuals"] = "it would solve for each device's residuals alone", fix
        if self.shards:
            refusals["couples"] = "it needs whole parameters, and would see one shard of each", fix
        return refusals

    def replica_axes(self) -> tuple[Hashable, ...]:
        return self.replicas

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        params, inner, applied = ctx.run(self.inner, grads, params, shards=self.shards)
        return params, self.evolve(inner=inner), applied
