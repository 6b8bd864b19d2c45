"""Update only those rows of a table that the loss looked up.

The rows and their slots are gathered, the ordinary update runs on those small arrays, and the
results are scattered back.
"""

import math
from collections.abc import Callable, Mapping

import jax
from jaxtyping import Array

from ..._math import Named, is_compiling, is_half
from ..._math.row_gradients import Rows
from ..._model.axes import Role
from ..._model.parameter import Parameter, Source
from ..._protocol.component import AnyComponent, Component, setup_of, with_setup
from ..._protocol.fields import altered
from ..._protocol.nesting import components, map_components
from ..leaves import leaf_of
from ..sharding import Update
from .inputs import Inputs

_SMALLEST_TABLE = 4096  # entries. Below this, finding the rows costs more than it saves


def tables_to_update_by_row(optimizer: Component, params: Named) -> list[str]:
    """The parameters that could get a sparse update, if the loss only looks up their rows."""
    setup = setup_of(optimizer)
    if not _declares(optimizer) or setup.placement is not None:
        return []
    names = [name for name in setup.trainable if _looks_like_a_table(setup.trainable[name])]
    # Finding the rows traces the loss. Outside jit that could fail, since it may branch on values.
    if not names or not is_compiling():
        return []
    return [name for name in names if _stack_can_take_rows(optimizer, name, params[name])]


def _looks_like_a_table(parameter: Parameter) -> bool:
    is_other_layer = parameter.source is Source.LAYER and parameter.role is not Role.EMBEDDING
    return not is_other_layer and math.prod(parameter.shape) >= _SMALLEST_TABLE


def _stack_can_take_rows(optimizer: Component, name: str, table: Array) -> bool:
    # The random number that rounds an entry depends on the entry's position.
    if is_half(table.dtype) and setup_of(optimizer).storage.rounding == "stochastic":
        return False
    if not jax.typeof(table).sharding.mesh.empty:
        return False
    return all(_can_take_rows(component, name) for _, component in components(optimizer))


def _declares(component: Component) -> bool:
    return "skips_zero_rows" in vars(type(component))


def has_independent_rows(component: Component, name: str) -> bool:
    """Whether the component's own class promises `skips_zero_rows` for this parameter."""
    if not _declares(component):
        return False
    return component.skips_zero_rows(leaf_of(component, name, component.count))


def _can_take_rows(component: Component, name: str) -> bool:
    setup = setup_of(component)
    if name not in setup.trainable:
        return True
    is_packed = name not in setup.plan.buffers
    is_batched = math.prod(setup.trainable[name].shape) <= component.batch_limit
    if is_packed or is_batched:
        return False
    for spec in setup.specs[name].values():
        if spec.codec or spec.from_weights or spec.axes[:1] != (0,):
            return False
    return has_independent_rows(component, name)


def on_rows(update: Update, rows: Mapping[str, Rows]) -> Update:
    """`update`, run on these rows of some parameters, and on the whole of the others."""
    indices = {name: rows[name].indices for name in rows}

    def gather(name: str, table: Array) -> Array:
        # An index that is only padding gets a copy of the last row, which `scatter` drops.
        return table.at[indices[name]].get(mode="clip", indices_are_sorted=True)

    def scatter(name: str, new: Array, table: Array) -> Array:
        return table.at[indices[name]].set(new, mode="drop", indices_are_sorted=True)

    def update_rows(
        inputs: Inputs, carry: tuple[Named, AnyComponent]
    ) -> tuple[Named, AnyComponent]:
        params, optimizer = carry
        originals = dict(components(optimizer))

        def gathered(_: str, component: Component) -> Component:
            return with_setup(_map_tables(gather, rows, component), rows=indices)

        def scattered(prefix: str, component: Component) -> Component:
            return with_setup(_map_tables(scatter, rows, component, originals[prefix]), rows={})

        grads = inputs.grads | {name: rows[name].values for name in rows}
        small = _map_named(gather, rows, params), map_components(optimizer, gathered)
        new, optimizer = update(inputs._replace(grads=grads), small)
        return _map_named(scatter, rows, new, params), map_components(optimizer, scattered)

    return update_rows


def _map_tables(
    function: Callable[..., Array], tables: Mapping, component: AnyComponent, *others: Component
) -> AnyComponent:
    """Apply `function` to every array that a component holds for one of the tables."""
    state = {}
    for slot, buffers in component.state.items():
        state[slot] = _map_named(function, tables, buffers, *(x.state[slot] for x in others))
    remainders = [setup_of(x).remainders for x in (component, *others)]
    component = with_setup(component, remainders=_map_named(function, tables, *remainders))
    return altered(component, state=state)


def _map_named(function: Callable[..., Array], tables: Mapping, named: dict, *others: dict) -> dict:
    mapped = dict(named)
    for name in tables:
        if name in named:
            mapped[name] = function(name, named[name], *(other[name] for other in others))
    return mapped
