"""Ask a traced function which of its inputs it uses."""

from collections.abc import Iterable

from jax.extend.core import Jaxpr, Var


def outputs_depending_on(jaxpr: Jaxpr, inputs: Iterable[Var]) -> list[bool]:
    """For each output, whether it is computed from the values of any of `inputs`."""
    reached = set(inputs)

    def is_reached(atom: object) -> bool:
        return isinstance(atom, Var) and atom in reached  # a literal cannot be hashed

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return [is_reached(output) for output in jaxpr.outvars]
