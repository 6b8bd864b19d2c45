"""Hyperparameters: their declaration, their ranges and their schedules."""

import abc
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from beartype.door import is_bearable
from jax.core import Tracer
from jaxtyping import Array, ArrayLike

from .annotations import Count, Scalar
from .arrays import dtype_of, is_array, is_complex, is_numeric, working_dtype

HyperLike: TypeAlias = ArrayLike | Callable[[Any], ArrayLike]

if TYPE_CHECKING:
    # Descriptors tell a type checker that a constructor takes numbers and schedules,
    # while a rule's formula reads arrays.
    class Hyper:
        """The annotation of a field declared with `hyper`."""

        def __get__(self, instance: Any, owner: Any = None) -> Array: ...
        def __set__(self, instance: Any, value: HyperLike) -> None: ...

    class OptionalHyper:
        """The annotation of a hyperparameter that may be `None`."""

        def __get__(self, instance: Any, owner: Any = None) -> Array | None: ...
        def __set__(self, instance: Any, value: HyperLike | None) -> None: ...

else:
    Hyper = HyperLike
    OptionalHyper = HyperLike | None


def hyper(
    default: Any = dataclasses.MISSING,
    *,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    integer: bool = False,
    optional: bool = False,
    initial: bool = False,
) -> Any:
    """Declare a hyperparameter: a field that takes a number or a schedule.

    It is held as an array leaf, so it can be replaced without a retrace, swept with
    `vmap` and differentiated. A known value out of range is a `ValueError`.

    Args:
        default: Its value when none is given.
        at_least: An inclusive lower bound.
        above: An exclusive lower bound.
        below: An exclusive upper bound.
        at_most: An inclusive upper bound. Values must be finite unless this is `inf`.
        integer: Take whole numbers only, and hold them as int32.
        optional: Take `None` too, as a default of `None` implies.
        initial: Only `init` reads it, so `replace` refuses it afterwards.
    """
    optional = optional or default is None
    domain = Domain(at_least, above, below, at_most, integer, optional, initial)
    return eqx.field(default=default, converter=domain.convert, metadata={"domain": domain})


