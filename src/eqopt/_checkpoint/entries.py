"""An optimizer's arrays under flat keys: the view behind `state_dict` and checkpoints.

A key is the prefix of a component (`inner/`), and then a hyperparameter, a tracked field, or a slot
with a parameter's name. These keys are part of the checkpoint format.
"""

import math
from typing import Any

import jax
from jaxtyping import Array

from .._model.paths import dotted
from .._protocol.component import Component, setup_of
from .._protocol.fields import tracked_keys
from .._protocol.nesting import components, settings_of
from .._state.codecs import Held
from .._state.plan import decode

TEMPLATE = "last_template"
"""Under this name a state of `to_optax` keeps the hyperparameters of its transformation."""


def state_dict_of(outermost: Component) -> dict[str, Array]:
    """All arrays, decompressed. Empty ones are left out, since Orbax refuses them."""
    found: dict[str, Any] = entries(outermost, decoded=True)
    return {key: x for key, x in found.items() if math.prod(x.shape)}


def entries(outermost: Component, *, decoded: bool = False) -> dict[str, Held]:
    """All arrays. Compressed slots stay compressed, unless `decoded`."""
    found = {}
    for prefix, component in components(outermost):
        found |= {prefix + key: x for key, x in _own_entries(component, decoded).items()}
    return found


def setting_entries(outermost: Component) -> dict[str, Any]:
    """Only the hyperparameters, and the other arrays that a constructor took."""
    found = {}
    for prefix, component in components(outermost):
        found |= {prefix + key: x for key, x in flat(component, _setting_fields(component)).items()}
    return found | settings_in_state(outermost)


def settings_in_state(outermost: Component) -> dict[str, Any]:
    """The hyperparameters that components keep in their tracked fields."""
    found = {}
    for prefix, component in components(outermost):
        own = flat(component, component._settings_in_state())
        found |= {prefix + key: x for key, x in own.items()}
    return found


def fixed_fields(component: Component) -> dict[str, Any]:
    """The arrays of one component that belong to no parameter, by field."""
    tracked = {name: getattr(component, name) for name in tracked_keys(component)}
    return _setting_fields(component) | tracked


def template_entries(component: Component) -> dict[str, Any]:
    """The hyperparameters that one component of a `to_optax` state remembers, by key."""
    return flat(component, {TEMPLATE: setup_of(component).template_values})


def flat(component: Component, fields: dict[str, Any]) -> dict[str, Any]:
    """The leaves of some of a component's fields, by key."""
    return {key_of(component, path): x for path, x in jax.tree.leaves_with_path(fields)}


def key_of(component: Component, path: Any) -> str:
    """The key of the leaf at a path that starts with the name of a field."""
    field: str = path[0].key
    return tracked_keys(component).get(field, field.lstrip("_")) + dotted(path).removeprefix(field)


def _setting_fields(component: Component) -> dict[str, Any]:
    return settings_of(component) | {TEMPLATE: setup_of(component).template_values}


def _own_entries(component: Component, decoded: bool) -> dict[str, Held]:
    setup = setup_of(component)
    found = flat(component, fixed_fields(component))
    for name, remainder in setup.remainders.items():
        found[f"remainder/{name}"] = remainder
    for name, slots in setup.plan.unpacked(component.state).items():
        for slot, held in slots.items():
            found[f"{slot}/{name}"] = decode(held, setup.specs[name][slot]) if decoded else held
    for name, cohort in setup.plan.cohorts.items():
        found[f"joined/{cohort}/{name}"] = setup.joined[cohort]
    return found
