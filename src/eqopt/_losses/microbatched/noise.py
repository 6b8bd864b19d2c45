"""Refuse a loss that would draw the same noise for the examples of every micro-batch."""

from collections.abc import Callable

from jax.extend.core import Jaxpr, Var

from ..._math.jaxprs import jaxprs_in

_DRAWS = {"random_bits", "random_split"}


def check_noise(microbatch: Jaxpr, whole_batch: Callable[[], Jaxpr]) -> None:
    """Raise a `TypeError` if the loss draws noise for each example from a key that it closes over.

    Such noise shows by having another shape for the whole batch. Both jaxprs take the batch, its
    keys and its states as their inputs.
    """
    shapes = _shapes_of_fixed_noise(microbatch)
    if shapes and shapes != _shapes_of_fixed_noise(whole_batch()):
        raise TypeError(
            "The loss draws noise for each example from a key that it closes over, so every "
            "micro-batch would get the same noise. Pass the key as an argument after the model, "
            "and microbatched will split it."
        )


def _shapes_of_fixed_noise(jaxpr: Jaxpr, varying: set[Var] | None = None) -> list[tuple[int, ...]]:
    """The shape of each draw whose key depends on none of the `varying` inputs."""
    varying = set(jaxpr.invars) if varying is None else varying
    shapes = []
    for equation in jaxpr.eqns:
        flags = [isinstance(atom, Var) and atom in varying for atom in equation.invars]
        if equation.primitive.name in _DRAWS and not any(flags):
            shapes.append(getattr(equation.outvars[0].aval, "shape", ()))
        for inner in jaxprs_in(equation.params.values()):
            # The body of a jit, checkpoint, loop or branch takes the equation's last inputs.
            pairs = zip(reversed(inner.invars), reversed(flags), strict=False)
            shapes += _shapes_of_fixed_noise(inner, {var for var, varies in pairs if varies})
        if any(flags):
            varying.update(equation.outvars)
    return shapes