def size_option(default: int, *, at_least: int) -> Any:
    """Declare a whole number that decides shapes or loops, and so must be static."""

    def convert(value: Any) -> Any:
        return int(value) if isinstance(value, np.integer) else value

    metadata = {"size": Domain(at_least=at_least, integer=True)}
    return eqx.field(static=True, default=default, converter=convert, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Domain:
    """The values that one hyperparameter may take."""

    at_least: float | None = None
    above: float | None = None
    below: float | None = None
    at_most: float | None = None
    integer: bool = False
    optional: bool = False
    initial: bool = False

    def convert(self, value: Any) -> Any:
        """Numbers become NumPy arrays, since JAX arrays would start the backend."""
        if _is_schedule(value):
            is_pytree = all(map(is_numeric, jax.tree.leaves(value)))
            return value if is_pytree else FunctionSchedule(value)
        if not _is_real(value):
            return value  # `check` reports it, under the field's name
        if isinstance(value, jax.Array):
            if self.integer and not isinstance(value, Tracer):
                return self.convert(np.asarray(value))
            return value.astype(jnp.int32 if self.integer else _float_dtype(value))
        value = np.array(value, np.float64)
        whole = self.integer and np.all((np.floor(value) == value) & (abs(value) < 2**31))
        return value.astype(np.int32) if whole else value

    def check(self, label: str, value: Any, shape: tuple[int, ...] = ()) -> None:
        if self.optional and value is None:
            return
        if _is_schedule(value):
            for level in value._levels() if isinstance(value, AbstractSchedule) else ():
                self._check_range(f"The schedule for {label}", level)
            return
        if not _is_real(value):
            raise TypeError(f"{label} must be a real number or a schedule, not {value!r}.")
        if jnp.shape(value) not in ((), shape):
            raise ValueError(
                f"{label} must be a scalar, not an array of shape {jnp.shape(value)}. "
                "To sweep it, build the optimizer inside jax.vmap."
            )
        self._check_range(label, value)

    def _check_range(self, label: str, value: Any) -> None:
        if isinstance(value, Tracer):
            return
        # Judge the value as it will be held: 1 - 1e-9 is 1 in float32.
        with np.errstate(over="ignore"):
            x = np.asarray(value).astype(dtype_of(value))
        demands = [
            (f"{words} {bound:g}", holds(x, bound))
            for words, bound, holds in (
                ("at least", self.at_least, np.greater_equal),
                ("above", self.above, np.greater),
                ("below", self.below, np.less),
                ("at most", self.at_most, np.less_equal),
            )
            if bound is not None
        ]
        if self.at_most != math.inf:
            demands.append(("finite", np.isfinite(x)))
        if self.integer:
            demands.append(("a whole number below 2**31", (np.floor(x) == x) & (abs(x) < 2**31)))
        for demand, met in demands:
            if not np.all(met):
                raise ValueError(f"{label} must be {demand}, but is {show(x)}.")

    def evaluate(self, label: str, value: Any, step: Count) -> Scalar | None:
        if not callable(value):
            return value
        result = jnp.asarray(value(step))
        if not _is_real(result) or result.shape not in ((), jnp.shape(step)):
            raise TypeError(
                f"The schedule for {label} must return a real scalar, "
                f"not {result.dtype} of shape {result.shape}."
            )
        return result.astype(jnp.int32 if self.integer else _float_dtype(result))


class Tunable(eqx.Module):
    """A module whose hyperparameters and options are checked on construction."""

    def __check_init__(self) -> None:
        for field in arguments(self):
            value, label = getattr(self, field.name), label_of(self, field.name)
            if "domain" in field.metadata:
                field.metadata["domain"].check(label, value)
            elif "size" in field.metadata and isinstance(value, int):
                field.metadata["size"].check(label, value)
            elif isinstance(field.type, str):
                continue  # a postponed annotation cannot be resolved from here
            elif not is_bearable(value, field.type):  # pyright: ignore[reportArgumentType]
                wanted = field.type.__name__ if isinstance(field.type, type) else field.type
                found = repr(value) if is_array(value) else show(value)
                raise TypeError(f"{label} must be {wanted}, not {found}.")
        self._check_together()

    def _check_together(self) -> None:
        """Check what no single field can, on construction and in `replace`."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._repr_items())})"

    def _repr_items(self) -> list[str]:
        return [f"{f.name}={show(getattr(self, f.name))}" for f in arguments(self)]

    def _canonical(self) -> Self:
        """Last changes before `init` casts NumPy's float64 to whatever JAX works in."""
        return self

    def _at(self, step: Count) -> Self:
        """A copy with every schedule evaluated."""
        return self._with(
            **{
                name: domain.evaluate(label_of(self, name), getattr(self, name), step)
                for name, domain in domains(self).items()
            }
        )

    def _with(self, **changes: Any) -> Self:
        """A copy with some fields changed, neither converted nor checked."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # Equinox makes a PyTree of each bound method, which flattens the whole
            # module. That is wanted for public methods only.
            if name.startswith("_"):
                return object.__getattribute__(self, name)
            return super().__getattribute__(name)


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


class FunctionSchedule(AbstractSchedule):
    """Holds a plain function outside the leaves, which must all be arrays."""

    function: Callable = eqx.field(static=True)

    def __call__(self, step: ArrayLike) -> Scalar:
        return self.function(step)

    def __repr__(self) -> str:
        return show(self.function)


def arguments(module: Any) -> Iterator[dataclasses.Field]:
    """The fields that a module's constructor sets."""
    return (field for field in dataclasses.fields(module) if field.init)


def domains(module: Any) -> dict[str, Domain]:
    """A module's hyperparameters."""
    fields = dataclasses.fields(module)
    return {f.name: f.metadata["domain"] for f in fields if "domain" in f.metadata}


def label_of(module: Any, field: str) -> str:
    return f"{type(module).__name__}'s {field}"


def show(value: Any) -> str:
    """A short form of a value, for reprs and messages."""
    if is_array(value):
        known = not isinstance(value, Tracer | jax.ShapeDtypeStruct)
        if known and value.shape == () and _is_real(value):
            return f"{float(value):.7g}"
        return f"{value.dtype}{list(value.shape)}"
    if type(value) is tuple:
        return f"({', '.join(map(show, value))}{',' * (len(value) == 1)})"
    return getattr(value, "__name__", None) or repr(value)


def _is_schedule(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_real(value: Any) -> bool:
    if is_array(value):
        return jnp.issubdtype(value.dtype, jnp.number) and not is_complex(value.dtype)
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _float_dtype(value: Array) -> Any:
    if jnp.issubdtype(value.dtype, jnp.floating):
        return working_dtype(value.dtype)
    return dtype_of(0.0)
