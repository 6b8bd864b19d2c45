"""Refuse, at trace time, any tree that does not match what `init` saw."""

import functools

import jax
from beartype import beartype
from jaxtyping import Array, Inexact, jaxtyped

from .._math import Named, dtype_of, is_array, is_inexact, raise_if_any
from .._model.mismatch import differences, same_kind
from .._model.paths import Flat, Structure
from .._protocol.component import Component, setup_of
from .._protocol.hyper import domains
from .._protocol.nesting import components


def read_model(component: Component, params: object) -> tuple[Flat, Named]:
    """A model taken apart, and its parameters by name, checked against what `init` saw."""
    layout = setup_of(component).layout
    model = Flat(params)
    named = layout.read(model)
    check_params(component, named)
    return model, named


def check_order(grads: Flat, params: Flat) -> None:
    """Gradients hold None where a model holds a function, which gives swapped arguments away."""
    strays = []
    for position in _only_in(grads.structure, params.structure):
        leaf = grads.leaves[position]
        if not is_inexact(leaf):
            strays.append(f"{grads.structure.sites[position].name}: found {type(leaf).__name__}")
    raise_if_any(
        "The gradients hold leaves that the parameters lack",
        strays,
        "Are the arguments swapped? The order is (grads, params).",
    )


def check_params(component: Component, params: Named) -> None:
    raise_if_any(
        f"The parameters are not those that {type(component).__name__}.init saw",
        differences(setup_of(component).parameters, params),
        "Pass the model that init saw. If the model has changed, call "
        "template.init(model, carry=opt) to keep the state that still fits.",
    )


def check_grads(component: Component, grads: Named) -> None:
    """Each trainable parameter needs a gradient. A frozen one may have one, which must fit."""
    layout = setup_of(component).layout
    optional = {name: x for name, x in layout.untrained.items() if name in grads}
    raise_if_any(
        "The gradients do not match the parameters",
        differences(layout.trainable | optional, grads, same_kind),
        "Take the gradient of this same model, with eqx.filter_grad. A parameter "
        "that should have none must be named in init(model, frozen=...).",
    )


def check_state(outermost: Component) -> None:
    """Hyperparameters and counts must still be scalars, and slots as `init` made them."""
    for prefix, component in components(outermost):
        expected, found = {}, {}
        plan = setup_of(component).plan
        for name in (*domains(component), "count"):
            value = getattr(component, name)
            if is_array(value):
                expected[name] = jax.ShapeDtypeStruct((), dtype_of(value))
                found[name] = value
        expected |= plan.expected()
        for slot, buffers in component.state.items():
            for key, buffer in buffers.items():
                # A codec's instance is told by its codes.
                found[f"{slot}/{key}"] = getattr(buffer, "codes", buffer)
        raise_if_any(
            f"The state of {type(component).__name__} is not as init made it",
            [prefix + line for line in differences(expected, found)],
            "Do not cast, filter or reshape an optimizer. If it is a batch of "
            "optimizers, step it inside vmap.",
        )


def check_types(grads: Named, params: Named) -> None:
    """The contract as jaxtyping states it, once for each distinct pair of shapes."""
    examples = {(x.shape, grads[name].shape): name for name, x in params.items()}
    for name in examples.values():
        _shapes_agree(grads[name], params[name])


@jaxtyped(typechecker=beartype)
def _shapes_agree(grad: Inexact[Array, "*shape"], param: Inexact[Array, "*shape"]) -> None:
    """Raises unless both are arrays of one shape."""


@functools.lru_cache(maxsize=256)
def _only_in(tree: Structure, other: Structure) -> tuple[int, ...]:
    return tuple(i for path, i in tree.positions.items() if path not in other.positions)
