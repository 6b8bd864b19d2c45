"""Fill the slots that copy the weights at the first update, rather than at `init`.

A user can therefore load pretrained weights between the two.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from ..._math import Named, Slots
from ..._protocol.component import AnyComponent, Component, setup_of
from ..._protocol.fields import altered
from ..._protocol.leaf import Leaf
from ..._protocol.nesting import map_components
from ..._protocol.settings import scheduled
from .loop import for_each_parameter


def with_current_copies(outermost: AnyComponent, params: Named) -> AnyComponent:
    """The stack, with such slots computed from `params` wherever no update has been made yet."""

    def refresh(prefix: str, component: Component) -> Component:
        slots = setup_of(component).plan.slots_from_weights
        if not slots:
            return component
        now = scheduled(component, jnp.zeros((), jnp.int32))
        _, state = for_each_parameter(now, _restart_if_new, (params,), component.count, slots=slots)
        return altered(component, state=state)

    return map_components(outermost, refresh)


def _restart_if_new(component: Any, param: Array, state: Slots, leaf: Leaf) -> tuple[Array, Slots]:
    fresh = component.init_leaf(param, altered(leaf, count=jnp.zeros((), jnp.int32)))
    new_state = {}
    for slot, old in state.items():
        is_new = leaf.count == 0  # with an entry for each row, after `Carry(rows=)`
        if old.shape != param.shape:
            is_new = jnp.all(is_new)
        new_state[slot] = jnp.where(is_new, jnp.asarray(fresh[slot], old.dtype), old)
    return param, new_state
