"""Speed and memory beside optax, on whichever device JAX has."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import eqopt
from eqopt import Storage

from .cases import CASES
from .timing import HEADER, Comparison

USUAL_CASES = [name for name in CASES if name != "huge_compilation"]  # which takes minutes


def memory_table() -> str:
    def per_value(*trees) -> float:
        return sum(x.nbytes for x in jax.tree.leaves(trees)) / (1024 * 2048)

    rows = ["| Weights | Optimizer | State | With weights and gradients |", "|---|---|--:|--:|"]
    for dtype, storage in [
        (jnp.float32, None),
        (jnp.float32, Storage()),
        (jnp.float32, Storage("bfloat16")),
        (jnp.float32, Storage("int8")),
        (jnp.bfloat16, Storage()),
        (jnp.bfloat16, Storage("int8", rounding="stochastic")),
    ]:
        params = jnp.zeros((1024, 2048), dtype)
        if storage is None:
            name, state = "optax.adamw", optax.adamw(1e-3).init(params)
        else:
            name = f"AdamW, {storage.state_dtype or 'float32'} state"
            name += f", {storage.rounding} rounding" * (dtype == jnp.bfloat16)
            state = eqopt.AdamW(1e-3).init(params, storage=storage)
        rows.append(
            f"| {params.dtype} | {name} | {per_value(state):.2f} "
            f"| {per_value(state, params, params):.2f} |"
        )
    return "\n".join(rows)


def plot(comparisons: list[Comparison], path: Path) -> None:
    comparisons = [c for c in comparisons if not c.peer.startswith("itself")]  # growth, not speed
    low, median, high = np.transpose([c.speedup for c in comparisons])
    rows = np.arange(len(comparisons))
    figure, axes = plt.subplots(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    axes.barh(rows, median - 1, left=1, color=np.where(median >= 1, "tab:blue", "tab:orange"))
    axes.errorbar(median, rows, xerr=[median - low, high - median], fmt="none", color="black")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(rows, [f"{c.work}  vs  {c.peer}" for c in comparisons])
    axes.set(
        xscale="log", xlabel="speed-up (right of 1: eqopt is faster)", ylim=(len(rows) - 0.5, -0.5)
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(plt.NullLocator())
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"any of {', '.join(CASES)}; by default all but the last",
    )
    parser.add_argument("--plot", type=Path, default=Path("speed.png"))
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case: {min(unknown)}")

    print(
        f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}",
        HEADER,
        sep="\n\n",
    )
    comparisons = []
    for name in args.cases or USUAL_CASES:
        for comparison in CASES[name]():
            print(comparison.row(), flush=True)
            comparisons.append(comparison)
    print(f"\nBytes per parameter\n\n{memory_table()}")
    plot(comparisons, args.plot)


if __name__ == "__main__":
    main()
