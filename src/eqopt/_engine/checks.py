"""Refuse, at trace time, any tree that does not match what `init` saw."""

import functools
from typing import TYPE_CHECKING

import jax
from beartype import beartype
from jaxtyping import Array, Inexact, jaxtyped

from .._math import Named, dtype_of, is_array, is_inexact, show
from .._model.mismatch import complain, differences, same_kind
from .._model.paths import Flat, Structure
from .fields import domains, label_of, tracked_keys
from .stack import layout_of, parts

if TYPE_CHECKING:
    from .part import Part

_NEW_MODEL = (
    "Pass the model that init saw. If the model has changed, call "
    "template.init(model, carry=opt) to keep the state that still fits."
)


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


def check_params(part: "Part", params: Named) -> None:
    complain(
        f"The parameters are not those that {type(part).__name__}.init saw",
        differences(part._layout.params, params),
        _NEW_MODEL,
    )


def check_grads(part: "Part", grads: Named) -> None:
    layout = part._layout
    frozen = {name: param for name, param in layout.frozen.items() if name in grads}
    complain(
        "The gradients do not match the parameters",
        differences(layout.trainable | frozen, grads, same_kind),
        "Take the gradient of this same model, with eqx.filter_grad. A parameter "
        "that should have none must be named in init(model, frozen=...).",
    )


def check_state(outermost: "Part") -> None:
    for prefix, part in parts(outermost):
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


def check_tracked(part: "Part") -> None:
    for name in tracked_keys(part):
        value = vars(part)[name]
        if not name.startswith("_") and not (is_array(value) and value.shape == ()):
            raise TypeError(
                f"{label_of(part, name)} is a metric, so it must be a scalar once start has run, "
                f"not {show(value)}. For other state, begin its name with an underscore."
            )


def check_keys(part: "Part") -> None:
    """Slots share their keys in checkpoints with what the engine keeps for each parameter."""
    if any("remainder" in part._plan.specs[name] for name in part._remainder):
        raise TypeError(
            f"{type(part).__name__} has a slot named remainder, which is also the name of the low "
            "bits of half-precision weights. Rename the slot."
        )


def check_types(grads: Named, params: Named) -> None:
    """The contract as jaxtyping states it, once for each distinct shape."""
    for name in {(x.shape, grads[name].shape): name for name, x in params.items()}.values():
        _shapes_agree(grads[name], params[name])


@jaxtyped(typechecker=beartype)
def _shapes_agree(grad: Inexact[Array, "*shape"], param: Inexact[Array, "*shape"]) -> None:
    """Raises unless both are arrays of one shape."""


@functools.lru_cache(maxsize=256)
def _only_in(tree: Structure, other: Structure) -> tuple[int, ...]:
    return tuple(i for path, i in tree.positions.items() if path not in other.positions)
