"""What `trace=` adds to `init`, as a multiple of one `jax.make_jaxpr` of the same function.

    python -m benchmarks.tracing

That includes the one `make_jaxpr` that `init` has to do. The models are abstract, so no time
goes into making state.
"""

import functools
import statistics
import time
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

import eqopt

from .transformer import Size, Transformer, loss_fn

ROUNDS = 5


def transformer(leaves: int) -> tuple[PyTree, Callable]:
    size = Size(depth=leaves // 12, width=8, context=4, style="gpt2")
    model = eqx.filter_eval_shape(Transformer, 11, size, jax.random.key(0))
    return model, functools.partial(loss_fn, batch=np.zeros((2, 5), np.int32))


def chain(leaves: int) -> tuple[PyTree, Callable]:
    """JAX has only two operations to trace for each parameter."""

    def forward(layers: PyTree) -> jax.Array:
        x = np.ones((2, 8), np.float32)
        for weight, bias in layers:
            x = jnp.tanh(x @ weight + bias)
        return x

    layer = jax.ShapeDtypeStruct((8, 8), np.float32), jax.ShapeDtypeStruct((8,), np.float32)
    return [layer] * (leaves // 2), forward


def jitted_blocks(leaves: int) -> tuple[PyTree, Callable]:
    """JAX traces the block once, however often it is called."""
    shapes = [(8,), (8, 32), (32,), (32, 8)]

    @jax.jit
    def block(x: jax.Array, gain: jax.Array, up: jax.Array, bias: jax.Array, down: jax.Array):
        return x + jax.nn.gelu((jax.nn.standardize(x) * gain) @ up + bias) @ down

    def forward(blocks: PyTree) -> jax.Array:
        x = np.ones((2, 8), np.float32)
        for weights in blocks:
            x = block(x, *weights)
        return x

    weights = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return [weights] * (leaves // len(shapes)), forward


def seconds(model: PyTree, function: Callable) -> tuple[float, float]:
    """Of one `make_jaxpr`, and of what a trace adds to `init`. JAX's caches are warm for both."""
    arrays, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    jobs = (
        lambda: jax.make_jaxpr(lambda x: function(eqx.combine(x, rest)))(arrays),
        lambda: eqx.filter_eval_shape(lambda m: eqopt.SGD(0.1).init(m), model),
        lambda: eqx.filter_eval_shape(lambda m: eqopt.SGD(0.1).init(m, trace=function), model),
    )

    def timed(job: Callable) -> float:
        start = time.process_time()
        job()
        return time.process_time() - start

    rounds = [[timed(job) for job in jobs] for _ in range(1 + ROUNDS)][1:]
    jaxpr, plain, traced = map(statistics.median, zip(*rounds, strict=True))
    return jaxpr, traced - plain


def main() -> None:
    print("| Model | Arrays | `make_jaxpr` | `trace=` adds | Ratio |\n|---|--:|--:|--:|--:|")
    for build in transformer, chain, jitted_blocks:
        for leaves in 100, 1000:
            model, function = build(leaves)
            count = sum(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(model))
            jaxpr, added = seconds(model, function)
            times = f"{1e3 * jaxpr:.0f} ms | {1e3 * added:.0f} ms | {added / jaxpr:.1f}x"
            print(f"| {build.__name__} | {count} | {times} |", flush=True)


if __name__ == "__main__":
    main()
