"""What every rule, wrapper and transform holds, and the public methods that they share."""

import abc
import dataclasses
import typing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._math import Count, Named, Tensor, Tree
from .._math.types import State, checked
from .._model.axes import Role
from .._model.layout import Layout
from .._model.paths import Flat
from .._model.selectors import Selector
from .._state.plan import Plan
from .._state.storage import DEFAULT_STORAGE, Storage
from . import sharding
from .carry import Carry
from .checks import check_params
from .declared import state_argument
from .entries import entries, restored
from .fields import altered
from .hyper import HyperLike
from .leaf import Leaf
from .metrics import metrics_of
from .replace import replaced
from .stack import layout_of
from .start import initialised
from .tunable import Meta, check_arguments, check_declarations, shown_arguments

AnyPart = TypeVar("AnyPart", bound="Part")


def _unset() -> Any:
    """The default of a field that `init` fills. A plain default would stay on the class."""


class Part(eqx.Module, metaclass=Meta):  # pyright: ignore[reportGeneralTypeIssues]
    """An immutable PyTree that holds its own hyperparameters and state."""

    state: State = eqx.field(init=False, repr=False, default_factory=dict)
    # The count at which each cohort joined.
    _joined: tuple[Count, ...] = eqx.field(init=False, repr=False, default_factory=tuple)
    # The low bits of half-precision weights, in the outermost part only.
    _remainder: Named = eqx.field(init=False, repr=False, default_factory=dict)
    # In a state of `to_optax` only: the hyperparameters of the template that it last saw.
    _last_template: dict[str, Any] = eqx.field(init=False, repr=False, default_factory=dict)
    _plan: Plan = eqx.field(init=False, repr=False, default_factory=_unset, static=True)
    _layout: Layout = eqx.field(init=False, repr=False, default_factory=_unset, static=True)

    _eqopt_kind = "rule"
    _is_leafwise = False  # defined by a formula for one parameter
    _state_type = typing.cast(Any, None)
    _declares_state = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        bases = vars(cls).get("__orig_bases__", ())
        ours = tuple(x for x in bases if hasattr(typing.get_origin(x), "_eqopt_kind"))
        cls._declares_state = bool(ours)
        if state_argument(ours) or "init_leaf" in vars(cls):
            cls._state_type = state_argument(ours)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that a subclass may have an __init__ of its own.
        self = super().__new__(cls, *args, **kwargs)
        for field in dataclasses.fields(cls):
            if not field.init and callable(field.default_factory):
                vars(self)[field.name] = field.default_factory()
        return self

    def __check_init__(self) -> None:
        check_arguments(self)
        check_declarations(self)

    def __repr__(self) -> str:
        arrays = sum(map(len, self._plan.specs.values())) if self._plan else 0
        items = shown_arguments(self) + [f"state=<{arrays} arrays>"] * bool(arrays)
        return f"{type(self).__name__}({', '.join(items)})"

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # Equinox makes a PyTree of each bound method, which flattens the whole
            # module. That is wanted for the methods that users pass around only.
            if name.startswith("_") or name in ("evolve", "within"):
                return object.__getattribute__(self, name)
            return super().__getattribute__(name)

    @property
    @abc.abstractmethod
    def count(self) -> Count:
        """The number of updates applied so far, which is what schedules see."""

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Any:
        """The state of one parameter: a dict from slot names to arrays."""
        return {}

    def evolve(self, **fields: Any) -> Self:
        """A copy with other values in these fields, for a hook to return."""
        if unknown := fields.keys() - {field.name for field in dataclasses.fields(self)}:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}.")
        return altered(self, **fields)

    def init(
        self,
        params: object,
        *,
        trainable: Selector = None,
        frozen: Selector = None,
        carry: "Part | Carry | None" = None,
        storage: Storage = DEFAULT_STORAGE,
        axes: Mapping[Any, str] | Sequence[tuple[Selector, str]] | None = None,
        roles: Mapping[Any, Role] | Sequence[tuple[Selector, Role]] | None = None,
        master: object = None,
    ) -> Self:
        """A copy with fresh state. `self` stays usable as a template.

        Args:
            params: The model as it is, unfiltered, or any other PyTree.
            trainable: Train only the parameters that this selector picks.
            frozen: Leave these alone: no state, no decay, no part in any norm.
            carry: An earlier optimizer, or a `Carry`. Its count is taken over, and the state
                of each parameter whose name, shape and slots still match. The rest start fresh.
            storage: How the state is held.
            axes: By selector, a word for each axis: `in`, `out` or `stack`. `3*out` splits an
                axis into three independent matrices. It makes the role `MATRIX`.
            roles: By selector, the `Role` of arrays that no Equinox layer owns.
            master: The model before it was cast to half precision, whose low bits are kept.
        """
        choices = {"trainable": trainable, "frozen": frozen, "axes": axes, "roles": roles}
        return initialised(self, params, carry, storage, master, **choices)

    def replace(self, *, group: str | None = None, **hyperparameters: HyperLike | None) -> Self:
        """A copy with new hyperparameters and the same state.

        It reaches through wrappers, and into schedules for a name that no part has. A number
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
        """Scalars to log: `count`, the next update's `learning_rate`, and what parts add."""
        layout_of(self)
        # Copies, which can still be read once this optimizer has been donated.
        return jax.tree.map(jnp.copy, {"count": self.count} | metrics_of(self, self.count))

    def state_dict(self) -> dict[str, Array]:
        """Every hyperparameter and all state, under flat keys such as `mu/layers.0.weight`.

        Slots come unpacked and decompressed under every `Storage`. The arrays may be this
        optimizer's own, so copy them if you keep them past a step that donates it.
        """
        layout_of(self)
        return typing.cast("dict[str, Array]", entries(self, decoded=True))

    @checked
    def load_state_dict(self: AnyPart, state_dict: Mapping[str, Any]) -> AnyPart:
        """A copy that holds the arrays of `state_dict`, whose keys and shapes must fit."""
        layout_of(self)
        return restored(self, state_dict, "The state dict")

    def shard_like(self, params: object) -> Self:
        """A copy whose state is placed like `params`, and that keeps them as they are placed.

        `init` outside jit does this itself. Call it, outside jit, after an `init` under
        jit on Auto mesh axes or after moving the model.
        """
        _, named = read_model(self, params)
        return sharding.placed(self, self._layout.pick(named))

    def partition(self, params: Tree) -> tuple[Tree, Tree]:
        """`(trainable, rest)`, as `eqx.partition` gives them."""
        model, _ = read_model(self, params)
        trains = {param.path for param in self._layout.trainable.values()}
        others = model.structure.positions.keys() - trains
        return model.rebuild(dict.fromkeys(others)), model.rebuild(dict.fromkeys(trains))

    def _has_init_leaf(self) -> bool:
        return type(self).init_leaf is not Part.init_leaf

    def _has_eval_leaf(self) -> bool:
        return False


def read_model(part: Part, params: object) -> tuple[Flat, Named]:
    """A model, taken apart and checked against what `init` saw."""
    layout, model = layout_of(part), Flat(params)
    check_params(part, named := layout.read(model))
    return model, named
