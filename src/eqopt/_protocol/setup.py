"""The one record of what `init` worked out for an optimizer."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from .._devices.placement import Placement
from .._math import Count, Named, Tree, noise
from .._model.layout import Layout
from .._model.parameter import Parameter
from .._state.plan import Plan, Spec
from .._state.storage import Storage

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Setup:
    """Everything that the engine keeps for one component. Read it with `setup_of(component)`.

    The first five attributes are static, and the others are arrays. The slots themselves are in the
    component's `state`.

    Attributes:
        layout: The model's parameters, and which of them this component trains.
        plan: The slots of each parameter, and the buffers that hold them.
        storage: The user's choices of how state is stored.
        stream: A label that makes this component's random numbers differ from those of the others
            in its stack.
        placement: In the outermost component only: how the parameters were last sharded over Auto
            mesh axes, which cannot be read from them under jit.
        joined: For each group of parameters that joined the run late (`plan.cohorts`), the count at
            which it did. After `Carry(rows=)`, that is an array with an entry for each row.
        remainders: In the outermost component only: for each half-precision weight, the 16 bits
            that rounding left out.
        template_values: In a state of `to_optax` only: the hyperparameters of the transformation
            that last updated it.
        fingerprint: In the outermost component only: a hash of each hyperparameter as it was
            constructed. See `_engine.init.fingerprint`.
        rows: During a sparse update only: the indices of each table's rows that are being updated.
    """

    layout: Layout = dataclasses.field(metadata=_STATIC)
    plan: Plan = dataclasses.field(metadata=_STATIC)
    storage: Storage = dataclasses.field(metadata=_STATIC)
    stream: str = dataclasses.field(metadata=_STATIC)
    placement: Placement | None = dataclasses.field(default=None, metadata=_STATIC)
    joined: tuple[Count, ...] = ()
    remainders: Named = dataclasses.field(default_factory=dict)
    template_values: dict[str, Any] = dataclasses.field(default_factory=dict)
    fingerprint: UInt32[Array, " settings"] | None = None
    rows: Named = dataclasses.field(default_factory=dict)

    @property
    def parameters(self) -> dict[str, Parameter]:
        """All the model's parameters, by name."""
        return self.layout.parameters

    @property
    def trainable(self) -> dict[str, Parameter]:
        """The parameters that this component updates."""
        return self.layout.trainable

    @property
    def specs(self) -> dict[str, dict[str, Spec]]:
        """For each trainable parameter, its slots."""
        return self.plan.specs

    def pick(self, named: Mapping[str, Tree]) -> dict[str, Tree]:
        """The entries of the parameters that this component updates, in the model's order."""
        return self.layout.pick(named)

    def joined_at(self, name: str) -> Count | None:
        """The count at which a parameter joined, or `None` if it was there from the start."""
        cohort = self.plan.cohorts.get(name)
        return None if cohort is None else self.own_rows(name, self.joined[cohort])

    def ages(self, count: Count) -> dict[str, Count]:
        """How many of `count` updates each trainable parameter has had."""
        by_cohort: dict[int | None, Count] = {None: count}
        for cohort, joined in enumerate(self.joined):
            by_cohort[cohort] = count - joined
        cohorts = self.plan.cohorts
        return {name: self.own_rows(name, by_cohort[cohorts.get(name)]) for name in self.trainable}

    def own_rows(self, name: str, x: Array) -> Array:
        """Cut an array that broadcasts to a parameter down to the rows of a sparse update."""
        if name not in self.rows or jnp.shape(x)[:1] != self.parameters[name].shape[:1]:
            return x
        return jnp.take(x, self.rows[name], axis=0, mode="clip")

    def salt(self, count: Count, label: str) -> UInt32[Array, ""]:
        """The seed for stochastically rounding the array with this label, in one update."""
        return noise.salt(self.storage.seed, count, label)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)
