"""The time and memory of `microbatched`, beside a `scan` written by hand and optax's.

    python -m benchmarks.microbatches

Each computes the loss and the gradient of a transformer, in 16 micro-batches.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import eqopt

from . import transformer
from .timing import HEADER, Comparison, interleave, looping

COUNT = 16
SIZES = {
    "Activations dominate": transformer.Size(depth=2, width=64, context=128, batch=64),
    "Weights dominate": transformer.Size(depth=2, width=256, context=16, batch=32),
}


def by_hand(loss_fn):
    def value_and_grad(params, batch):
        def add(sums, microbatch):
            return jax.tree.map(
                jnp.add, sums, jax.value_and_grad(loss_fn)(params, microbatch)
            ), None

        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        sums, _ = jax.lax.scan(add, zeros, batch.reshape(COUNT, -1, batch.shape[1]))
        return jax.tree.map(lambda x: x / COUNT, sums)

    return value_and_grad


def compiled_rivals(size: transformer.Size):
    model = transformer.Transformer(65, size, jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    batch = jnp.asarray(np.random.default_rng(0).integers(65, size=(size.batch, size.context + 1)))

    def loss_fn(params, batch):
        return transformer.loss_fn(eqx.combine(params, static), batch)

    whole, mean = jax.value_and_grad(loss_fn), optax.microbatching.AccumulationType.MEAN
    rivals = {
        "eqopt": jax.value_and_grad(eqopt.microbatched(loss_fn, size.batch // COUNT)),
        "a scan by hand": by_hand(loss_fn),
        "optax.microbatch": optax.microbatching.microbatch(whole, 1, size.batch // COUNT, mean),
        "the whole batch": whole,
    }
    return (
        {name: jax.jit(f).lower(params, batch).compile() for name, f in rivals.items()},
        params,
        batch,
    )


def main() -> None:
    titles, rule = HEADER.splitlines()
    print(f"{titles} eqopt's temporary memory | Peer's |\n{rule}--:|--:|")
    for work, size in SIZES.items():
        rivals, *inputs = compiled_rivals(size)
        timers = {
            name: looping(lambda _, f=f, inputs=inputs: (f(*inputs),), None, calls=1)
            for name, f in rivals.items()
        }
        times = interleave(timers, rounds=41)
        megabytes = {x: f.memory_analysis().temp_size_in_bytes / 1e6 for x, f in rivals.items()}
        for peer in list(rivals)[1:]:
            row = Comparison(work, peer, times["eqopt"], times[peer]).row()
            print(f"{row} {megabytes['eqopt']:.1f} MB | {megabytes[peer]:.1f} MB |", flush=True)


if __name__ == "__main__":
    main()
