"""What a formula receives besides its arrays: a `Leaf`, and a stripped copy of its component."""

import functools
import hashlib
from typing import Any

import numpy as np

from .._math import cast, is_inexact_array, is_real, real_dtype
from .._model.axes import Axes, Role
from .._protocol.component import Component, setup_of
from .._protocol.fields import altered, arguments, is_labelled, is_selector, tracked_keys
from .._protocol.hooks import overrides
from .._protocol.hyper import domains
from .._protocol.leaf import Leaf
from .._protocol.nesting import is_component, nesting_fields
from .._protocol.settings import held_modules


def leaf_of(component: Component, name: str, count: Any = None) -> Leaf:
    """What the component's formulas are told about one parameter."""
    parameter = setup_of(component).trainable[name]
    selectors = selectors_picking(component, name)
    decays = "no_decay" not in selectors
    seed = seed_of(component, name)
    leaf = _leaf_like(parameter.role, parameter.axes, decays, selectors)
    return altered(leaf, count=count, seed=seed)


@functools.lru_cache(maxsize=1024)
def _leaf_like(role: Role, axes: Axes, decays: bool, selectors: tuple[str, ...]) -> Leaf:
    """Constructing a module is slow, so parameters that are alike share a Leaf to copy."""
    count: Any = None
    return Leaf(count, role, axes, decays, selectors=selectors)


def axes_behind_slots(component: Component, name: str) -> str | None:
    """Which axes of a parameter are inputs and outputs, if the meaning of its slots needs that."""
    if not overrides(component, "axes_of"):
        return None
    setup = setup_of(component)
    if all(spec.shape == setup.trainable[name].shape for spec in setup.specs[name].values()):
        return None  # slots like a momentum mean the same, whichever axes are the inputs
    axes = component.axes_of(leaf_of(component, name))
    return None if axes is None else str(axes)


def selectors_picking(component: Component, name: str) -> tuple[str, ...]:
    """The names of the component's selector fields that pick this parameter.

    `no_decay` also picks a parameter that gets no gradient, which decay would shrink to zero.
    """
    found = []
    for field in arguments(component):
        if is_selector(field) and not is_labelled(field):
            selection = getattr(component, field.name)
            if selection is not None and name in selection:
                found.append(field.name)
    if not setup_of(component).parameters[name].may_decay and "no_decay" not in found:
        found.append("no_decay")
    return tuple(found)


def seed_of(component: Component, name: str) -> tuple[np.uint32, np.uint32]:
    """Two 32-bit words that differ for each parameter, component and `Storage.seed`.

    As scalars they are literals in a jaxpr, so they cost nothing in a formula that draws no noise.
    """
    setup = setup_of(component)
    text = f"{setup.storage.seed}/{setup.stream}/{name}"
    first, second = np.frombuffer(hashlib.blake2b(text.encode(), digest_size=8).digest(), "<u4")
    return first, second


def bare_copy(component: Any, dtype: np.dtype) -> Any:
    """The component as a formula sees it: its hyperparameters and tracked fields, in `dtype`.

    Nothing in the copy depends on the model, so parameters that look alike share one trace.
    """
    kept = {field.name for field in arguments(component) if not is_selector(field)}
    kept |= tracked_keys(component).keys()
    kept -= {*nesting_fields(component), "_count"}

    fields: dict[str, Any] = dict.fromkeys(vars(component))
    fields |= {name: getattr(component, name) for name in kept}
    for name in (*domains(component), *tracked_keys(component)):
        if is_inexact_array(fields[name]) and is_real(fields[name]):
            fields[name] = cast(fields[name], real_dtype(dtype))
    for name, module in held_modules(component).items():
        if is_component(module):
            fields[name] = bare_copy(module, dtype)
    return altered(component, **fields)
