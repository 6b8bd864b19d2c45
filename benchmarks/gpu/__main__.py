"""Check the rules against the CPU, then time whole steps and bare updates beside their peers."""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import optax

from . import agreement, speed


def report(scale: speed.Scale, bandwidth: float | None, failures: list[str]) -> Iterator[str]:
    device = jax.devices()[0]
    yield f"# {device.device_kind}, jax {jax.__version__}, optax {optax.__version__}\n"
    if device.platform == "cpu":
        yield "This run on a CPU shows only that the benchmark works. Its figures mean nothing.\n"

    yield f"The distance from the CPU's weights after {agreement.STEPS} steps, relative to how far"
    yield f"they moved, with products in full precision. It may be {agreement.TOLERANCE:g}.\n"
    yield "| Optimizer | Distance | Agrees |\n|---|--:|---|"
    for name, distance in agreement.distances(device):
        agrees = distance <= agreement.TOLERANCE
        failures += [] if agrees else [name]
        yield f"| {name} | {distance:.1e} | {'yes' if agrees else 'NO'} |"

    yield ""
    yield from speed.table(scale, bandwidth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use tiny models, and allow a CPU")
    parser.add_argument("--bandwidth", type=float, help="in GB/s; by default it is measured")
    parser.add_argument("--output", type=Path, default=Path("bench-gpu.md"))
    args = parser.parse_args()
    if jax.default_backend() == "cpu" and not args.small:
        parser.error("JAX finds no accelerator. To try this on a CPU: make bench-gpu SMALL=1")

    start, failures = time.perf_counter(), []
    with args.output.open("w", encoding="utf-8") as file:
        for line in report(speed.SMALL if args.small else speed.FULL, args.bandwidth, failures):
            print(line, flush=True)
            print(line, file=file, flush=True)
    print(f"\nWrote {args.output} in {time.perf_counter() - start:.0f} s.")
    if failures:
        sys.exit(f"These disagree with the CPU: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
