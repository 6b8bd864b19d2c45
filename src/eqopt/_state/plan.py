"""How one optimizer's per-parameter state is laid out in buffers.

A buffer holds one slot of one parameter, perhaps compressed. With `pack=True` it may hold that
slot of several small parameters, stacked. `Plan.unpacked` hides the difference.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._math import cast, is_inexact, is_traced
from .._math.numerics import LARGEST_SMALL
from .._math.types import Buffers
from .codecs import CODECS, Codec, Held

AxisMap: TypeAlias = tuple[int | None, ...]
"""For each axis of a slot, the axis of the parameter that it runs along."""

SMALLEST_COMPRESSED = 4096


class Spec(NamedTuple):
    """A description of one slot of one parameter.

    Attributes:
        shape: Its shape.
        dtype: Its dtype as a rule sees it.
        codec: The name of the codec that compresses it, if one does.
        axes: For each of its axes, the axis of the parameter that it runs along.
        from_weights: Whether its initial value depends on the values of its parameter.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    codec: str | None = None
    axes: AxisMap = ()
    from_weights: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The slots of one optimizer. This is static data, which jit compares on each call.

    Attributes:
        specs: The slots, by parameter and then by slot name.
        kinds: A key for each parameter, which is equal for those that look alike to a rule.
        pack: Whether small parameters of one kind share buffers.
        cohorts: For each parameter that joined the run late, the number of its cohort. A cohort is
            the parameters that joined together. They share one counter, since a counter for each
            would slow every step.
    """

    specs: dict[str, dict[str, Spec]] = dataclasses.field(default_factory=dict)
    kinds: dict[str, Hashable] = dataclasses.field(default_factory=dict)
    pack: bool = False
    cohorts: dict[str, int] = dataclasses.field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Plan) and self._facts() == other._facts())

    def __hash__(self) -> int:
        return len(self.specs)

    @functools.cached_property
    def buffers(self) -> dict[str, tuple[str, ...]]:
        """The keys under each slot of `state`, with the parameters that each holds."""
        packs = {}
        if self.pack:
            for names in self.alike(filter(self._is_small, self.specs)):
                if len(names) > 1:
                    packs[f"{names[0]} and {len(names) - 1} more"] = names
        packed = {name for names in packs.values() for name in names}
        singles = {name: (name,) for name in self.specs if name not in packed}
        return singles | packs

    @functools.cached_property
    def slots_from_weights(self) -> frozenset[str]:
        """The slots that start as a function of the weights, such as a copy of them."""
        found = set()
        for specs in self.specs.values():
            found.update(slot for slot, spec in specs.items() if spec.from_weights)
        return frozenset(found)

    def alike(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        """Group the parameters that one `vmap` of a rule can update together."""
        groups = collections.defaultdict(list)
        for name in names:
            groups[self.kinds[name], self.cohorts.get(name)].append(name)
        return [tuple(group) for group in groups.values()]

    def expected(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of every buffer, by `slot/key`."""
        found = {}
        for key, names in self.buffers.items():
            for slot, spec in self.specs[names[0]].items():
                shape = spec.shape if len(names) == 1 else (len(names), *spec.shape)
                found[f"{slot}/{key}"] = _outline(shape, spec.dtype, spec.codec)
        return found

    def unpacked(self, state: Buffers) -> dict[str, dict[str, Held]]:
        """The slots by parameter and then by slot, still compressed."""
        found: dict[str, dict[str, Held]] = {name: {} for name in self.specs}
        for key, names in self.buffers.items():
            for slot, spec in self.specs[names[0]].items():
                buffer = state[slot][key]
                rows = [buffer] if len(names) == 1 else _unstack(buffer, _pack_axis(spec))
                for name, row in zip(names, rows, strict=True):
                    found[name][slot] = row
        return found

    def packed(self, by_name: dict[str, dict[str, Held]]) -> Buffers:
        """Undo `unpacked`."""
        state: Buffers = {}
        for key, names in self.buffers.items():
            for slot, spec in self.specs[names[0]].items():
                rows = [by_name[name][slot] for name in names]
                buffer = rows[0] if len(names) == 1 else _stack(rows, _pack_axis(spec))
                state.setdefault(slot, {})[key] = buffer
        return state

    def _is_small(self, name: str) -> bool:
        specs = self.specs[name].values()
        if not specs or any(spec.codec for spec in specs):
            return False
        return all(math.prod(spec.shape) <= LARGEST_SMALL for spec in specs)

    def _facts(self) -> tuple:
        # Dicts compare equal in any order, but the order decides how state is packed.
        return list(self.specs.items()), self.kinds, self.pack, self.cohorts


def encode(value: Array, spec: Spec, salt: Array | None = None) -> Held:
    """Convert a slot to the form that it is stored in. With a salt, rounding is stochastic."""
    value = cast(value, spec.dtype)
    return value if spec.codec is None else CODECS[spec.codec].encode(value, salt)


def decode(held: Held, spec: Spec) -> Array:
    """Convert a stored slot to the array that a rule sees."""
    return cast(held.decode() if isinstance(held, Codec) else held, spec.dtype)


def recode(held: Held, spec: Spec) -> Held:
    """Convert a stored slot from another optimizer, or from a file, to the form of `spec`."""
    if isinstance(held, Codec) and held.name == spec.codec:
        # Keep the codes, since decoding and encoding could round once more. Other arrays, such as
        # scales, take the slot's precision.
        converted = jax.tree.map(lambda x: x.astype(spec.dtype) if is_inexact(x) else x, held)
        return dataclasses.replace(converted, codes=vars(held)["codes"])
    return encode(decode(held, spec), spec)


@functools.lru_cache(maxsize=1024)
def _outline(shape: tuple[int, ...], dtype: np.dtype, codec: str | None) -> jax.ShapeDtypeStruct:
    plain = jax.ShapeDtypeStruct(shape, dtype)
    if codec is None:
        return plain
    return jax.ShapeDtypeStruct(shape, jax.eval_shape(CODECS[codec].encode, plain, None).dtype)


def _pack_axis(spec: Spec) -> int:
    """The axis that runs over a pack, from the end, since a batch of optimizers adds others."""
    return -len(spec.shape) - 1


def _stack(rows: list[Any], axis: int) -> Any:
    first = rows[0]
    if isinstance(first, jax.ShapeDtypeStruct):
        return jax.eval_shape(functools.partial(jnp.stack, axis=axis), rows)
    has_numpy_dtype = isinstance(first.dtype, np.dtype)
    if is_traced(rows) or not has_numpy_dtype or getattr(first, "committed", False):
        return jnp.stack(rows, axis)
    return jax.device_put(np.stack(rows, axis))  # XLA is slow to compile a stack of many


def _unstack(buffer: Any, axis: int) -> Any:
    if isinstance(buffer, jax.ShapeDtypeStruct):
        return jax.eval_shape(functools.partial(jnp.unstack, axis=axis), buffer)
    return jnp.unstack(buffer, axis=axis)
