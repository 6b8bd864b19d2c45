"""The one walk over the parameters, on behalf of every rule, wrapper and transform."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._math import Count, Named, noise, working_dtype
from .._math.control import landmark
from .._math.types import State
from .._state.plan import by_slot
from .batches import apart, groups, together
from .formula import NAME, BrokenFormulaError, Call, Formula, run
from .leaf import NoSeedError, bare_copy, describe, seed_of
from .stack import ages, is_elementwise

if TYPE_CHECKING:
    from .part import Part


@dataclasses.dataclass
class Walk:
    """Calls a formula, an unbound method of `part`, for every parameter.

    Attributes:
        part: With its schedules already evaluated.
        formula: `(self, *inputs, state, leaf) -> (array, state)`.
        count: The number of the update, from 1.
        rates: Factors on the learning rate, for the parameters that have one.
        slots: The only slots that the formula takes, if not all.
        squares: Cut the first input to a size that can be squared.
        any_shape: The formula's array need not be like its first input.
    """

    part: Part
    formula: Formula
    count: Count
    rates: Named = dataclasses.field(default_factory=dict)
    slots: Collection[str] | None = None
    squares: bool = False
    any_shape: bool = False

    def __post_init__(self) -> None:
        self._ages = ages(self.part, self.count)
        self._bare = functools.cache(functools.partial(bare_copy, self.part))
        self._is_elementwise, self._is_random = is_elementwise(self.part), False
        self._run = _compiled(self.formula)

    def over(self, *inputs: Any) -> tuple[Named, State]:
        """The results, and the new state. An input is a dict by name, or is common to all."""
        results, new_state = {}, {}
        for names, keys in groups(self.part):
            join, split = (_stacked, _unstacked) if len(names) > len(keys) else (together, apart)
            arrays = [join([x[n] for n in names]) if _is_named(x) else x for x in inputs]
            mapped = tuple(map(_is_named, inputs)) if len(names) > 1 else None
            state = together([self._held(key) for key in keys])
            try:
                result, state = self._call(names, mapped, arrays, state)
            except NoSeedError:
                self._is_random = True
                result, state = self._call(names, mapped, arrays, state)
            results |= zip(names, split(result, len(names)), strict=True)
            new_state |= zip(keys, apart(state, len(keys)), strict=True)
        changed = by_slot(new_state)
        state = {slot: held | changed.get(slot, {}) for slot, held in self.part.state.items()}
        return self.part._layout.pick(results), state

    def _held(self, key: str) -> dict[str, Any]:
        plan = self.part._plan
        slots = plan.specs[plan.buffers[key][0]]
        return {s: self.part.state[s][key] for s in slots if self.slots is None or s in self.slots}

    def _call(self, names: tuple[str, ...], mapped: tuple | None, arrays: list, state: dict) -> Any:
        name, plan = names[0], self.part._plan
        specs = tuple((slot, plan.specs[name][slot]) for slot in state)
        seed = together([seed_of(self.part, n) for n in names]) if self._is_random else None
        salts = {
            slot: noise.salt(plan.storage.seed, self.count, f"{slot}/{name}")
            for slot, spec in specs
            if spec.held_as
        }
        part = self._bare(working_dtype(self.part._layout.trainable[name].dtype))
        leaf = describe(self.part, name, self._ages[name], seed)
        flags = self._is_elementwise, self.squares, self.slots is None, self.any_shape
        call = Call(specs, mapped, *flags)
        try:
            return self._run(call, part, arrays, state, leaf, self._rate(names), salts)
        except BrokenFormulaError as error:
            raise TypeError(str(error).replace(NAME, name)) from None

    def _rate(self, names: tuple[str, ...]) -> Any:
        if not any(name in self.rates for name in names):
            return None
        with jax.numpy_dtype_promotion("standard"):
            return together(jnp.broadcast_arrays(*(self.rates.get(n, 1.0) for n in names)))


_run = jax.jit(run, static_argnums=(0, 1))


def _compiled(formula: Formula) -> Callable[..., Any]:
    """Parameters that look alike share a trace. That of a local function ends with the walk."""
    if "<locals>" in getattr(formula, "__qualname__", "<locals>"):
        return jax.jit(functools.partial(run, formula), static_argnums=0)
    return functools.partial(_run, formula)


@landmark
def _stacked(rows: list[Array]) -> Array:
    """The arrays of a pack. The kernel reads and writes them where they are."""
    return together(rows)


@functools.partial(landmark, static_argnums=1)
def _unstacked(pack: Array, length: int) -> list[Array]:
    return apart(pack, length)


def _is_named(x: object) -> bool:
    return isinstance(x, Mapping)
