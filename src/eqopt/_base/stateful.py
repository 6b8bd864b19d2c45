"""The public methods that optimizers and transforms share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._checkpoint.entries import state_dict_of
from .._checkpoint.restore import restored
from .._engine import sharding
from .._engine.checks import read_model
from .._engine.init.carry import Carry
from .._engine.init.initialise import InitOptions, initialised
from .._engine.inspect.metrics import metrics_of
from .._engine.inspect.replace import replaced
from .._math import Tree
from .._math.types import checked
from .._model.axes import Role
from .._model.selectors import Selector
from .._model.survey import Declarations
from .._protocol.component import AnyComponent, Component, setup_of
from .._protocol.hyper import HyperLike
from .._state.storage import DEFAULT_STORAGE, Storage


class AbstractStateful(Component):
    """An optimizer or a transform, as its user sees it."""

    def init(
        self,
        params: object,
        *,
        trainable: Selector = None,
        frozen: Selector = None,
        carry: Component | Carry | None = None,
        storage: Storage = DEFAULT_STORAGE,
        axes: Mapping[Any, str] | Sequence[tuple[Selector, str]] | None = None,
        roles: Mapping[Any, Role] | Sequence[tuple[Selector, Role]] | None = None,
        trace: Callable[[Any], object] | None = None,
        master: object = None,
        args: Sequence[Any] = (),
    ) -> Self:
        """A copy with fresh state. `self` stays usable as a template.

        Args:
            params: The model as it is, unfiltered, or any other PyTree.
            trainable: Train only the parameters that this selector picks.
            frozen: Leave these alone: no state, no decay, no part in any norm.
            carry: An earlier optimizer, or a `Carry`. Its count is taken over, and the state
                of each parameter whose name, shape and slots still match. New parameters start
                fresh. State that would be lost is a `ValueError`, unless the `Carry` allows it.
            storage: How the state is held.
            axes: By selector, a word for each axis: `in`, `out` or `stack`. `3*out` splits an
                axis into three independent matrices, and `...` is any number of stack axes.
                With both `in` and `out`, it makes the role `MATRIX`.
            roles: By selector, the `Role` of arrays. It overrides their layers and the trace.
            trace: A function of the model, such as `lambda m: loss_fn(m, batch)`. Its jaxpr tells
                the roles and axes of arrays that no layer explains, and which is `Role.HEAD`.
                It is traced once, and no arithmetic is run.
            master: The model before it was cast to half precision, whose low bits are kept.
            args: Example arguments of the loss, after the model, for an optimizer whose state
                depends on their shapes.
        """
        declared = Declarations(trainable, frozen, axes, roles, trace)
        options = InitOptions(declared, storage, carry, master, tuple(args))
        return initialised(self, params, options)

    def replace(self, *, group: str | None = None, **hyperparameters: HyperLike | None) -> Self:
        """A copy with new hyperparameters and the same state.

        It reaches through wrappers, and into schedules for a name that no optimizer has. A number
        in place of a number never recompiles.

        Args:
            group: Look only within this group of `Groups`; `"a/b"` for a nested one. A glob
                such as `"*"` replaces in each group that it matches.
            **hyperparameters: Numbers or schedules, by name.

        Raises:
            TypeError: A name is unknown or ambiguous, or is that of an option.
            ValueError: A value is out of range.
        """
        return replaced(self, group, hyperparameters)

    def metrics(self) -> dict[str, Array]:
        """Scalars to log: `count`, the next update's `learning_rate`, and what wrappers add."""
        setup_of(self)
        # Copies, which can still be read once this optimizer has been donated.
        return jax.tree.map(jnp.copy, {"count": self.count} | metrics_of(self, self.count))

    def state_dict(self) -> dict[str, Array]:
        """Every hyperparameter and all state, under flat keys such as `mu/layers.0.weight`.

        Slots come unpacked and decompressed under every `Storage`, and arrays with no entries
        are left out. The arrays may be this optimizer's own, so copy them if you keep them past a
        step that donates it.
        """
        return state_dict_of(self)

    @checked
    def load_state_dict(self: AnyComponent, state_dict: Mapping[str, Any]) -> AnyComponent:
        """A copy that holds the arrays of `state_dict`, whose keys and shapes must fit."""
        return restored(self, state_dict, "The state dict")

    def shard_like(self, params: object) -> Self:
        """A copy whose state is placed like `params`, and that keeps them as they are placed.

        `init` outside jit does this itself. Call it, outside jit, after an `init` under
        jit on Auto mesh axes or after moving the model.
        """
        _, named = read_model(self, params)
        return sharding.placed(self, setup_of(self).pick(named))

    def partition(self, params: Tree) -> tuple[Tree, Tree]:
        """`(trainable, rest)`, as `eqx.partition` gives them."""
        model, _ = read_model(self, params)
        layout = setup_of(self).layout
        trains = layout.paths_of(model.structure, layout.trainable)
        others = model.structure.positions.keys() - trains
        return model.rebuild(dict.fromkeys(others)), model.rebuild(dict.fromkeys(trains))
