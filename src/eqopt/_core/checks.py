"""Refuse, at trace time, any tree that does not match what `init` saw."""

import functools
import itertools

import jax
from beartype import beartype
from jaxtyping import Array, Inexact, PyTree, jaxtyped

from .annotations import Named
from .arrays import dtype_of, is_array, is_inexact
from .hyper import domains
from .layout import Layout
from .mismatch import complain, differences, same_kind
from .part import Part
from .paths import Flat, Structure

_NEW_MODEL = (
    "Pass the model that init saw. If the model has changed, call "
    "template.init(model, carry=opt) to keep the state that still fits."
)
_CHUNK = 128  # jaxtyping's time is quadratic in the leaves of one call


def layout_of(part: Part) -> Layout:
    if part._layout is None:
        raise TypeError(
            f"This {type(part).__name__} has no state yet. init returns a new one and "
            "changes nothing in place: opt = opt.init(model)."
        )
    return part._layout


def check_order(grads: Flat, params: Flat) -> None:
    """Gradients hold None where a model holds anything else, which gives a swap away."""
    if strays := _only_in(grads.structure, params.structure):
        complain(
            "The gradients hold leaves that the parameters lack",
            [
                f"{grads.structure.sites[i].name}: found {type(grads.leaves[i]).__name__}"
                for i in strays
                if not is_inexact(grads.leaves[i])
            ],
            "Are the arguments swapped? The order is (grads, params).",
        )


def check_params(part: Part, params: Named) -> None:
    complain(
        f"The parameters are not those that {type(part).__name__}.init saw",
        differences(part._layout.params, params),
        _NEW_MODEL,
    )


def check_grads(part: Part, grads: Named) -> None:
    layout = part._layout
    frozen = {name: param for name, param in layout.frozen.items() if name in grads}
    complain(
        "The gradients do not match the parameters",
        differences(layout.trainable | frozen, grads, same_kind),
        "Take the gradient of this same model, with eqx.filter_grad. A parameter "
        "that should have none must be named in init(model, frozen=...).",
    )


def check_state(outermost: Part) -> None:
    for prefix, part in outermost._walk():
        layout_of(part)
        scalars = {name: getattr(part, name) for name in (*domains(part), "count")}
        found = {name: x for name, x in scalars.items() if is_array(x)}
        expected = {name: jax.ShapeDtypeStruct((), dtype_of(x)) for name, x in found.items()}
        expected |= part._plan.expected()
        for slot, held in part.state.items():
            # A compressed slot is told apart by its codes.
            found |= {f"{slot}/{key}": getattr(x, "codes", x) for key, x in held.items()}
        complain(
            f"The state of {type(part).__name__} is not as init made it",
            (prefix + line for line in differences(expected, found)),
            "Do not cast, filter or reshape an optimizer. If it is a batch of "
            "optimizers, step it inside vmap.",
        )


def check_types(part: Part, grads: Named, params: Named) -> None:
    """The contract as jaxtyping states it. It cannot see dtypes, nor run under `-O`."""
    names = iter(part._layout.trainable)
    while chunk := list(itertools.islice(names, _CHUNK)):
        _shapes_agree({n: grads[n] for n in chunk}, {n: params[n] for n in chunk})


_SameShapes = PyTree[Inexact[Array, "?*shape"], "T"]  # pyright: ignore[reportUndefinedVariable]


@jaxtyped(typechecker=beartype)
def _shapes_agree(grads: _SameShapes, params: _SameShapes) -> None:
    """Raises unless both have one structure, and equal shapes leaf by leaf."""


@functools.lru_cache(maxsize=256)
def _only_in(tree: Structure, other: Structure) -> tuple[int, ...]:
    return tuple(i for path, i in tree.positions.items() if path not in other.positions)
