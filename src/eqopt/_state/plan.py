"""How one part's per-parameter state is laid out in buffers.

A buffer holds one slot of one parameter, perhaps compressed, or with `pack=True` that
slot of several small parameters, stacked. Nothing outside this file needs to know which.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._math import cast, is_traced
from .._math.control import landmark
from .._math.numerics import LARGEST_SMALL
from .._math.quantize import Quantized, dequantize, quantize
from .._math.rounding import round_stochastically
from .._math.types import State
from .placement import AxisMap, Placement
from .storage import Storage

Held: TypeAlias = Array | Quantized

SMALLEST_COMPRESSED = 4096


class Spec(NamedTuple):
    """One slot of one parameter, as a rule sees it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    held_as: str | None = None
    axes: AxisMap = ()
    from_weights: bool = False  # it starts from the values of its parameter


@dataclasses.dataclass(frozen=True)
class Plan:
    specs: dict[str, dict[str, Spec]]  # by name, then by slot
    kinds: dict[str, Hashable]  # parameters of one kind look alike to a rule
    pack: bool
    storage: Storage
    stream: str  # tells this part's random numbers from those of the others in its stack
    placement: Placement | None = None
    # Parameters that joined after the start, and with which others. Each such cohort
    # shares one counter; a counter per parameter would slow every step.
    cohorts: dict[str, int] = dataclasses.field(default_factory=dict)

    def __hash__(self) -> int:
        return len(self.specs)

    @functools.cached_property
    def buffers(self) -> dict[str, tuple[str, ...]]:
        """The keys under each slot of `state`, with the parameters that each holds."""
        packable = [name for name in self.specs if self.pack and self._is_small(name)]
        packs = [names for names in self.alike(packable) if len(names) > 1]
        packed = {name for names in packs for name in names}
        singles = {name: (name,) for name in self.specs if name not in packed}
        return singles | {f"{names[0]} and {len(names) - 1} more": names for names in packs}

    @functools.cached_property
    def from_weights(self) -> frozenset[str]:
        slots = (item for specs in self.specs.values() for item in specs.items())
        return frozenset(slot for slot, spec in slots if spec.from_weights)

    def alike(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        """Group the parameters that one `vmap` of a rule can update together."""
        groups: dict[Hashable, list[str]] = {}
        for name in names:
            groups.setdefault((self.kinds[name], self.cohorts.get(name)), []).append(name)
        return list(map(tuple, groups.values()))

    def expected(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of every buffer, by `slot/key`."""
        return {
            f"{slot}/{key}": jax.ShapeDtypeStruct(
                (len(names),) * (len(names) > 1) + spec.shape,
                jnp.dtype(spec.held_as) if spec.held_as else spec.dtype,
            )
            for key, names in self.buffers.items()
            for slot, spec in self.specs[names[0]].items()
        }

    def unpacked(self, state: State) -> dict[str, dict[str, Held]]:
        """By name and then by slot, still compressed."""
        found: dict[str, dict[str, Held]] = {name: {} for name in self.specs}
        for key, names in self.buffers.items():
            for slot, spec in self.specs[names[0]].items():
                held = state[slot][key]
                rows = [held] if len(names) == 1 else _rows(held, _pack_axis(spec))
                for name, row in zip(names, rows, strict=True):
                    found[name][slot] = row
        return found

    def packed(self, by_name: dict[str, dict[str, Held]]) -> State:
        """Undo `unpacked`."""

        def buffer(names: tuple[str, ...], slot: str, spec: Spec) -> Held:
            rows = [by_name[name][slot] for name in names]
            return rows[0] if len(rows) == 1 else _stacked(rows, _pack_axis(spec))

        return by_slot(
            {
                key: {s: buffer(names, s, spec) for s, spec in self.specs[names[0]].items()}
                for key, names in self.buffers.items()
            }
        )

    def _is_small(self, name: str) -> bool:
        specs = self.specs[name].values()
        small = all(math.prod(s.shape) <= LARGEST_SMALL and not s.held_as for s in specs)
        return small and bool(specs)


def encode(value: Array, spec: Spec, salt: Array | None = None) -> Held:
    """Compress a slot as its spec asks: stochastically, if there is a salt."""
    if spec.held_as == "int8":
        return _quantized(value, salt)
    if spec.held_as == "bfloat16" and salt is not None:
        return round_stochastically(value, jnp.bfloat16, salt)
    return cast(value, spec.held_as or spec.dtype)


def decode(held: Held, spec: Spec) -> Array:
    return cast(_dequantized(held) if isinstance(held, Quantized) else held, spec.dtype)


def recode(held: Held, spec: Spec) -> Held:
    """A slot from another optimizer or a file, held as `spec` asks."""
    if isinstance(held, Quantized) and spec.held_as == "int8":
        return Quantized(held.codes, held.scales.astype(spec.dtype))
    return encode(decode(held, spec), spec)


def by_slot(by_key: dict[str, dict[str, Any]]) -> State:
    state: State = {}
    for key, slots in by_key.items():
        for slot, held in slots.items():
            state.setdefault(slot, {})[key] = held
    return state


@landmark
def _quantized(value: Array, salt: Array | None) -> Quantized:
    return quantize(value, salt)


@landmark
def _dequantized(held: Quantized) -> Array:
    return dequantize(held)


def _pack_axis(spec: Spec) -> int:
    """Counted from the end, since a batch of optimizers has further axes in front."""
    return -len(spec.shape) - 1


def _stacked(rows: list[Any], axis: int) -> Any:
    stack = functools.partial(jnp.stack, axis=axis)
    if isinstance(first := rows[0], jax.ShapeDtypeStruct):
        return jax.eval_shape(stack, rows)
    if is_traced(rows) or not isinstance(first.dtype, np.dtype) or getattr(first, "committed", 0):
        return stack(rows)
    return jax.device_put(np.stack(rows, axis))  # XLA is slow to compile a stack of many


def _rows(x: Any, axis: int) -> Any:
    unstack = functools.partial(jnp.unstack, axis=axis)
    return jax.eval_shape(unstack, x) if isinstance(x, jax.ShapeDtypeStruct) else unstack(x)
