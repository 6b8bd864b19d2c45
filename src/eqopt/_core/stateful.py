"""The public methods that optimizers and transforms have in common."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from . import sharding
from .annotations import Count, Named, checked
from .arrays import is_array
from .carry import carried
from .checks import check_params, check_state, layout_of
from .entries import entries, restored
from .fresh import fresh
from .hyper import HyperLike
from .layout import survey
from .part import Part
from .paths import Flat
from .replace import replaced
from .selectors import Selector
from .storage import DEFAULT_STORAGE, Storage

S = TypeVar("S", bound="Stateful")


class Stateful(Part):
    """An immutable PyTree that holds its own hyperparameters and state."""

    @checked
    def init(
        self: S,
        params: PyTree,
        *,
        trainable: Selector | None = None,
        frozen: Selector | None = None,
        carry: Part | None = None,
        storage: Storage = DEFAULT_STORAGE,
    ) -> S:
        """A copy with fresh state. `self` stays usable as a template.

        Args:
            params: The model as it is, unfiltered, or any other PyTree.
            trainable: Train only the parameters that this selector picks.
            frozen: Leave these alone: no state, no decay, no part in any norm.
            carry: An earlier optimizer. Its count is taken over, and the state of each
                parameter whose name, shape and slots still match. The rest start fresh.
            storage: How the state is held.
        """
        model = Flat(params)
        layout, catalogue = survey(model, trainable, frozen, storage)
        named = layout.pick(layout.read(model))
        named = {name: x if is_array(x) else jnp.asarray(x) for name, x in named.items()}

        def build(params: Named) -> S:
            return fresh(self, params, layout, catalogue)._as_outermost()

        part = sharding.built_in_place(build, named)
        if carry is None:
            return part
        check_state(carry)
        return sharding.placed(carried(part, carry), named)

    def replace(self: S, *, group: str | None = None, **hyperparameters: HyperLike | None) -> S:
        """A copy with new hyperparameters and the same state.

        It reaches through wrappers. A number in place of a number never recompiles.

        Args:
            group: Look only within this group of `Groups`; `"a/b"` for a nested one.
            **hyperparameters: Numbers or schedules, by name.

        Raises:
            TypeError: A name is unknown or ambiguous, or is that of an option.
            ValueError: A value is out of range.
        """
        return replaced(self, group, hyperparameters)

    def metrics(self) -> dict[str, Array]:
        """Scalars to log: `count`, the next update's `learning_rate`, and what parts add."""
        layout_of(self)
        # Copies, which can still be read once this optimizer has been donated.
        return jax.tree.map(jnp.copy, {"count": self.count} | self._metrics(self.count))

    def state_dict(self) -> dict[str, Array]:
        """Every hyperparameter and all state, under flat keys such as `mu/layers.0.weight`.

        Slots come unpacked and decompressed under every `Storage`. The arrays may be this
        optimizer's own, so copy them if you keep them past a step that donates it.
        """
        layout_of(self)
        return entries(self, decoded=True)  # pyright: ignore[reportReturnType]

    @checked
    def load_state_dict(self: S, state_dict: Mapping[str, Any]) -> S:
        """A copy that holds the arrays of `state_dict`, whose keys and shapes must fit."""
        layout_of(self)
        return restored(self, state_dict, "The state dict")

    def shard_like(self: S, params: PyTree) -> S:
        """A copy whose state is placed like `params`, and that keeps them as they are placed.

        `init` outside jit does this itself. Call it, outside jit, after an `init` under
        jit on Auto mesh axes or after moving the model.
        """
        layout = layout_of(self)
        named = layout.read(Flat(params))
        check_params(self, named)
        return sharding.placed(self, layout.pick(named))

    def _as_outermost(self: S) -> S:
        return self

    def _metrics(self, count: Count) -> dict[str, Array]:
        found = self._own_metrics(count)
        for label, child in reversed(self._children().items()):
            for key, value in child._metrics(count).items():
                found[f"{label}/{key}" if key in found else key] = value
        return found
