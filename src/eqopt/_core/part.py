"""The data that every rule, wrapper and transform holds, and how they nest."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, dataclass_transform

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from .annotations import Count, Named, Slots, State
from .arrays import is_numeric
from .hyper import Tunable, arguments, label_of
from .layout import Layout
from .leaf import Leaf
from .plan import Plan
from .selectors import Catalogue, Selection


class Trait(enum.Flag):
    """What a part does that the parts around it must know about."""

    NONE = 0
    NEEDS_LOSS = enum.auto()  # evaluates the loss at points of its own
    SEARCHES = enum.auto()  # is a line search
    SCALES_LOSS = enum.auto()
    ACCUMULATES = enum.auto()
    GUARDS = enum.auto()  # may refuse a gradient
    LISTENS = enum.auto()  # takes `observe`
    AVERAGES = enum.auto()  # has weights of its own to evaluate with
    KEEPS_WEIGHTS = enum.auto()  # remembers weights that it has returned
    MOVES_WEIGHTS = enum.auto()  # changes the weights that its inner optimizer returns
    OWNS_WEIGHTS = enum.auto()  # breaks if another part does that


def tracked(start: bool | int | float | None, *, init: Literal[False] = False) -> Any:
    """Declare a scalar of state that `init` sets to `start`, or `_start` does if None."""
    blank = None  # Equinox warns about floats in fields that a constructor does not take
    if isinstance(start, int):
        blank = np.array(start, bool if isinstance(start, bool) else np.int32)
    metadata = {"start": start if blank is None else blank}
    return eqx.field(init=init, repr=False, default_factory=lambda: blank, metadata=metadata)


def unset() -> Any:
    """The default of a field that `init` fills. A plain default would stay on the class."""


if TYPE_CHECKING:
    # Only a metaclass can tell a type checker that constructors do not take `tracked` fields.
    @dataclass_transform(field_specifiers=(dataclasses.field, eqx.field, tracked))
    class _Meta(abc.ABCMeta): ...

else:
    _Meta = type(eqx.Module)


class Part(Tunable, metaclass=_Meta):  # pyright: ignore[reportGeneralTypeIssues]
    """One node in a stack of optimizers and transforms."""

    state: State = eqx.field(init=False, repr=False, default_factory=dict)
    # The count at which each cohort joined.
    _joined: tuple[Count, ...] = eqx.field(init=False, repr=False, default_factory=tuple)
    # The low bits of half-precision weights, in the outermost part only.
    _remainder: Named = eqx.field(init=False, repr=False, default_factory=dict)
    _plan: Plan = eqx.field(init=False, repr=False, default_factory=unset, static=True)
    _layout: Layout = eqx.field(init=False, repr=False, default_factory=unset, static=True)

    # Whether `Storage` may pack and compress `state`.
    _follows_storage: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that a subclass may have an __init__ of its own.
        self = super().__new__(cls, *args, **kwargs)
        for field in dataclasses.fields(cls):
            if not field.init and callable(field.default_factory):
                vars(self)[field.name] = field.default_factory()
        return self

    def __check_init__(self) -> None:
        for field in arguments(self):
            if isinstance(field.type, type) and issubclass(field.type, Tunable):
                continue  # its annotation is checked, which says more
            leaves = jax.tree.leaves(getattr(self, field.name))
            if not field.metadata.get("static") and not all(map(is_numeric, leaves)):
                raise TypeError(
                    f"{label_of(self, field.name)} holds something that is not an array. "
                    "Declare it with eqx.field(static=True)."
                )
            if not field.metadata and isinstance(getattr(self, field.name), int | float):
                raise TypeError(
                    f"Declare {label_of(self, field.name)} with eqopt.hyper() if it is a "
                    "hyperparameter, or with eqx.field(static=True) if it is an option."
                )

    @property
    @abc.abstractmethod
    def count(self) -> Count:
        """The number of updates applied so far, which is what schedules see."""

    # What a subclass may override.

    def _traits(self) -> Trait:
        return Trait.NONE

    def _init_leaf(self, param: Array, leaf: Leaf) -> Slots:
        return {}

    def _start(self, params: Named) -> Self:
        """Set up state that does not belong to any one parameter."""
        return self

    def _is_compressible(self, slot: str) -> bool:
        return self._follows_storage

    def _slot_axes(self, slot: str, name: str) -> tuple[int | None, ...] | None:
        """The parameter's axis behind each axis of a slot, if sizes do not tell."""
        return None

    def _own_metrics(self, count: Count) -> dict[str, Array]:
        return {}

    def _share(self, label: str) -> Collection[str]:
        """The parameters that the child called `label` looks after."""
        return self._layout.trainable

    def _resolved(self, catalogue: Catalogue) -> Self:
        """Turn selectors into names."""
        return self._with(
            **{
                f.name: catalogue.select(getattr(self, f.name), label_of(self, f.name))
                for f in arguments(self)
                if f.metadata.get("selector") and getattr(self, f.name) is not None
            }
        )

    def _lineage(self) -> type:
        """Parts of one lineage can carry each other's slots."""
        return type(self)

    def _counting_on_from(self, old: "Part") -> Self:
        return self

    def _carried(self, donor: Any, names: Collection[str]) -> Self:
        """Take the scalars of `donor`, which also gave the slots of `names`."""
        return self._with(**{field: getattr(donor, field) for field in self._scalars()})

    # What a subclass may use.

    def _ages(self, count: Count) -> dict[str, Count]:
        """How many of `count` updates each parameter has seen."""
        by_cohort = {None: count} | {i: count - at for i, at in enumerate(self._joined)}
        return {name: by_cohort[self._plan.cohorts.get(name)] for name in self._plan.specs}

    def _decays(self, name: str) -> bool:
        exempt = getattr(self, "no_decay", None)
        return not (isinstance(exempt, Selection) and name in exempt.names)

    def _slot(self, slot: str) -> Named:
        """One slot of a part whose state is neither packed nor compressed."""
        return self.state.get(slot, {})

    def _with_slots(self, **slots: Named) -> Self:
        return self._with(state=self.state | {k: named for k, named in slots.items() if named})

    def _scalars(self) -> list[str]:
        return [f.name for f in dataclasses.fields(self) if "start" in f.metadata]

    # Nesting.

    def _children(self) -> dict[str, Any]:
        found = {}
        self._map_children(lambda label, child: found.setdefault(label, child))
        return found

    def _map_children(self, function: Callable[[str, Any], Any]) -> Self:
        changes = {}
        for field in arguments(self):
            name, value = field.name, getattr(self, field.name)
            if isinstance(value, Part):
                changes[name] = function(name, value)
            elif isinstance(value, tuple) and _are_parts(value):
                changes[name] = tuple(function(f"{name}.{i}", x) for i, x in enumerate(value))
            elif isinstance(value, dict) and _are_parts(value.values()):
                changes[name] = {k: function(f"{name}.{k}", value[k]) for k in sorted(value)}
        return self._with(**changes)

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, "Part"]]:
        """This part and all within it, outermost first, each with its key prefix."""
        yield prefix, self
        for label, child in self._children().items():
            yield from child._walk(f"{prefix}{label}/")

    def _map_parts(self, function: Callable[[str, Any], Any], prefix: str = "") -> Self:
        """Apply `function(prefix, part)` to every part, innermost first."""
        part = self._map_children(lambda label, x: x._map_parts(function, f"{prefix}{label}/"))
        return function(prefix, part)

    def _having(self, traits: Trait) -> list[Any]:
        return [part for _, part in self._walk() if part._traits() & traits]

    def _repr_items(self) -> list[str]:
        if self._layout is None:
            return super()._repr_items()
        arrays = sum(map(len, self._plan.specs.values()))
        return super()._repr_items() + [f"state=<{arrays} arrays>"] * bool(
            self._plan.specs and arrays
        )


AnyPart = TypeVar("AnyPart", bound=Part)


def _are_parts(values: Collection[Any]) -> bool:
    return bool(values) and all(isinstance(value, Part) for value in values)
