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

# Only a draw with a number for each entry counts as noise. A coin flip, a sketch or the start of
# a power iteration has another shape, and parameters may share it.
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
    _, by_step = _watched(alone, opt)
    moved, by_step_of_twins = _watched(twins, init(template, twins))
    draws, twin_draws = _counted(by_step), _counted(by_step_of_twins)
    if not draws:
        return
    is_drawn_twice = max(twin_draws.values(), default=0) > max(draws.values())
    is_used_twice = draws.keys() == twin_draws.keys() and np.array_equal(moved["w"], moved["b"])
    require(
        not (is_drawn_twice or is_used_twice), f"parameters of equal shape get equal noise. {_FIX}"
    )

    # A random mask may rightly be kept for many steps, so look again much later.
    if _is_stuck(by_step):
        _, later = _watched(*train(alone, opt, steps))
        require(not _is_stuck(by_step + later), f"each step gets the same noise. {_FIX}")


def _counted(by_step: list[list[bytes]]) -> collections.Counter[bytes]:
    """How often each array of noise was drawn."""
    return collections.Counter(draw for draws in by_step for draw in draws)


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
