"""Watch the random numbers that an optimizer draws.

Weights alone cannot tell shared noise from no noise, or from noise that is too faint to show.
"""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import random_bits_p

from .._math import Named
from .problem import STEPS, advance, array, init, require, train

# Only a draw for each entry is noise. A coin, a sketch or the start of a power iteration
# has another shape, and may well be shared.
_SHAPE = (5, 7)
_SIZE = math.prod(_SHAPE)
_FIX = "Draw it with jax.random from leaf.key, or from ctx.leaf(self, name).key."


def check_noise(template: Any, steps: int) -> None:
    alone = {"w": array(*_SHAPE)}
    opt = init(template, alone)
    with jax.disable_jit():  # or the second trace would come from a cache
        first, second = (jax.make_jaxpr(lambda *x: advance(*x))(alone, opt) for _ in range(2))
    constants = zip(first.consts, second.consts, strict=True)
    require(
        all(_bytes(a) == _bytes(b) for a, b in constants),
        f"it draws noise while it is traced, which jit then repeats at each step. {_FIX}",
    )
    if random_bits_p.name not in str(first):
        return

    twins = alone | {"b": array(*_SHAPE)}
    (_, by_step), (moved, of_twins) = _watched(alone, opt), _watched(twins, init(template, twins))
    one, two = (collections.Counter(x for step in run for x in step) for run in (by_step, of_twins))
    if not one:
        return
    is_drawn_twice = max(two.values(), default=0) > max(one.values())
    is_used_twice = one.keys() == two.keys() and np.array_equal(moved["w"], moved["b"])
    require(
        not (is_drawn_twice or is_used_twice), f"parameters of equal shape get equal noise. {_FIX}"
    )

    if _is_stuck(by_step):  # so far: a random mask may be kept for many steps
        later = _watched(*train(alone, opt, steps))[1]
        require(not _is_stuck(by_step + later), f"each step gets the same noise. {_FIX}")


def _is_stuck(by_step: list[list[bytes]]) -> bool:
    drawn = [frozenset(draws) for draws in by_step if draws]
    return len(drawn) > 1 and len(set(drawn)) == 1


def _watched(params: Named, opt: Any) -> tuple[Named, list[list[bytes]]]:
    """The weights after a few steps, and the noise that each step drew."""
    by_step, draw = [], random_bits_p.impl

    def recording(*args: Any, **options: Any) -> Any:
        drawn = draw(*args, **options)
        for bits in jax.tree.leaves(drawn):  # newer jax draws several streams at once
            if bits.shape[-2:] == _SHAPE or (bits.ndim and bits.shape[-1] % _SIZE == 0):
                by_step[-1] += map(_bytes, np.reshape(np.asarray(bits), (-1, _SIZE)))
        return drawn

    random_bits_p.def_impl(recording)
    try:
        with jax.disable_jit():
            for _ in range(STEPS):
                by_step.append([])
                params, opt = advance(params, opt)
    finally:
        random_bits_p.def_impl(draw)
    return params, by_step


def _bytes(x: Any) -> bytes:
    is_key = jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()
