"""What `init_leaf` and `step_leaf` are told about the parameter that they work on."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from .._math import Count
from .._model.axes import Axes, Role


class Leaf(eqx.Module):
    """The facts about one parameter that `init_leaf` and `step_leaf` receive.

    Attributes:
        count: The number of this update, for bias correction. It is 1 on the parameter's first
            update, even if the parameter joined the run late, and 0 in `init_leaf`.
        role: What the parameter does in its layer.
        axes: What its axes mean.
        decays: Whether weight decay applies. It is false if the rule's `no_decay` picks the
            parameter, or if `init`'s trace showed that it is read only through `stop_gradient`.
        selectors: The names of the rule's selector fields that pick the parameter.
        seed: The two 32-bit words that `key` is made from.
    """

    count: Count
    role: Role = eqx.field(static=True)
    axes: Axes = eqx.field(static=True)
    decays: bool = eqx.field(static=True)
    _: dataclasses.KW_ONLY
    selectors: tuple[str, ...] = eqx.field(static=True, default=())
    seed: tuple[ArrayLike, ArrayLike] | None = None

    @property
    def key(self) -> PRNGKeyArray:
        """A PRNG key that differs for each parameter, update and `Storage.seed`.

        It is the same after resuming, packing or sharding.
        """
        if self.seed is None:
            raise TypeError("This Leaf was made without a seed, so it has no key.")
        key = jax.random.wrap_key_data(jnp.asarray(self.seed, jnp.uint32), impl="threefry2x32")
        return jax.random.fold_in(key, jnp.max(self.count))

    def selected(self, field: str) -> bool:
        """Whether the rule's selector field of this name picks the parameter."""
        return field in self.selectors
