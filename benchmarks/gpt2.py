"""Whole steps of full fine-tuning of distilgpt2, on 4x128 tokens: python -m benchmarks.gpt2"""

import argparse
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import eqopt
from examples import gpt2

from .timing import HEADER, Comparison, interleave

RATE, DECAY = 1e-5, 0.01


@eqx.filter_jit(donate="all-except-first")
def our_step(ids, model, opt):
    return opt.descend(gpt2.next_token_loss, model, ids)[:2]


@eqx.filter_jit(donate="all-except-first")
def optax_step(ids, model, state):
    grads = jax.grad(gpt2.next_token_loss)(model, ids)
    updates, state = optax.adamw(RATE, weight_decay=DECAY).update(grads, state, model)
    return optax.apply_updates(model, updates), state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    model = eqopt.tree.cast(gpt2.load(gpt2.folder_of(args.model)), args.dtype)
    ids = np.random.default_rng(0).integers(len(model.tokens), size=(4, 129))
    adamw, depth = eqopt.AdamW(RATE, weight_decay=DECAY), len(model.blocks.qkv.weight)
    factors = {"blocks.*": 0.8 ** np.arange(depth)[::-1], ("tokens", "positions"): 0.8**depth}

    def timer(step, state):
        carry = jax.tree.map(jnp.copy, model), state

        def measure() -> float:
            nonlocal carry
            start = time.perf_counter()
            carry = jax.block_until_ready(step(ids, *carry))
            return time.perf_counter() - start

        measure()
        return measure

    timers = {
        "AdamW": timer(our_step, adamw.init(model)),
        "Monitor": timer(our_step, eqopt.Monitor(adamw).init(model)),
        "ScaleRates": timer(our_step, eqopt.ScaleRates(adamw, factors).init(model)),
        "`fuse=False`": timer(our_step, adamw.init(model, storage=eqopt.Storage(fuse=False))),
        "`optax.adamw`": timer(optax_step, optax.adamw(RATE).init(model)),
    }
    times = interleave(timers, args.rounds)

    print(HEADER)
    for peer in ("`optax.adamw`", "`fuse=False`"):
        print(
            Comparison(f"Whole step, GPT-2, {args.dtype}", peer, times["AdamW"], times[peer]).row()
        )
    print("\n| Around AdamW | Adds to a step | Quartiles |\n|---|--:|--:|")
    for name in ("Monitor", "ScaleRates"):
        low, median, high = np.percentile(np.divide(times[name], times["AdamW"]) - 1, [25, 50, 75])
        print(f"| `{name}` | {median:.1%} | {low:.1%} to {high:.1%} |")


if __name__ == "__main__":
    main()
