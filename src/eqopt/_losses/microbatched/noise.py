"""Refuse a loss that would draw the same noise for the examples of every micro-batch."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from ..._math.jaxprs import jaxprs_in, scan_inputs

_DRAWS = {"random_bits", "random_gamma", "random_split"}  # each takes its key first
_CALLS = {"jit", "remat2", "scan", "custom_jvp_call", "custom_vjp_call"}

Shape = tuple[int, ...]


class _Found(NamedTuple):
    shapes: list[Shape]  # of each draw whose key is the same in every micro-batch
    outputs_vary: list[bool]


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


def _shapes_of_fixed_noise(loss: Jaxpr) -> list[Shape]:
    return _search(loss, [True] * len(loss.invars)).shapes


def _search(jaxpr: Jaxpr, inputs_vary: list[bool]) -> _Found:
    """`inputs_vary` says which inputs differ between micro-batches."""
    # The body of a jit, checkpoint, loop or branch takes its equation's last inputs.
    pairs = zip(reversed(jaxpr.invars), reversed(inputs_vary), strict=False)
    varying = {var for var, varies in pairs if varies}

    def vary(atoms: Iterable[object]) -> list[bool]:
        return [isinstance(atom, Var) and atom in varying for atom in atoms]

    shapes = []
    for equation in jaxpr.eqns:
        found = _search_equation(equation, vary(equation.invars))
        shapes += found.shapes
        varying.update(itertools.compress(equation.outvars, found.outputs_vary))
    return _Found(shapes, vary(jaxpr.outvars))


def _search_equation(equation: JaxprEqn, inputs_vary: list[bool]) -> _Found:
    name, outputs = equation.primitive.name, equation.outvars
    all_alike = [any(inputs_vary)] * len(outputs)
    if name in _DRAWS:
        key_varies = inputs_vary[0]
        return _Found([] if key_varies else [getattr(outputs[0].aval, "shape", ())], all_alike)

    bodies = [_search(body, inputs_vary) for body in jaxprs_in(equation.params.values())]
    shapes = [shape for body in bodies for shape in body.shapes]
    if name == "scan" and shapes and _draws_anew_in_each_iteration(equation, inputs_vary, shapes):
        shapes.append((equation.params["length"],))
    # A function may be given both the key and the batch, and return a key that is still fixed.
    if name in _CALLS:
        return _Found(shapes, bodies[0].outputs_vary)
    return _Found(shapes, all_alike)


def _draws_anew_in_each_iteration(
    scan: JaxprEqn, inputs_vary: list[bool], shapes: list[Shape]
) -> bool:
    """Whether any of the scan's fixed draws has a key that comes from its carry or its slices."""
    constants, carry, slices = scan_inputs(scan.params, inputs_vary)
    (body,) = jaxprs_in(scan.params.values())
    return _search(body, constants + [True] * len(carry + slices)).shapes != shapes
