"""Search a jaxpr: list its equations, and find which outputs depend on which inputs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

Item = TypeVar("Item")


def outputs_depending_on(jaxpr: Jaxpr, inputs: Iterable[Var]) -> list[bool]:
    """For each output, whether it is computed from the values of any of `inputs`."""
    reached = set(inputs)

    def is_reached(atom: object) -> bool:
        return isinstance(atom, Var) and atom in reached  # a literal cannot be hashed

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return [is_reached(output) for output in jaxpr.outvars]


def equations_within(
    jaxpr: Jaxpr, inner: Callable[[JaxprEqn], Iterable[object]] = lambda x: x.params.values()
) -> Iterator[JaxprEqn]:
    """Every equation at any depth. A function that is called many times is visited once.

    `inner` gives those parameters of an equation whose jaxprs are to be visited.
    """
    pending = [jaxpr]
    seen: set[int] = set()
    while pending:
        found = pending.pop()
        if id(found) not in seen:
            seen.add(id(found))
            for equation in found.eqns:
                yield equation
                pending += jaxprs_in(inner(equation))


def jaxprs_in(parameters: Iterable[object]) -> Iterator[Jaxpr]:
    """The jaxprs among the parameters of an equation, such as a loop's body or the branches."""
    for parameter in parameters:
        if isinstance(parameter, Jaxpr):
            yield parameter
        elif isinstance(parameter, ClosedJaxpr):
            yield parameter.jaxpr
        elif isinstance(parameter, tuple):
            yield from jaxprs_in(parameter)


def scan_inputs(params: dict[str, Any], inputs: list[Item]) -> tuple[list[Item], ...]:
    """A scan's inputs as its constants, its carry, and the arrays that it goes through."""
    if "ft_in" in params:  # newer JAX
        constants, carry, _ = map(len, params["ft_in"].unpack())
    else:
        constants, carry = params["num_consts"], params["num_carry"]
    return inputs[:constants], inputs[constants : constants + carry], inputs[constants + carry :]
