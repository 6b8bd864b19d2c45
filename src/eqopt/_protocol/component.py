"""The fields and hooks that every rule, wrapper and transform has.

The engine calls any of the three a *component*. A *stack* is a component with all those inside it.
"""

import abc
import dataclasses
import types
import typing
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
import wadler_lindig as wl
from jaxtyping import Array

from .._math import Count, Flag, Named, Scalar, Tensor, counted, is_traced, own_copy
from .._math.types import Buffers
from .._model.axes import Axes
from .._model.parameter import Parameter
from . import habits
from .context import Context
from .fields import altered, tracked_keys
from .hooks import HOOKS, check_member_names, hook
from .hyper import domains
from .leaf import Leaf
from .printing import call_doc, printed, shown_arguments
from .settings import Kind, Meta, check_arguments, check_declarations
from .setup import Setup
from .state_types import state_argument
from .tags import NEEDS, TRAITS, Need, Tag, Trait, check_tags

AnyComponent = TypeVar("AnyComponent", bound="Component")
_BOUND_METHODS: dict[Callable[..., Any], Any] = {}  # the PyTree structure of each bound method


class Outcome(NamedTuple):
    """What running one component gives."""

    arrays: Named  # the new weights, or a transform's gradients
    component: Any
    applied: Flag  # whether it made an update


