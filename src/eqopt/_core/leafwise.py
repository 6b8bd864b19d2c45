"""The one walk over the parameters, on behalf of every rule and transform."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from . import mismatch, noise
from .annotations import Count, Named, Slots, State
from .arrays import cast, dtype_of, real_dtype, working_dtype
from .control import run_if
from .hyper import arguments, domains
from .leaf import Leaf
from .part import Part
from .plan import Held, by_slot, decode, encode

_LARGEST_BATCHED = 2**20  # a larger matrix fills the machine by itself

Formula = Callable[..., tuple[Array, Slots]]


class Leaves:
    """Calls per-parameter formulas of `part`, whose schedules are already evaluated.

    A formula is an unbound method `(self, *arrays, state, leaf) -> (array, state)`.
    """

    def __init__(self, part: Part, count: Count):
        self.part, self.plan, self.count = part, part._plan, count
        self.ages = part._ages(count)
        self.bare = functools.cache(functools.partial(bare_copy, part))

    def update(self, formula: Formula, *inputs: Any, batch: bool = False) -> tuple[Named, State]:
        """The formula's result for every parameter, and the new state.

        `inputs` are dicts by name, or None. With `batch`, parameters that look alike
        go through one `vmap` even if their state is not packed.
        """
        results, new_state = {}, {}
        for names, keys in self._groups(batch):
            arrays = [None if x is None else _together([x[n] for n in names]) for x in inputs]
            state = _together([self._held(key) for key in keys])
            result, state = self._call(formula, names, arrays, state)
            results |= zip(names, _apart(result, len(names)), strict=True)
            new_state |= zip(keys, _apart(state, len(keys)), strict=True)
        return results, by_slot(new_state)

    def _groups(self, batch: bool) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
        """The parameters of each call, and the keys of their buffers."""
        batchable = []
        for key, names in self.plan.buffers.items():
            size = math.prod(self.part._layout.trainable[names[0]].shape)
            is_plain = len(names) == 1 and not self.plan.compressed(key)
            if batch and is_plain and size <= _LARGEST_BATCHED:
                batchable.append(key)
            else:
                yield names, (key,)
        yield from ((names, names) for names in self.plan.alike(batchable))

    def _held(self, key: str) -> dict[str, Held]:
        specs = self.plan.specs[self.plan.buffers[key][0]]
        return {slot: self.part.state[slot][key] for slot in specs}

    def _call(self, formula: Formula, names: tuple[str, ...], arrays: list, state: dict) -> Any:
        name, layout = names[0], self.part._layout
        part = self.bare(working_dtype(layout.trainable[name].dtype))
        leaf = describe(self.part, name, self.ages[name])
        try:
            if specs := self.plan.compressed(name):
                salts = {
                    s: noise.salt(layout.storage.seed, self.count, f"{s}/{name}") for s, _ in specs
                }
                return _run_compressed(formula, specs, part, arrays, state, leaf, salts)
            return _run(formula, len(names) > 1, part, arrays, state, leaf)
        except _BrokenFormula as error:
            raise TypeError(str(error).replace(_NAME, name)) from None


def describe(part: Part, name: str, count: Any) -> Leaf:
    param = part._layout.trainable[name]
    return Leaf(count, param.role, param.axes, part._decays(name))


def bare_copy(part: Part, dtype: Any) -> Any:
    """`part` as a formula sees it: hyperparameters only, at the precision of `dtype`.

    Nothing in it depends on the model, so parameters that look alike share one trace.
    """
    fields: dict[str, Any] = dict.fromkeys(vars(part))
    for field in arguments(part):
        value = getattr(part, field.name)
        if not field.metadata.get("selector") and not isinstance(value, Part):
            fields[field.name] = value
    for name, domain in domains(part).items():
        if fields[name] is not None and not domain.integer:
            fields[name] = jnp.asarray(fields[name]).astype(real_dtype(dtype))
    return part._with(**fields)


_NAME = "<parameter>"  # names stay out of the trace, or it could not be shared


class _BrokenFormula(TypeError):
    pass


@jax.jit(static_argnums=(0, 1))
def _run(formula: Formula, stacked: bool, part: Any, arrays: list, state: Slots, leaf: Leaf) -> Any:
    def one(arrays: list, state: Slots) -> tuple[Array, Slots]:
        returned = formula(part, *arrays, dict(state), leaf)
        _check_returned(f"{type(part).__name__}.{formula.__name__}", arrays[0], state, returned)
        # A weak type would make the next step trace again.
        return jax.tree.map(lambda x: cast(x, dtype_of(x)), returned)

    return (jax.vmap(one) if stacked else one)(arrays, state)


@jax.jit(static_argnums=(0, 1))
def _run_compressed(
    formula: Formula, specs: tuple, part: Any, arrays: list, held: dict, leaf: Leaf, salts: dict
) -> Any:
    # The result takes over the buffer of the last input like it, which is the parameter.
    into = max(i for i, x in enumerate(arrays) if x is not None and x.shape == arrays[0].shape)

    def body(carry: tuple) -> tuple:
        array, held = carry
        state = held | {slot: decode(held[slot], spec) for slot, spec in specs}
        inputs = [*arrays[:into], array, *arrays[into + 1 :]]
        result, state = _run(formula, False, part, inputs, state, leaf)
        return result, state | {s: encode(state[s], spec, salts[s]) for s, spec in specs}

    # Left alone, XLA decompresses every parameter's state before it compresses any. It
    # cannot see that this condition always holds, and runs such loops one by one.
    return run_if(leaf.count >= 0, body, (arrays[into], held))


def _check_returned(method: str, array: Array, state: Slots, returned: Any) -> None:
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)):
        raise _BrokenFormula(f"{method} must return a pair: an array and a dict of slots.")

    def labelled(array: Any, state: dict) -> dict[str, Any]:
        return {_NAME: array} | {f"{slot}/{_NAME}": x for slot, x in state.items()}

    mismatch.complain(
        f"{method} returned something unlike what it took",
        mismatch.differences(labelled(array, state), labelled(*returned)),
        "Return the slots that init_leaf made, and keep every shape and dtype.",
        error=_BrokenFormula,
    )


def _together(trees: list[Any]) -> Any:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def _apart(tree: Any, length: int) -> list[Any]:
    if length == 1:
        return [tree]
    leaves, treedef = jax.tree.flatten(tree)
    columns = [jnp.unstack(leaf) for leaf in leaves]
    return [treedef.unflatten([column[i] for column in columns]) for i in range(length)]
