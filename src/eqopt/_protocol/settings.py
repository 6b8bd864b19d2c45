"""Check the arguments of any module with hyperparameters, and evaluate its schedules.

Such a module is a component or a *setting*, which is a schedule or a projection.
"""

import abc
import dataclasses
import enum
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import equinox as eqx
import jax
import numpy as np
from beartype.door import is_bearable
from jaxtyping import ArrayLike

from .._math import Count, Scalar, Tree, cast, is_array, is_numeric, is_traced, show
from .fields import altered, arguments, comparable, is_selector, is_static, label_of, tracked
from .hyper import Domain, FunctionSchedule, domains, required_hyper
from .printing import call_doc, printed, shown_arguments

if TYPE_CHECKING:
    # Only a metaclass can tell a type checker which fields a constructor takes and needs.
    @dataclass_transform(field_specifiers=(dataclasses.field, eqx.field, tracked, required_hyper))
    class Meta(abc.ABCMeta): ...

else:
    Meta = type(eqx.Module)


class Kind(enum.Enum):
    """The kinds of eqopt object. The first three are components."""

    RULE = enum.auto()
    WRAPPER = enum.auto()
    TRANSFORM = enum.auto()
    SETTING = enum.auto()


class AbstractSetting(eqx.Module, metaclass=Meta):  # pyright: ignore[reportGeneralTypeIssues]
    """A schedule or a projection: it has hyperparameters and options, but no state."""

    _eqopt_kind: ClassVar[Kind] = Kind.SETTING

    def __check_init__(self) -> None:
        check_arguments(self)

    def __repr__(self) -> str:
        return printed(self)

    def __pdoc__(self, **_: Any) -> Any:
        return call_doc(self, shown_arguments(self))

    def _check_together(self) -> None:
        """Check conditions that involve several fields, on construction and in `replace`."""

    def _canonical(self) -> Self:
        """Make any last changes, before `init` casts float64 to JAX's default precision."""
        return self


class AbstractSchedule(AbstractSetting):
    """A hyperparameter as a function of the number of updates so far.

    Subclass it, with `hyper` fields, for a schedule whose values can be traced.
    """

    @abc.abstractmethod
    def __call__(self, step: ArrayLike) -> Scalar:
        """The value for the update with index `step`, counted from 0."""

    def _levels(self) -> tuple[Any, ...]:
        """Values that it is known to take, for checking against a range."""
        return ()


def kind_of(x: object) -> Kind | None:
    """What kind of eqopt object this is, or `None` for anything else."""
    if isinstance(x, FunctionSchedule):
        return Kind.SETTING
    return getattr(type(x), "_eqopt_kind", None)


def held_modules(module: Any) -> dict[str, Any]:
    """The projections in a module's fields, and the rules whose `step_leaf` it calls itself.

    The optimizers inside a wrapper are not among these, since they have state of their own.
    """
    kinds = {Kind.SETTING}
    if kind_of(module) is not Kind.WRAPPER:
        kinds |= {Kind.RULE, Kind.TRANSFORM}
    hyperparameters, found = domains(module), {}
    for field in arguments(module):
        value = getattr(module, field.name)
        if field.name not in hyperparameters and kind_of(value) in kinds:
            found[field.name] = value
    return found


def scheduled(module: Tree, step: Count, dtype: np.dtype | None = None) -> Tree:
    """A copy with every schedule evaluated, and with its real hyperparameters in `dtype`."""
    values = {name: scheduled(x, step, dtype) for name, x in held_modules(module).items()}
    for name, domain in domains(module).items():
        value = domain.evaluate(label_of(module, name), getattr(module, name), step)
        if value is not None and dtype is not None and not domain.integer:
            value = cast(value, dtype)
        values[name] = value
    return altered(module, **values)


def check_arguments(module: Any) -> None:
    """Check each hyperparameter against its range, and each option against its annotation."""
    hyperparameters = domains(module)
    for field in arguments(module):
        label, value = label_of(module, field.name), getattr(module, field.name)
        if is_static(field):
            value = vars(module)[field.name] = comparable(value)
        least = field.metadata.get("at_least")
        if field.name in hyperparameters:
            hyperparameters[field.name].check(label, value)
        elif least is not None and isinstance(value, int):
            Domain(at_least=least, integer=True).check(label, value)
        elif is_selector(field) or isinstance(field.type, str):
            continue  # a postponed annotation cannot be resolved from here
        elif not is_bearable(value, field.type):  # pyright: ignore[reportArgumentType]
            wanted = field.type.__name__ if isinstance(field.type, type) else field.type
            found = repr(value) if is_array(value) else show(value)
            raise TypeError(f"{label} must be {wanted}, not {found}.")
    check_together(module)


def check_declarations(module: Any) -> None:
    """Check that each field is static or holds only arrays, so that it can pass through jit."""
    for field in arguments(module):
        value, label = getattr(module, field.name), label_of(module, field.name)
        if not is_static(field) and not all(map(is_numeric, jax.tree.leaves(value))):
            raise TypeError(
                f"{label} holds something that is not an array. "
                "Declare it with eqx.field(static=True), or drop its annotation if it belongs to "
                "the class."
            )
        if not field.metadata and isinstance(value, int | float):
            raise TypeError(
                f"Declare {label} with eqopt.hyper() if it is a "
                "hyperparameter, or with eqx.field(static=True) if it is an option."
            )


def check_together(module: Any) -> None:
    """Check each hyperparameter whose upper bound is another hyperparameter."""
    for field in arguments(module):
        ceiling = field.metadata.get("ceiling")
        if ceiling is None:
            continue
        low, high = getattr(module, field.name), getattr(module, ceiling)
        are_known = is_array(low) and is_array(high) and not is_traced((low, high))
        if are_known and np.any(np.greater(low, high)):
            raise ValueError(
                f"{label_of(module, field.name)}, {show(low)}, is above its {ceiling}, "
                f"{show(high)}."
            )
    if isinstance(module, AbstractSetting):
        module._check_together()
