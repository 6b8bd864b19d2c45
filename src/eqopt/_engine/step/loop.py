"""The one loop over the parameters, which every rule, wrapper and transform uses."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._math import Count, Named, working_dtype
from ..._math.platforms import per_platform
from ..._math.types import Buffers
from ..._protocol.component import Component, setup_of
from ..._protocol.context import Formula
from ..._protocol.fields import altered
from ..._protocol.hooks import promises
from ..._protocol.leaf import Leaf
from ..leaves import bare_copy, leaf_of, seed_of
from . import matrix_jobs
from .batches import Batch, batches_of, for_accelerator, stack, unstack
from .formula import (
    Arguments,
    Call,
    Returned,
    call_batched,
    call_compressed,
    call_formula,
    naming,
)
from .sparse import has_independent_rows


def for_each_parameter(
    component: Component,
    formula: Formula,
    inputs: tuple[Any, ...],
    count: Count,
    *,
    is_update: bool = False,
    rate_factors: Named | None = None,
    slots: Collection[str] | None = None,
) -> tuple[Named, Buffers]:
    """Call a formula for every parameter, and return its arrays by name and the new state.

    Args:
        component: The owner of the formula, with its schedules already evaluated.
        formula: An unbound method of the component.
        inputs: Each is a dict by name, or a value that all parameters share.
        count: The number of the update, from 1.
        is_update: Whether the formula is `step_leaf` or `update_leaf`. The trait `"squares"` and
            the hook `matrix_axes` apply only to those.
        rate_factors: Factors for the learning rate, for the parameters that have one.
        slots: The slots that the formula takes, by default all.
    """
    calls = _Calls(component, inputs, count, is_update, rate_factors or {}, slots)
    tasks = {batch: calls.prepare(batch) for batch in batches_of(component)}
    compiled = functools.cache(functools.partial(_compiled, formula))

    def run_calls(batches: list[Batch]) -> _Results:
        returned = {}
        for batch in batches:
            call, arguments = tasks.get(batch) or calls.prepare(batch)
            if call.stacked:
                run = compiled(call_batched)
            elif arguments.salts:
                run = compiled(call_compressed)
            else:
                run = compiled(call_formula)
            with naming(batch.names[0]):
                returned[batch] = run(call, arguments)
        return _taken_apart(returned)

    on_mesh = matrix_jobs.run_on_mesh(component, formula, tasks) if is_update else {}
    others = [batch for batch in tasks if batch not in on_mesh]
    merged = for_accelerator(component, others)
    if len(merged) == len(others):
        called = run_calls(others)
    else:
        called = per_platform(cpu=lambda: run_calls(others), accelerator=lambda: run_calls(merged))

    arrays = {}
    state = {slot: dict(buffers) for slot, buffers in component.state.items()}
    for results in (_taken_apart(on_mesh), called):
        arrays |= results.arrays
        for slot, buffers in results.changed_buffers.items():
            state[slot] |= buffers
    return setup_of(component).pick(arrays), state


class _Results(NamedTuple):
    """What some calls returned, in a form that does not depend on how they were batched."""

    arrays: Named
    changed_buffers: Buffers


def _taken_apart(returned: dict[Batch, Returned]) -> _Results:
    results = _Results({}, {})
    for batch, (array, changed_slots) in returned.items():
        results.arrays.update(zip(batch.names, batch.split(array), strict=True))
        for key, changed in zip(batch.keys, unstack(changed_slots, len(batch.keys)), strict=True):
            for slot, buffer in changed.items():
                results.changed_buffers.setdefault(slot, {})[key] = buffer
    return results


class _Calls:
    """Prepares the arguments of each call. Its own are those of `for_each_parameter`."""

    def __init__(
        self,
        component: Component,
        inputs: tuple[Any, ...],
        count: Count,
        is_update: bool,
        rate_factors: Named,
        slots: Collection[str] | None,
    ):
        self._component = component
        self._setup = setup_of(component)
        self._inputs = inputs
        self._count = count
        self._ages = self._setup.ages(count)  # less than `count` for parameters that joined late
        self._rate_factors = rate_factors
        self._slots = slots
        self._is_elementwise = promises(component, "elementwise")
        self._squares = is_update and "squares" in component.traits
        self._bare_copy = functools.cache(functools.partial(bare_copy, component))

    def prepare(self, batch: Batch) -> tuple[Call, Arguments]:
        first = batch.names[0]
        specs = self._setup.specs[first]
        state_type = self._component._state_type
        if self._slots is not None:
            specs = {slot: spec for slot, spec in specs.items() if slot in self._slots}
            state_type = None
        stacked = None
        if len(batch.names) > 1:
            stacked = tuple(isinstance(x, Mapping) for x in self._inputs)
        is_elementwise = self._is_elementwise or self._has_rates_by_row(first)
        call = Call(tuple(specs.items()), stacked, is_elementwise, self._squares, state_type)

        inputs = []
        for x in self._inputs:
            if isinstance(x, Mapping):
                inputs.append(batch.join([x[name] for name in batch.names]))
            else:
                inputs.append(x)
        buffers = self._component.state
        state = stack([{slot: buffers[slot][key] for slot in specs} for key in batch.keys])
        salts = {}
        for slot, spec in specs.items():
            if spec.codec:
                salts[slot] = self._setup.salt(self._count, f"{slot}/{first}")
        component = self._bare_copy(working_dtype(self._setup.trainable[first].dtype))
        leaf, factor = self._leaf(batch), self._rate_factor(batch)
        return call, Arguments(component, inputs, state, leaf, factor, salts)

    def _has_rates_by_row(self, name: str) -> bool:
        factor = self._rate_factors.get(name)
        if factor is None or factor.size == 1 or factor.size != len(factor):
            return False
        return has_independent_rows(self._component, name)

    def _leaf(self, batch: Batch) -> Leaf:
        first = batch.names[0]
        leaf = leaf_of(self._component, first, self._ages[first])
        if len(batch.names) == 1:
            return leaf
        seeds = [seed_of(self._component, name) for name in batch.names]
        return altered(leaf, seed=tuple(np.transpose(seeds)))

    def _rate_factor(self, batch: Batch) -> Array | None:
        if self._rate_factors.keys().isdisjoint(batch.names):
            return None
        factors = []
        for name in batch.names:
            factor = self._rate_factors.get(name, jnp.array(1.0))
            factors.append(self._setup.own_rows(name, factor))
        with jax.numpy_dtype_promotion("standard"):
            return stack(jnp.broadcast_arrays(*factors))


_JITTED = {
    function: jax.jit(function, static_argnums=(0, 1))
    for function in (call_formula, call_batched, call_compressed)
}


def _compiled(formula: Formula, function: Callable[..., Returned]) -> Callable[..., Returned]:
    """`function` for this formula, under jit."""
    # A local function may close over tracers, so its traces must not outlive this loop.
    if "<locals>" in getattr(formula, "__qualname__", "<locals>"):
        return jax.jit(functools.partial(function, formula), static_argnums=0)
    return functools.partial(_JITTED[function], formula)
