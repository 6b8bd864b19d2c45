"""What half-precision weights and compressed state cost in validation loss.

    python -m benchmarks.precision input.txt

Each variant trains the character transformer with AdamW from the same weights, on the
same batches. The forward and backward passes are in float32 throughout, so a difference
comes from how weights, gradients and state are held. The machine may be busy.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import eqopt

from .transformer import Corpus, Size, Transformer, batches, cast, load, train, validation_loss

RESULTS = Path(__file__).parent / "results"

BASELINE = "float32"
VARIANTS = {
    BASELINE: (jnp.float32, eqopt.Storage()),
    "bfloat16 weights, compensated": (jnp.bfloat16, eqopt.Storage(rounding="compensated")),
    "bfloat16 weights, stochastic": (jnp.bfloat16, eqopt.Storage(rounding="stochastic")),
    "bfloat16 weights, nearest": (jnp.bfloat16, eqopt.Storage(rounding="nearest")),
    "bfloat16 state": (jnp.float32, eqopt.Storage(state_dtype="bfloat16")),
    "int8 state": (jnp.float32, eqopt.Storage(state_dtype="int8")),
}


def size_in_bytes(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree) if eqx.is_array(x))


def measure(variant: str, corpus: Corpus, rate: float, steps: int, seeds: int) -> dict[str, Any]:
    """The final validation loss of each seed, and the bytes held per parameter."""
    (dtype, storage), size = VARIANTS[variant], Size()
    template = eqopt.AdamW(eqopt.schedules.WarmupCosine(rate, steps // 10, steps), weight_decay=0.1)
    losses, bytes_each = [], 0.0
    for seed in range(seeds):
        model = cast(Transformer(corpus.vocabulary, size, jax.random.key(seed)), dtype)
        opt = template.init(model, storage=storage)
        parameters = size_in_bytes(model) / jnp.dtype(dtype).itemsize
        bytes_each = size_in_bytes((model, opt)) / parameters
        run = train(model, opt, batches(corpus.train, size, steps, seed))
        losses.append(validation_loss(run.model, corpus, size))
        print(f"{variant}, seed {seed}: {losses[-1]:.4f}", flush=True)
    return {"losses": losses, "bytes_per_parameter": bytes_each}


def table(results: dict[str, dict[str, Any]]) -> str:
    baseline = statistics.mean(results[BASELINE]["losses"])
    lines = [
        "| Variant | Validation loss | Against float32 | Bytes per parameter, weights and state |",
        "|---|---|---|---|",
    ]
    for name, x in results.items():
        loss = statistics.mean(x["losses"])
        change = loss / baseline - 1
        lines.append(f"| {name} | {loss:.4f} | {change:+.2%} | {x['bytes_per_parameter']:.1f} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="any UTF-8 text file")
    parser.add_argument("--rate", type=float, default=3e-3, help="the peak learning rate")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=1, help="how many to average over")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder to write to")
    args = parser.parse_args()

    corpus = load(args.text)
    results = {name: measure(name, corpus, args.rate, args.steps, args.seeds) for name in VARIANTS}
    record = {"rate": args.rate, "steps": args.steps, "variants": results}
    args.results.mkdir(parents=True, exist_ok=True)
    (args.results / "precision.json").write_text(json.dumps(record, indent=1) + "\n")
    print(table(results))


if __name__ == "__main__":
    main()
