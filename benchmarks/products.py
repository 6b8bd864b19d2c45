"""What the matrix rules lose when an accelerator rounds the operands of their products.

    python -m benchmarks.products

It runs on a CPU, and rounds each product of the optimizer that does not ask for full precision.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import eqopt
from tests.platforms import BFLOAT16, TF32, with_rounded_products

RULES = (
    eqopt.SOAP(3e-3),
    eqopt.Shampoo(3e-3),
    eqopt.Kron(1e-3),
    eqopt.GaLore(1e-2, rank=4),
    eqopt.WhitenedMuon(0.02),
    eqopt.Muon(0.02),
)


def step(grads, params, opt):
    return opt.step(grads, params)


def gradients(rank: int) -> np.ndarray:
    """30 random 64 x 64 matrices, whose rows and columns each span `rank` fixed directions."""
    rng = np.random.default_rng(0)
    left, right = np.linalg.qr(rng.normal(size=(2, 64, rank))).Q
    return (left @ rng.normal(size=(30, rank, rank)) @ right.T).astype(np.float32)


def moved(stepper, rule, grads: np.ndarray) -> jax.Array:
    params = jnp.zeros(grads.shape[1:])
    opt = rule.init(params, axes={"params": "out in"})
    for grad in grads:
        params, opt = stepper(grad, params, opt)
    return params


def errors(rule) -> Iterator[float]:
    """The distance from the weights that exact products give, relative to how far they moved."""
    steppers = [with_rounded_products(step, bits) for bits in (None, TF32, BFLOAT16)]
    for rank in (64, 4):
        exact, *rounded = (moved(stepper, rule, gradients(rank)) for stepper in steppers)
        yield from (float(jnp.linalg.norm(x - exact) / jnp.linalg.norm(exact)) for x in rounded)


def main() -> None:
    print("| Rule | Full rank, TF32 | Full rank, bfloat16 | Rank 4, TF32 | Rank 4, bfloat16 |")
    print("|---|--:|--:|--:|--:|")
    for rule in RULES:
        cells = [f"{x:.2%}" for x in errors(rule)]
        print(f"| `{type(rule).__name__}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