class Component(eqx.Module, metaclass=Meta):  # pyright: ignore[reportGeneralTypeIssues]
    """An immutable PyTree that holds its own hyperparameters and state.

    Its hooks do nothing unless they are overridden. Within a hook that runs during `init` or a
    step, the schedules on `self` are already evaluated.

    Attributes:
        needs: Any of `"value"`, `"loss"`, `"hvp"` and `"residuals"`, to read from `ctx`.
        traits: What it does that others must know of, such as `"guards"`.
        exact_slots: Slots that `Storage` must not compress, such as copies of weights.
        elementwise: Promises that its formulas treat each entry by itself, so that the learning
            rate or `leaf.count` may arrive as an array that broadcasts.
        slot_family: Classes with the same family give their slots the same meaning, so `carry`
            moves slots between them. Without one, slots move only within a class and its
            subclasses. In Adam's family, `"moments"`, `mu` is a moving average of the gradient
            and `nu` one of its square.
        batch_limit: Parameters of one shape with up to this many entries go through a formula
            together, under `vmap`. That pays where the formula is slow to compile.
        accelerator_batch_limit: A higher limit for GPUs and TPUs. That pays where the formula has
            a `lax.cond`, since there each one waits for the host.
    """

    state: Buffers = eqx.field(init=False, repr=False, default_factory=dict)
    _setup: Setup | None = eqx.field(init=False, repr=False, default_factory=lambda: None)

    needs: ClassVar[tuple[Need, ...]] = ()
    traits: ClassVar[tuple[Trait, ...]] = ()
    exact_slots: ClassVar[tuple[str, ...]] = ()
    elementwise: ClassVar[bool] = False
    slot_family: ClassVar[str | None] = None
    batch_limit: ClassVar[int] = 0
    accelerator_batch_limit: ClassVar[float] = 0

    _eqopt_kind: ClassVar[Kind] = Kind.RULE
    _is_per_parameter: ClassVar[bool] = False  # it is defined by a formula for one parameter
    _state_type: ClassVar[Any] = None

    @property
    @abc.abstractmethod
    def count(self) -> Count:
        """The number of updates applied so far, which is what schedules see."""

    def evolve(self, **fields: Any) -> Self:
        """A copy with other values in these fields, for a hook to return."""
        if unknown := fields.keys() - {field.name for field in dataclasses.fields(self)}:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}.")
        return altered(self, **fields)

    # Hooks of `init`.

    @hook
    def init_leaf(self, param: Tensor, leaf: Leaf) -> Any:
        """The state of one parameter: a dict from slot names to arrays."""
        return {}

    @hook
    def start(self, params: Named, ctx: Context) -> Self:
        """Fill the `tracked(None)` fields. Inner optimizers have no state yet."""
        return self

    @hook
    def slot_axes(self, slot: str, leaf: Leaf) -> Collection[int | None] | None:
        """The parameter's axis behind each axis of a slot, where sizes do not tell."""
        return None

    @hook
    def axes_of(self, leaf: Leaf) -> Axes | None:
        """The axes by which it reads a parameter, if its slots would be wrong under others.

        `load` and `carry` then refuse slots that were made under other axes.
        """
        return None

    @hook
    def carry_from(self, old: Any, fresh: Set[str], changed: Set[str]) -> Self:
        """Take over the tracked fields of `old`, in `init(carry=)`.

        Args:
            old: The earlier optimizer of the same class.
            fresh: The parameters that get no slots from it.
            changed: Those that the two models do not have alike, trained or not.
        """
        fields = {}
        for name in tracked_keys(self):
            own, earlier = getattr(self, name), getattr(old, name)
            if jax.tree.structure(own) == jax.tree.structure(earlier):
                fields[name] = jax.tree.map(_earlier_if_it_fits, own, earlier)
        return altered(self, **fields)

    @hook
    def can_carry_rows(self, leaf: Leaf) -> bool:
        """Whether a parameter's slots stay right when `Carry(rows=)` picks rows out of each.

        Return false if a slot mixes rows, as a preconditioner or a sum over the parameter does.
        """
        return True

    # Hooks of a step.

    @hook
    def gradient(self, grads: Named, params: Named, ctx: Context) -> Named:
        """Settle the gradient before any optimizer applies it, as `SAM` does by a second pass."""
        return grads

    @hook
    def rate_factors(self, parameters: Mapping[str, Parameter]) -> Scalar | Named | None:
        """A factor on every learning rate within, or a dict of factors by name.

        Each array of a dict has its parameter's rank, and broadcasts to its shape.

        Args:
            parameters: The parameters that this optimizer trains, with their `shape`, `role`
                and `axes`.
        """
        return None

    @hook
    def matrix_axes(self, slot: str | None, leaf: Leaf) -> Axes | None:
        """How a slot, or for `None` the parameter, splits into matrices that step independently.

        The devices of a mesh then share out those matrices. This is a promise about a formula,
        so a subclass with another formula has to make it again.
        """
        return None

    @hook
    def skips_zero_rows(self, leaf: Leaf) -> bool:
        """Promise that this parameter can be updated from the rows that have a gradient alone.

        That holds if a row whose gradient is zero stays exactly as it is, with its slots, and has
        no effect on anything else. If a whole stack promises it for a table that the loss only
        looks rows up in, `descend` hands every hook and formula just those rows. The learning
        rate and `leaf.count` may differ by row. A subclass does not inherit the promise.
        """
        return False

    @hook
    def constrain(self, params: Named, ctx: Context) -> Named:
        """The nearest allowed weights. The engine applies it wherever weights are moved."""
        return params

    @hook
    def constrains_to_box(self) -> bool:
        """Whether `constrain` only clips each entry, so that solvers can treat it as bounds."""
        return False

    @hook
    def penalty_value(self, params: Named) -> Scalar | None:
        """A sum over single entries that this optimizer minimises together with the loss."""
        return None

    @hook
    def proximal(self, params: Named, steps: Named) -> Named:
        """The `z` that minimises `penalty_value(z) + sum((z - params)**2 / (2 * steps))`.

        `minimize` needs both hooks to judge a minimum with a penalty, and to differentiate it.
        """
        return params

    @hook
    def record(self, params: Named, applied: Flag, ctx: Context) -> Self:
        """Take note of the final weights, after the whole stack has run."""
        return self

    @hook
    def loss_factor(self) -> Scalar | None:
        """What the loss is multiplied by before it is differentiated.

        `descend` scales the loss by it, and gradients are divided by it on their way in.
        """
        return None

    @hook
    def replica_axes(self) -> tuple[Hashable, ...]:
        """The named axes over which the loss and its gradient are averaged before a step."""
        return ()

    # Hooks between steps.

    @hook
    def evaluate(self, params: Named, ctx: Context) -> Named:
        """The weights for `eval_params`, given those that inner optimizers propose."""
        return params

    @hook
    def listen(self, value: Scalar) -> Self:
        """Take a value from `observe`."""
        return self

    @hook
    def report(self, metrics: dict[str, Array]) -> dict[str, Array]:
        """Add to or amend the metrics of this optimizer and of those within it."""
        return metrics

    @hook
    def weight_decay_in_force(self) -> Scalar | None:
        """The weight decay that `summary()` shows. By default, the field `weight_decay`."""
        return vars(self)["weight_decay"] if "weight_decay" in domains(self) else None

    @hook
    def shown_arguments(self) -> Sequence[tuple[str | None, Any]]:
        """The `(name, value)` pairs that `print` shows. A name of `None` is left out."""
        fields = shown_arguments(self)
        inner = [(None, value) for name, value in fields if name == "inner"]
        return inner + [(name, value) for name, value in fields if name != "inner"]

    @hook
    def has_pending_gradients(self) -> Flag:
        """Whether it holds gradients that no update has used yet.

        An export or a `carry` that would lose them is refused. By default this is true of an
        optimizer with the trait `"accumulates"` if any of its slots is not zero.
        """
        if "accumulates" not in self.traits:
            return False
        return is_traced(self.state) or any(map(np.any, jax.tree.leaves(self.state)))

    @hook
    def upgrade(self, ctx: Context) -> dict[str, Array]:
        """Values, by key, for state that files from before it was added do not hold."""
        return {}

    # What each base class tells the engine.

    @abc.abstractmethod
    def _advance(self, ctx: Any) -> Outcome:
        """Apply the gradient that `ctx`, the engine's context for this component, holds."""

    def _implied_tags(self) -> set[Tag]:
        """The tags that follow from its base class."""
        return set()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_member_names(cls)
        for name, known in (("needs", NEEDS), ("traits", TRAITS)):
            if not isinstance(declared := getattr(cls, name), property):
                check_tags(f"{cls.__name__}.{name}", declared, known)

        generic_bases = vars(cls).get("__orig_bases__", ())
        ours = tuple(x for x in generic_bases if hasattr(typing.get_origin(x), "_eqopt_kind"))
        # A subclass that makes other slots does not inherit its parent's declaration of them.
        if state_argument(ours) or "init_leaf" in vars(cls):
            cls._state_type = state_argument(ours)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        habits.check_keywords(cls, kwargs)
        # The defaults are filled in here, so that a subclass may have an __init__ of its own.
        self = super().__new__(cls, *args, **kwargs)
        for field in dataclasses.fields(cls):
            if not field.init and callable(field.default_factory):
                vars(self)[field.name] = field.default_factory()
        return self

    def __check_init__(self) -> None:
        check_arguments(self)
        check_declarations(self)
        # As properties, these have no value until now.
        check_tags(f"{type(self).__name__}.needs", self.needs, NEEDS)
        check_tags(f"{type(self).__name__}.traits", self.traits, TRAITS)

    def __repr__(self) -> str:
        return printed(self)

    def __pdoc__(self, **_: Any) -> Any:
        """How Equinox's pretty printer shows it."""
        items = self.shown_arguments()
        if not is_initialised(self):
            return call_doc(self, items)
        setup = setup_of(self)
        if arrays := sum(map(len, setup.specs.values())):
            items = [*items, ("state", wl.TextDoc(f"<{counted(arrays, 'array')}>"))]
        return call_doc(self, items, setup.trainable)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            try:
                found = object.__getattribute__(self, name)
            except AttributeError as error:
                if name not in habits.ATTRIBUTES:
                    raise
                raise AttributeError(f"{error}. {habits.ATTRIBUTES[name]}") from None
            if not isinstance(found, types.MethodType) or found.__self__ is not self:
                return found
            # Equinox makes a PyTree of each bound method, and flattens the whole module to check
            # it. Only the methods that users pass around need to be one, and none needs the check.
            if name.startswith("_") or name in HOOKS or name in ("apply", "evolve", "within"):
                return found
            if found.__func__ not in _BOUND_METHODS:
                bound = super().__getattribute__(name)
                _BOUND_METHODS[found.__func__] = jax.tree.structure(bound, lambda x: x is self)
            return _BOUND_METHODS[found.__func__].unflatten([self])


def is_initialised(component: Component) -> bool:
    return component._setup is not None


def setup_of(component: Component) -> Setup:
    """What `init` worked out for a component."""
    if component._setup is None:
        raise TypeError(
            f"This {type(component).__name__} has no state yet. init returns a new one and "
            "changes nothing in place: opt = opt.init(model)."
        )
    return component._setup


def with_setup(component: AnyComponent, **changes: Any) -> AnyComponent:
    """A copy with some attributes of its `Setup` changed."""
    return altered(component, _setup=setup_of(component).replace(**changes))


def _earlier_if_it_fits(own: Array, earlier: Array) -> Array:
    return own_copy(earlier).astype(own.dtype) if own.shape == earlier.shape else own
