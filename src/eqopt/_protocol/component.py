"""The fields and hooks that every rule, wrapper and transform has.

A *component* is any one of those three. A *stack* is a component with all those nested in it.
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
    """The result of running one component on a gradient."""

    arrays: Named  # the new weights, or a transform's gradients
    component: Any
    applied: Flag  # whether it made an update


class Component(eqx.Module, metaclass=Meta):  # pyright: ignore[reportGeneralTypeIssues]
    """An immutable PyTree that holds its own hyperparameters and state.

    Its hooks do nothing unless they are overridden. Within a hook that runs during `init` or a
    step, the schedules on `self` are already evaluated.
    """

    state: Buffers = eqx.field(init=False, repr=False, default_factory=dict)
    _setup: Setup | None = eqx.field(init=False, repr=False, default_factory=lambda: None)

    needs: ClassVar[tuple[Need, ...]] = ()
    """What it reads from `ctx`: any of `"value"`, `"loss"`, `"hvp"` and `"residuals"`."""

    traits: ClassVar[tuple[Trait, ...]] = ()
    """What the other optimizers in its stack must know about it, such as `"guards"`."""

    exact_slots: ClassVar[tuple[str, ...]] = ()
    """The slots that `Storage` must not compress, such as copies of the weights."""

    elementwise: ClassVar[bool] = False
    """Promises that the update of each entry is independent of all other entries.

    The learning rate or `leaf.count` may then be an array that broadcasts to the parameter.
    """

    slot_family: ClassVar[str | None] = None
    """A name for classes whose slots mean the same, so that `carry` can move slots between them.

    Without one, slots move only between a rule and its subclasses. In Adam's family, `"moments"`,
    `mu` is a moving average of the gradient and `nu` one of its square.
    """

    batch_limit: ClassVar[int] = 0
    """Parameters of one shape with at most this many entries are updated together, under `vmap`.

    Set it if the update is slow to compile.
    """

    accelerator_batch_limit: ClassVar[float] = 0
    """A higher `batch_limit` for GPUs and TPUs.

    Set it if the update has a `lax.cond`, since each of those makes the device wait for the host.
    """

    _eqopt_kind: ClassVar[Kind] = Kind.RULE
    _is_per_parameter: ClassVar[bool] = False  # it is defined by a formula for one parameter
    _state_type: ClassVar[Any] = None

    @property
    @abc.abstractmethod
    def count(self) -> Count:
        """The number of updates applied so far. Schedules are evaluated at this count."""

    def evolve(self, **fields: Any) -> Self:
        """Return a copy with new values in these fields, for `apply` or a hook to return."""
        if unknown := fields.keys() - {field.name for field in dataclasses.fields(self)}:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}.")
        return altered(self, **fields)

    # Hooks that `init` calls.

    @hook
    def init_leaf(self, param: Tensor, leaf: Leaf) -> Any:
        """Return the initial state of one parameter, as a dict from slot names to arrays."""
        return {}

    @hook
    def start(self, params: Named, ctx: Context) -> Self:
        """Return a copy with the `tracked(None)` fields filled in. `init` calls this once.

        The inner optimizers have no state yet.
        """
        return self

    @hook
    def slot_axes(self, slot: str, leaf: Leaf) -> Collection[int | None] | None:
        """Say which axis of the parameter each axis of a slot runs along, or `None` for no axis.

        Sharding and `Carry(rows=)` need this. By default, eqopt matches the axes by their sizes.
        """
        return None

    @hook
    def axes_of(self, leaf: Leaf) -> Axes | None:
        """Say which axes of a parameter it treats as inputs and outputs, if its state needs that.

        `load` and `carry` then reject state that was made with other axes.
        """
        return None

    @hook
    def carry_from(self, old: Any, fresh: Set[str], changed: Set[str]) -> Self:
        """Return a copy that continues the tracked fields of `old`, for `init(carry=)`.

        By default, each array is taken from `old` if its shape is unchanged.

        Args:
            old: The earlier optimizer of the same class.
            fresh: The names of the parameters that start with fresh slots.
            changed: The names of the parameters, trained or not, that only one of the two models
                has, or whose shape, dtype or rows have changed.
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

    # Hooks that a step calls.

    @hook
    def gradient(self, grads: Named, params: Named, ctx: Context) -> Named:
        """Return the gradient that all nested optimizers will apply, as `SAM` does."""
        return grads

    @hook
    def rate_factors(self, parameters: Mapping[str, Parameter]) -> Scalar | Named | None:
        """Return a factor for the learning rates of this optimizer and of those inside it.

        The factor is a scalar, or a dict of arrays by parameter name. Each such array has its
        parameter's rank, and broadcasts to its shape. A whole-tree rule accepts only a scalar.

        Args:
            parameters: The parameters that this optimizer trains, with their `shape`, `role` and
                `axes`.
        """
        return None

    @hook
    def matrix_axes(self, slot: str | None, leaf: Leaf) -> Axes | None:
        """Say how a slot splits into matrices that are updated independently of each other.

        If `slot` is `None`, answer for the parameter itself. The matrices are then divided among
        the devices of a mesh. A subclass that overrides the update must override this hook again.
        """
        return None

    @hook
    def skips_zero_rows(self, leaf: Leaf) -> bool:
        """Promise that only the rows of this parameter that have a gradient need to be updated.

        That holds if a row whose gradient is zero stays exactly as it is, with its slots, and has
        no effect on anything else. If every optimizer of a table promises this, and the loss only
        looks up rows of the table, `descend` passes just those rows to every method. The learning
        rate and `leaf.count` may then differ by row. A subclass does not inherit the promise.
        """
        return False

    @hook
    def constrain(self, params: Named, ctx: Context) -> Named:
        """Return the nearest allowed weights. eqopt calls this whenever the weights have moved."""
        return params

    @hook
    def constrains_to_box(self) -> bool:
        """Whether `constrain` only clips each entry, so that solvers can treat it as bounds."""
        return False

    @hook
    def penalty_value(self, params: Named) -> Scalar | None:
        """Return a penalty that this optimizer minimises together with the loss, such as L1.

        It must be a sum of terms that each depend on one entry of a parameter.
        """
        return None

    @hook
    def proximal(self, params: Named, steps: Named) -> Named:
        """Return the `z` that minimises `penalty_value(z) + sum((z - params)**2 / (2 * steps))`.

        `minimize` needs both hooks to recognise a minimum with a penalty, and to differentiate it.
        """
        return params

    @hook
    def record(self, params: Named, applied: Flag, ctx: Context) -> Self:
        """Return a copy that has taken note of the final weights, after all optimizers have run.

        `applied` is false if the step made no update, for example because it was skipped.
        """
        return self

    @hook
    def loss_factor(self) -> Scalar | None:
        """Return the factor by which the loss is multiplied before it is differentiated.

        `descend` multiplies the loss by it. `step` and `descend` divide the gradients by it.
        """
        return None

    @hook
    def replica_axes(self) -> tuple[Hashable, ...]:
        """Return the named device axes over which the loss and its gradient are averaged."""
        return ()

    # Hooks that are called between steps.

    @hook
    def evaluate(self, params: Named, ctx: Context) -> Named:
        """Return the weights for `eval_params`, given those that the inner optimizers propose."""
        return params

    @hook
    def listen(self, value: Scalar) -> Self:
        """Return a copy that has taken note of the value that the user passed to `observe`."""
        return self

    @hook
    def report(self, metrics: dict[str, Array]) -> dict[str, Array]:
        """Return the entries of `metrics()`, given those of this optimizer and all inside it."""
        return metrics

    @hook
    def weight_decay_in_force(self) -> Scalar | None:
        """Return the weight decay for `summary()`. By default, that is the field `weight_decay`."""
        return vars(self)["weight_decay"] if "weight_decay" in domains(self) else None

    @hook
    def shown_arguments(self) -> Sequence[tuple[str | None, Any]]:
        """Return the `(name, value)` pairs for `print`. A name of `None` prints the value alone."""
        fields = shown_arguments(self)
        inner = [(None, value) for name, value in fields if name == "inner"]
        return inner + [(name, value) for name, value in fields if name != "inner"]

    @hook
    def has_pending_gradients(self) -> Flag:
        """Whether it holds gradients that no update has used yet.

        An export or a `carry` that would lose them raises an error. By default, this is true of an
        optimizer with the trait `"accumulates"` if any of its slots is not zero.
        """
        if "accumulates" not in self.traits:
            return False
        return is_traced(self.state) or any(map(np.any, jax.tree.leaves(self.state)))

    @hook
    def upgrade(self, ctx: Context) -> dict[str, Array]:
        """Return values for state that older checkpoints lack, by their keys in `state_dict`."""
        return {}

    # What each base class tells the engine.

    @abc.abstractmethod
    def _advance(self, ctx: Any) -> Outcome:
        """Apply the gradient in `ctx`, which is the engine's context for this component."""

    def _implied_tags(self) -> set[Tag]:
        """The tags that follow from its base class."""
        return set()

    def _settings_in_state(self) -> dict[str, Any]:
        """The parts of its tracked fields that are hyperparameters, by field, for `load`."""
        return {}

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
        # If these are properties, `__init_subclass__` could not check them.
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
            # Equinox wraps each bound method in a PyTree, and slowly checks the whole module as it
            # does. We skip the check, and wrap only the methods that a user may pass to jit.
            if name.startswith("_") or name in HOOKS or name in ("apply", "evolve", "within"):
                return found
            if found.__func__ not in _BOUND_METHODS:
                bound = super().__getattribute__(name)
                _BOUND_METHODS[found.__func__] = jax.tree.structure(bound, lambda x: x is self)
            return _BOUND_METHODS[found.__func__].unflatten([self])


def is_initialised(component: Component) -> bool:
    return component._setup is not None


def setup_of(component: Component) -> Setup:
    """What `init` worked out for a component. Before `init`, this raises a `TypeError`."""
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
