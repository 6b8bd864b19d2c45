"""What the matrix rules lose when an accelerator rounds the operands of their products.

    python -m benchmarks.products input.txt

It runs on a CPU, and rounds each product of the optimizer that does not ask for full precision.
The model's own products stay exact.
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import eqopt
from tests.platforms import BFLOAT16, TF32, as_on_accelerator

from . import transformer

STEPS = 200
PRECISIONS = None, TF32, BFLOAT16
RULES = (
    eqopt.SOAP(3e-3),
    eqopt.Shampoo(3e-3),
    eqopt.Kron(1e-3),
    eqopt.GaLore(1e-2, rank=4),
    eqopt.WhitenedMuon(0.02),
    eqopt.Muon(0.02),
)

gradient = eqx.filter_jit(eqx.filter_grad(transformer.loss_fn))


def step(grads, params, opt):
    return opt.step(grads, params)


def errors(rule, rank: int) -> list[float]:
    """The relative error of 30 steps on a 64 x 64 matrix, with gradients of this rank."""
    rng = np.random.default_rng(0)
    left, right = np.linalg.qr(rng.normal(size=(2, 64, rank))).Q
    grads = (left @ rng.normal(size=(30, rank, rank)) @ right.T).astype(np.float32)

    def moved(bits: int | None) -> jax.Array:
        params, stepper = jnp.zeros((64, 64)), as_on_accelerator(step, bits)
        opt = rule.init(params, axes={"params": "out in"})
        for grad in grads:
            params, opt = stepper(grad, params, opt)
        return params

    exact, *rounded = map(moved, PRECISIONS)
    return [float(jnp.linalg.norm(x - exact) / jnp.linalg.norm(exact)) for x in rounded]


def validation_loss(rule, bits: int | None, corpus: transformer.Corpus) -> float:
    size, stepper = transformer.Size(), as_on_accelerator(step, bits)
    model = transformer.Transformer(corpus.vocabulary, size, jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    adam = eqopt.AdamW(3e-3)
    opt = eqopt.Groups(head=("head.*", adam), hidden=(eqopt.Role.MATRIX, rule), rest=adam)
    opt = opt.init(params)
    for batch in transformer.batches(corpus.train, size, STEPS, seed=0):
        params, opt = stepper(gradient(eqx.combine(params, static), batch), params, opt)
    return transformer.validation_loss(eqx.combine(params, static), corpus, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="any UTF-8 text file")
    corpus = transformer.load(parser.parse_args().text)

    print("Errors are for TF32 and bfloat16. Losses are for float32 and bfloat16.\n")
    print("| Rule | Error at full rank | Error at rank 4 | Loss |\n|---|--:|--:|--:|")
    for rule in RULES:
        cells = [", ".join(f"{x:.1g}" for x in errors(rule, rank)) for rank in (64, 4)]
        cells.append(", ".join(f"{validation_loss(rule, x, corpus):.3f}" for x in (None, BFLOAT16)))
        print(f"| `{type(rule).__name__}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
