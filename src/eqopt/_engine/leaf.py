"""What a formula is told about the parameter that it is updating, and about its own part."""

import dataclasses
import hashlib
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from .._math import Count, cast, is_inexact_array, is_real, real_dtype
from .._model.axes import Axes, Role
from .fields import altered, arguments, domains, tracked_keys
from .stack import is_part, nesting_fields
from .tunable import held

if TYPE_CHECKING:
    from .part import Part


class NoSeedError(TypeError):
    """A formula read `leaf.key`. Seeds are passed only then, so that others pay nothing."""


class Leaf(eqx.Module):
    """The facts about one parameter that `init_leaf` and `step_leaf` receive.

    Attributes:
        count: 1 on this parameter's first update, even if it joined the run late.
        role: What the parameter does in its layer.
        axes: What its axes mean.
        decays: False if the rule's `no_decay` selector picks it.
        selectors: The rule's selector fields that pick it.
        seed: The two words that `key` is made from.
    """

    count: Count
    role: Role = eqx.field(static=True)
    axes: Axes = eqx.field(static=True)
    decays: bool = eqx.field(static=True)
    _: dataclasses.KW_ONLY
    selectors: tuple[str, ...] = eqx.field(static=True, default=())
    seed: UInt32[Array | np.ndarray, " 2"] | None = None

    @property
    def key(self) -> PRNGKeyArray:
        """A PRNG key that differs for each parameter, update and `Storage.seed`.

        It is the same after resuming, packing or sharding.
        """
        if self.seed is None:
            raise NoSeedError("This Leaf has no seed, and so no key.")
        key = jax.random.wrap_key_data(jnp.asarray(self.seed), impl="threefry2x32")
        return jax.random.fold_in(key, jnp.max(self.count))

    def selected(self, field: str) -> bool:
        """Whether the rule's selector field of this name picks the parameter."""
        return field in self.selectors


def picking(part: "Part", name: str) -> tuple[str, ...]:
    fields = (f.name for f in arguments(part) if f.metadata.get("labelled") is False)
    return tuple(field for field in fields if name in (getattr(part, field) or ()))


def describe(part: "Part", name: str, count: Any, seed: np.ndarray | None = None) -> Leaf:
    param, selectors = part._layout.trainable[name], picking(part, name)
    decays = "no_decay" not in selectors
    return Leaf(count, param.role, param.axes, decays, selectors=selectors, seed=seed)


def seed_of(part: "Part", name: str) -> np.ndarray:
    text = f"{part._plan.storage.seed}/{part._plan.stream}/{name}"
    return np.frombuffer(hashlib.blake2b(text.encode(), digest_size=8).digest(), "<u4")


def bare_copy(part: Any, dtype: np.dtype) -> Any:
    """`part` as a formula sees it: hyperparameters and tracked fields, as precise as `dtype`.

    Nothing in it depends on the model, so parameters that look alike share one trace.
    """
    kept = {f.name for f in arguments(part) if not f.metadata.get("selector")}
    kept = (kept | tracked_keys(part).keys()) - nesting_fields(part) - {"_count"}
    fields: dict[str, Any] = dict.fromkeys(vars(part)) | {n: getattr(part, n) for n in kept}
    for name in (*domains(part), *tracked_keys(part)):
        if is_inexact_array(x := fields[name]) and is_real(x):
            fields[name] = cast(x, real_dtype(dtype))
    fields |= {name: bare_copy(x, dtype) for name, x in held(part).items() if is_part(x)}
    return altered(part, **fields)
