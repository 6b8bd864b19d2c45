"""The one place where the form of a computation is chosen for the platform that runs it."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from .jaxprs import equations_within

Result = TypeVar("Result")


def per_platform(*, cpu: Callable[[], Result], accelerator: Callable[[], Result]) -> Result:
    """The result of one of two forms of a computation, which must agree up to rounding.

    The choice is made when the program is lowered, so it is right for a step that is exported, or
    that runs on a CPU beside a GPU. Only the chosen form is compiled, but both are traced. Put any
    large computation that they share under `jax.jit`, so that it is traced once.
    """
    return lax.platform_dependent(cpu=cpu, default=accelerator)


def cpu_form(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The CPU's branch, if the equation came from `per_platform`.

    The branch takes the equation's inputs except the first, which is the index of the branch.
    """
    is_choice = equation.params.get("branches_platforms") == (("cpu",), None)
    return equation.params["branches"][0] if is_choice else None


def equations_on_accelerator(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation at any depth, except those that only a CPU runs."""

    def inner(equation: JaxprEqn) -> tuple[object, ...]:
        if cpu_form(equation) is None:
            return tuple(equation.params.values())
        return equation.params["branches"][1:]

    return equations_within(jaxpr, inner)
