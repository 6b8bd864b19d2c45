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
from .._math import Tree, show
from .._math.types import checked
from .._model.axes import Role
from .._model.selectors import Selector
from .._model.survey import Declarations
from .._protocol.component import AnyComponent, Component, setup_of
from .._protocol.hyper import HyperLike
from .._state.storage import DEFAULT_STORAGE, Storage


class AbstractStateful(Component):
    """The methods that optimizers and transforms have in common."""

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
        """Return a copy of this optimizer with fresh state for a model.

        Nothing changes in place, so write `opt = opt.init(model)`. By default, the model's
        floating-point arrays are trained. Several arguments take a *selector*, which picks
        parameters: a name such as `"layers.0"`, a glob such as `"*.bias"`, a `Role`, a layer class,
        a function of the model, a tree of booleans, a `Where`, or a tuple of these.

        Args:
            params: The model, or any other PyTree. You need not filter it first.
            trainable: A selector. Only the parameters that it picks are trained.
            frozen: A selector for parameters that are not trained. They get no state and no weight
                decay, and are left out of norms such as that of gradient clipping.
            carry: An earlier optimizer to continue from, for example after unfreezing layers. The
                step count is kept, and so is the state of each parameter whose name, shape and kind
                of rule are unchanged. Other parameters start with fresh state. Pass an
                `eqopt.Carry` to rename or resize parameters, or to allow state to be dropped.
            storage: An `eqopt.Storage`, which sets how the state is compressed and sharded, and how
                half-precision weights are rounded.
            axes: Maps selectors to the meaning of an array's axes, as in `{"w": "in out"}`, for
                optimizers such as `Muon` that treat a weight as a matrix. Each axis is `in`, `out`
                or `stack`, which runs over separate layers. `3*out` splits an axis into three
                independent matrices, and `...` is any number of stack axes. An array with both `in`
                and `out` gets the role `MATRIX`.
            roles: Maps selectors to a `Role`, as in `{"gain": Role.NORM}`. This overrides what
                eqopt infers from the layers and from `trace`.
            trace: A function that runs the model, such as `lambda m: loss_fn(m, batch)`. From how
                it uses each array, eqopt infers the roles and axes of arrays that belong to no
                known layer, and finds the output layer. It is only traced, and computes nothing.
            master: The float32 model from which a half-precision `params` was cast. The optimizer
                keeps the bits that the cast lost, so training continues from the exact weights.
            args: A tuple of example arguments of the loss, after the model. Only an optimizer whose
                state depends on their shapes needs them, such as `Constrained`.

        Raises:
            ValueError: A selector picks nothing, or `carry` would lose state.
            TypeError: The optimizer cannot handle one of the parameters.
        """
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, as in args=(batch,), not {show(args)}.")
        declared = Declarations(trainable, frozen, axes, roles, trace)
        options = InitOptions(declared, storage, carry, master, tuple(args))
        return initialised(self, params, options)

    def replace(self, *, group: str | None = None, **hyperparameters: HyperLike | None) -> Self:
        """Return a copy with new hyperparameters and the same state.

        Write `opt = opt.replace(learning_rate=1e-4)`, however many wrappers are around the
        optimizer that has this hyperparameter. If no optimizer has the name, eqopt looks for it
        among the arguments of their schedules. Replacing one number by another does not recompile a
        jitted step.

        Args:
            group: The name of a group of `Groups`, to change only that group's optimizer. Write
                `"a/b"` for a nested group, or a glob such as `"*"` for all groups that match.
            **hyperparameters: The new values, each a number or a schedule.

        Raises:
            TypeError: No optimizer has the name, several have it, or it is that of a static option
                such as `nesterov`. To change an option, construct a new optimizer and call its
                `init(model, carry=opt)`.
            ValueError: A value is out of range.
        """
        return replaced(self, group, hyperparameters)

    def metrics(self) -> dict[str, Array]:
        """Return a dict of scalars to log.

        `"count"` is the number of updates so far, and `"learning_rate"` is the learning rate of the
        next update, with its schedule evaluated. It leaves out the factors of `ScaleRates`, which
        differ by parameter and which `summary()` shows. Other entries depend on the optimizer, such
        as `"skipped"` from `SkipNonFinite`. Within `Groups`, each key begins with its group, as in
        `"head/learning_rate"`.
        """
        setup_of(self)
        # Copies, which can still be read once this optimizer has been donated.
        return jax.tree.map(jnp.copy, {"count": self.count} | metrics_of(self, self.count))

    def state_dict(self) -> dict[str, Array]:
        """Return all hyperparameters and state, under flat keys such as `"mu/layers.0.weight"`.

        The state is unpacked and decompressed, whatever the `Storage`. Empty arrays are left out.
        The arrays may be the optimizer's own, so copy any that you need after a step that donates
        the optimizer.
        """
        return state_dict_of(self)

    @checked
    def load_state_dict(self: AnyComponent, state_dict: Mapping[str, Any]) -> AnyComponent:
        """Return a copy that holds the arrays of `state_dict`, whose keys and shapes must match."""
        return restored(self, state_dict, "The state dict")

    def shard_like(self, params: object) -> Self:
        """Return a copy whose state is sharded like `params`, and whose steps keep that sharding.

        `init` does this itself when it is called outside jit. Call this method, outside jit, if you
        ran `init` under jit on Auto mesh axes, or if you have since moved the model.
        """
        _, named = read_model(self, params)
        return sharding.placed(self, setup_of(self).pick(named))

    def partition(self, params: Tree) -> tuple[Tree, Tree]:
        """Split the model into `(trainable, rest)`, which `eqx.combine` joins again."""
        model, _ = read_model(self, params)
        layout = setup_of(self).layout
        trains = layout.paths_of(model.structure, layout.trainable)
        others = model.structure.positions.keys() - trains
        return model.rebuild(dict.fromkeys(others)), model.rebuild(dict.fromkeys(trains))
