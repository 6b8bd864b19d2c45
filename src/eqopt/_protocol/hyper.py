"""Declare hyperparameters, and check that their values are in range."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike

from .._math import Count, Scalar, dtype_of, is_numeric, is_real, show, working_dtype
from .fields import arguments, comparable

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
    at_most: float | str | None = None,
    integer: bool = False,
    optional: bool = False,
    initial: bool = False,
) -> Any:
    """Declare a hyperparameter: a field that takes a number or a schedule.

    It is held as an array leaf, so it can be replaced without recompiling, swept with
    `vmap` and differentiated. A concrete value that is out of range is a `ValueError`.

    Args:
        default: Its value when none is given.
        at_least: An inclusive lower bound.
        above: An exclusive lower bound.
        below: An exclusive upper bound.
        at_most: An inclusive upper bound, or the name of another hyperparameter that serves as the
            bound. Values must be finite unless this is `inf`.
        integer: Take whole numbers only, and hold them as int32.
        optional: Take `None` too, as a default of `None` implies.
        initial: Declares that only `init` reads it, so that a later `replace` is an error.
    """
    optional = optional or default is None
    ceiling = None
    if isinstance(at_most, str):
        ceiling, at_most = at_most, None
    domain = Domain(at_least, above, below, at_most, integer, optional, initial)
    metadata = {"domain": domain, "ceiling": ceiling}
    return eqx.field(default=default, converter=domain.convert, metadata=metadata)


def required_hyper(**limits: Any) -> Any:
    """`hyper` without a default, in a form that makes a type checker demand the argument."""
    return hyper(**limits)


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
        if not is_real(value):
            return value  # `check` reports it, under the field's name
        if isinstance(value, jax.Array):
            if self.integer and not isinstance(value, Tracer):
                return self.convert(np.asarray(value))
            return value.astype(jnp.int32 if self.integer else _float_dtype(value))
        value = np.array(value, np.float64)
        whole = self.integer and np.all((np.floor(value) == value) & (abs(value) < 2**31))
        return value.astype(np.int32) if whole else value

    def check(self, label: str, value: Any, shape: tuple[int, ...] = ()) -> None:
        """Raise an error unless `value` is a schedule, or a number in range.

        `shape` is allowed besides a scalar, for a batch of optimizers.
        """
        if self.optional and value is None:
            return
        if _is_schedule(value):
            if hasattr(value, "_levels"):  # a plain function cannot say which values it takes
                for level in value._levels():
                    self._check_range(f"The schedule for {label}", level)
            return
        if not is_real(value):
            fix = " It must be a number, not text: use float()." if isinstance(value, str) else ""
            raise TypeError(f"{label} must be a real number or a schedule, not {value!r}.{fix}")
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
        demands = []
        for words, bound, holds in (
            ("at least", self.at_least, np.greater_equal),
            ("above", self.above, np.greater),
            ("below", self.below, np.less),
            ("at most", self.at_most, np.less_equal),
        ):
            if bound is not None:
                demands.append((f"{words} {bound:g}", holds(x, bound)))
        if self.at_most != math.inf:
            demands.append(("finite", np.isfinite(x)))
        if self.integer:
            demands.append(("a whole number below 2**31", (np.floor(x) == x) & (abs(x) < 2**31)))
        for demand, met in demands:
            if not np.all(met):
                raise ValueError(f"{label} must be {demand}, but is {show(x)}.")

    def clip(self, x: Array) -> Array:
        """The nearest value in range, for a hyperparameter that is being trained."""
        info = jnp.finfo(x.dtype)

        def inside(bound: float | None, side: int) -> float | None:
            """The nearest number that an exclusive bound allows."""
            if bound is None:
                return None
            gap = max(abs(bound) * float(info.eps), float(info.tiny))
            return bound - side * gap

        x = jnp.clip(x, self.at_least, self.at_most)
        return jnp.clip(x, inside(self.above, side=-1), inside(self.below, side=1))

    def evaluate(self, label: str, value: Any, step: Count) -> Scalar | None:
        """The hyperparameter's value at a step, whether it is a number or a schedule."""
        if not callable(value):
            return value
        result = jnp.asarray(value(step))
        if not is_real(result) or result.shape not in ((), jnp.shape(step)):
            raise TypeError(
                f"The schedule for {label} must return a real scalar, "
                f"not {result.dtype} of shape {result.shape}."
            )
        return result.astype(jnp.int32 if self.integer else _float_dtype(result))


class FunctionSchedule(eqx.Module):
    """A plain function as a schedule. It is static, because an optimizer's leaves are arrays."""

    function: Callable = eqx.field(static=True, converter=comparable)

    def __call__(self, step: ArrayLike) -> Scalar:
        return self.function(step)

    def __repr__(self) -> str:
        return show(self.function)


def domains(module: Any) -> dict[str, Domain]:
    """A module's hyperparameters, with the values that each may take."""
    fields = arguments(module)
    return {field.name: field.metadata["domain"] for field in fields if "domain" in field.metadata}


def _is_schedule(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _float_dtype(value: Array) -> Any:
    if jnp.issubdtype(value.dtype, jnp.floating):
        return working_dtype(value.dtype)
    return dtype_of(0.0)
