"""Check, while a step is traced, that its arguments match what `init` saw."""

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
    """The flattened model, and its parameters by name, checked against what `init` saw."""
    layout = setup_of(component).layout
    model = Flat(params)
    named = layout.read(model)
    check_params(component, named)
    return model, named


def check_order(grads: Flat, params: Flat) -> None:
    """Detect `step(model, grads)`: a model may hold functions, where its gradient holds `None`."""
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
    """Check that each trainable parameter has a gradient. That of a frozen one is optional."""
    layout = setup_of(component).layout
    optional = {name: x for name, x in layout.untrained.items() if name in grads}
    raise_if_any(
        "The gradients do not match the parameters",
        differences(layout.trainable | optional, grads, same_kind),
        "Take the gradient of this same model, with eqx.filter_grad. A parameter "
        "that should have none must be named in init(model, frozen=...).",
    )


def check_state(outermost: Component) -> None:
    """Check that hyperparameters and counts are scalars, and slots are as `init` made them."""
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
                # For a compressed slot, check its codes.
                found[f"{slot}/{key}"] = getattr(buffer, "codes", buffer)
        raise_if_any(
            f"The state of {type(component).__name__} is not as init made it",
            [prefix + line for line in differences(expected, found)],
            "Do not cast, filter or reshape an optimizer. If it is a batch of "
            "optimizers, step it inside vmap.",
        )


def check_types(grads: Named, params: Named) -> None:
    """Check gradients against parameters with jaxtyping, once for each distinct pair of shapes."""
    examples = {(x.shape, grads[name].shape): name for name, x in params.items()}
    for name in examples.values():
        _shapes_agree(grads[name], params[name])


@jaxtyped(typechecker=beartype)
def _shapes_agree(grad: Inexact[Array, "*shape"], param: Inexact[Array, "*shape"]) -> None:
    """Raises unless both are arrays of one shape."""


@functools.lru_cache(maxsize=256)
def _only_in(tree: Structure, other: Structure) -> tuple[int, ...]:
    return tuple(i for path, i in tree.positions.items() if path not in other.positions)
