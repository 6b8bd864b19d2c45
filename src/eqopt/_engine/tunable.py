"""Modules that have hyperparameters: how they are checked, and evaluated at a step."""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, Self, dataclass_transform

import equinox as eqx
import jax
import numpy as np
from beartype.door import is_bearable
from jaxtyping import ArrayLike

from .._math import Count, Scalar, Tree, cast, is_array, is_numeric, is_traced, show
from .fields import altered, arguments, comparable, domains, label_of, tracked
from .hyper import Domain, required_hyper

if TYPE_CHECKING:
    # Only a metaclass can tell a type checker which fields a constructor takes and needs.
    @dataclass_transform(field_specifiers=(dataclasses.field, eqx.field, tracked, required_hyper))
    class Meta(abc.ABCMeta): ...

else:
    Meta = type(eqx.Module)


class Tunable(eqx.Module, metaclass=Meta):  # pyright: ignore[reportGeneralTypeIssues]
    """A schedule or a projection: it has hyperparameters and options, but no state."""

    _eqopt_kind = "setting"

    def __check_init__(self) -> None:
        check_arguments(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(shown_arguments(self))})"

    def _check_together(self) -> None:
        """Check what no single field can, on construction and in `replace`."""

    def _canonical(self) -> Self:
        """Last changes before `init` casts NumPy's float64 to whatever JAX works in."""
        return self


class AbstractSchedule(Tunable):
    """A hyperparameter as a function of the number of updates so far.

    Subclass it, with `hyper` fields, for a schedule whose values can be traced.
    """

    @abc.abstractmethod
    def __call__(self, step: ArrayLike) -> Scalar:
        """The value for the update with index `step`, counted from 0."""

    def _levels(self) -> tuple[Any, ...]:
        """Values that it is known to take, for checking against a range."""
        return ()


def kind_of(x: object) -> str | None:
    """`"rule"`, `"wrapper"`, `"transform"`, `"setting"`, or None for what is not ours."""
    return getattr(type(x), "_eqopt_kind", None)


def held(module: Any) -> dict[str, Any]:
    """What a module keeps as settings: a projection, or a rule that a rule calls itself."""
    kinds = ("setting",) if kind_of(module) == "wrapper" else ("setting", "rule", "transform")
    names = (f.name for f in arguments(module) if "domain" not in f.metadata)
    return {name: x for name in names if kind_of(x := getattr(module, name)) in kinds}


def scheduled(module: Tree, step: Count, dtype: np.dtype | None = None) -> Tree:
    """A copy with every schedule evaluated, and with its real hyperparameters in `dtype`."""
    values = {name: scheduled(x, step, dtype) for name, x in held(module).items()}
    for name, domain in domains(module).items():
        value = domain.evaluate(label_of(module, name), getattr(module, name), step)
        is_kept = value is None or dtype is None or domain.integer
        values[name] = value if is_kept else cast(value, dtype)
    return altered(module, **values)


def check_arguments(module: Any) -> None:
    for field in arguments(module):
        label, facts = label_of(module, field.name), field.metadata
        value = getattr(module, field.name)
        if facts.get("static"):
            value = vars(module)[field.name] = comparable(value)
        if "domain" in facts:
            facts["domain"].check(label, value)
        elif facts.get("at_least") is not None and isinstance(value, int):
            Domain(at_least=facts["at_least"], integer=True).check(label, value)
        elif facts.get("selector") or isinstance(field.type, str):
            continue  # a postponed annotation cannot be resolved from here
        elif not is_bearable(value, field.type):  # pyright: ignore[reportArgumentType]
            wanted = field.type.__name__ if isinstance(field.type, type) else field.type
            found = repr(value) if is_array(value) else show(value)
            raise TypeError(f"{label} must be {wanted}, not {found}.")
    check_together(module)


def check_declarations(module: Any) -> None:
    """A part passes through jit, so each field is either static or made of arrays."""
    for field in arguments(module):
        value, label = getattr(module, field.name), label_of(module, field.name)
        if not field.metadata.get("static") and not all(map(is_numeric, jax.tree.leaves(value))):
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
    for field in arguments(module):
        if ceiling := field.metadata.get("ceiling"):
            low, high = pair = getattr(module, field.name), getattr(module, ceiling)
            if all(map(is_array, pair)) and not is_traced(pair) and np.any(np.greater(*pair)):
                raise ValueError(
                    f"{label_of(module, field.name)}, {show(low)}, is above its {ceiling}, "
                    f"{show(high)}."
                )
    if isinstance(module, Tunable):
        module._check_together()


def shown_arguments(module: Any) -> list[str]:
    fields = (f for f in arguments(module) if not f.name.startswith("_"))
    return [f"{f.name}={show(getattr(module, f.name))}" for f in fields]
