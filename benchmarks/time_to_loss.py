"""How soon each matrix method reaches the validation loss of tuned `optax.adamw`.

    python -m benchmarks.time_to_loss tune input.txt
    python -m benchmarks.time_to_loss confirm input.txt

`tune` looks at losses only, so the machine may be busy. It gives every method the same
number of trials, then finds the shortest schedule on which each matrix method beats
AdamW. `confirm` times those choices on three new seeds, and needs a quiet machine.

Every run clips the gradient, warms up, and decays its rate linearly to zero. The matrix
methods take the blocks' weights; the rest goes to eqopt's AdamW, set like the baseline.

The result depends on the batch: the noisier the gradient, the less a preconditioner can
do. Tune with `--batch 32 --context 64 --steps 800` for a case where the lead is smaller.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import math
import os
import platform
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import eqopt

from .transformer import Corpus, Size, Transformer, batches, load, train, validation_loss

RESULTS = Path(__file__).parent / "results"

BASELINE = "optax.adamw"
TRIALS = 6
TUNING_SEED, CONFIRMING_SEEDS = 0, (1, 2, 3)

MAX_NORM, WARMUP, WEIGHT_DECAY, B2 = 1.0, 0.1, 0.1, 0.99
MOMENTA = (0.6, 0.8, 0.9, 0.95, 0.98)

# Schedules of the matrix methods, as fractions of the baseline's. Trials run at a half.
LENGTHS = (0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.85, 1.0)
MARGIN = 0.005  # to beat the baseline by in tuning, since other seeds will differ


class Setting(NamedTuple):
    rate: float
    momentum: float
    steps: int


class Method(NamedTuple):
    build: Callable[..., Any] | None
    first_rate: float
    first_momentum: float


METHODS = {
    BASELINE: Method(None, 0.02, 0.8),
    "Muon": Method(lambda rate, m, **kw: eqopt.Muon(rate, beta=m, **kw), 0.08, 0.8),
    "NorMuon": Method(lambda rate, m, **kw: eqopt.NorMuon(rate, beta=m, **kw), 0.08, 0.8),
    "SOAP": Method(lambda rate, m, **kw: eqopt.SOAP(rate, b1=m, **kw), 0.02, 0.8),
    "Shampoo": Method(lambda rate, m, **kw: eqopt.Shampoo(rate, b1=m, b2=B2, **kw), 0.02, 0.8),
}


def schedule(peak: float, steps: int) -> Any:
    warmup = round(WARMUP * steps)
    return eqopt.schedules.WarmupStableDecay(
        peak, warmup_steps=warmup, total_steps=steps, decay_steps=steps - warmup
    )


class OptaxAdamW(eqx.Module):
    """optax behind eqopt's `step`. Its settings are leaves, so it compiles once too."""

    rate: Any
    b1: jax.Array
    state: optax.OptState

    def __init__(self, setting: Setting, model: Transformer):
        self.rate = jax.tree.map(jnp.array, schedule(setting.rate, setting.steps))
        self.b1 = jnp.array(setting.momentum, jnp.float32)
        self.state = _optax_chain(self.rate, self.b1).init(eqx.filter(model, eqx.is_array))

    def step(self, grads: Transformer, model: Transformer) -> tuple[Transformer, "OptaxAdamW"]:
        params = eqx.filter(model, eqx.is_array)
        updates, state = _optax_chain(self.rate, self.b1).update(grads, self.state, params)
        return eqx.apply_updates(model, updates), eqx.tree_at(lambda x: x.state, self, state)


def _optax_chain(rate: Any, b1: jax.Array) -> optax.GradientTransformation:
    adamw = optax.adamw(rate, b1, B2, weight_decay=WEIGHT_DECAY)
    return optax.chain(optax.clip_by_global_norm(MAX_NORM), adamw)


def optimizer(name: str, setting: Setting, baseline: Setting, model: Transformer) -> Any:
    if (build := METHODS[name].build) is None:
        return OptaxAdamW(setting, model)
    rate, rest_rate = (schedule(x.rate, setting.steps) for x in (setting, baseline))
    hidden = build(rate, setting.momentum, weight_decay=WEIGHT_DECAY)
    rest = eqopt.AdamW(rest_rate, b1=baseline.momentum, b2=B2, weight_decay=WEIGHT_DECAY)
    groups = eqopt.Groups(head=("head.*", rest), hidden=(eqopt.Role.MATRIX, hidden), rest=rest)
    return eqopt.Chain(eqopt.ClipByGlobalNorm(MAX_NORM), groups).init(model)


@dataclasses.dataclass(frozen=True)
class Task:
    corpus: Corpus
    size: Size

    def run(
        self, name: str, setting: Setting, baseline: Setting, seed: int, stop: int | None = None
    ) -> tuple[float, float]:
        """The final validation loss, and the seconds of training."""
        model = Transformer(self.corpus.vocabulary, self.size, jax.random.key(seed))
        data = batches(self.corpus.train, self.size, setting.steps, seed)[:stop]
        run = train(model, optimizer(name, setting, baseline, model), data)
        loss = validation_loss(run.model, self.corpus, self.size)
        return loss if math.isfinite(loss) else math.inf, run.seconds


def neighbours(best: Setting) -> Iterator[Setting]:
    """What to try next, in order: the rate coarsely, the momentum, the rate finely."""
    at = MOMENTA.index(best.momentum)
    yield from (best._replace(rate=round(best.rate * factor, 8)) for factor in (2, 0.5))
    yield from (best._replace(momentum=m) for m in MOMENTA[max(at - 1, 0) : at + 2])
    yield from (best._replace(rate=round(best.rate * factor, 8)) for factor in (1.4, 0.7))


def search(loss: Callable[[Setting], float], first: Setting) -> Setting:
    """The best of `TRIALS` settings, each a neighbour of the best before it."""
    tried = [first]
    while len(tried) < TRIALS:
        # A rate that is bracketed already is not tried again at each new momentum.
        best = min(tried, key=loss)
        rates = {x.rate for x in tried} - {best.rate}
        tried.append(next(x for x in neighbours(best) if x not in tried and x.rate not in rates))
    best = min(tried, key=loss)
    if best.rate in (min(x.rate for x in tried), max(x.rate for x in tried)):
        print(f"Warning: the best rate, {best.rate:g}, is at the edge of those tried.")
    return best


def shortest(
    loss: Callable[[Setting], float], best: Setting, lengths: list[int], target: float
) -> Setting:
    """The shortest schedule that reaches `target`, or the longest if none does."""
    ladder, at = [best._replace(steps=steps) for steps in lengths], lengths.index(best.steps)
    while loss(ladder[at]) > target and at + 1 < len(ladder):
        at += 1
    while at > 0 and loss(ladder[at]) <= target and loss(ladder[at - 1]) <= target:
        at -= 1
    return ladder[at]


def tune(task: Task, text_hash: str, steps: int, path: Path) -> None:
    record: dict[str, Any] = {"text_sha256": text_hash, "size": dataclasses.asdict(task.size)}
    record |= {"seed": TUNING_SEED, "chosen": {}, "runs": {name: [] for name in METHODS}}

    def losses(name: str, baseline: Setting | None) -> Callable[[Setting], float]:
        @functools.cache
        def loss(setting: Setting) -> float:
            value, _ = task.run(name, setting, baseline or setting, TUNING_SEED)
            print(f"{name:12} {setting}: {value:.4f}", flush=True)
            record["runs"][name].append(setting._asdict() | {"loss": round(value, 4)})
            return value

        return loss

    baseline, target = None, math.inf
    for name, (_, rate, momentum) in METHODS.items():
        loss = losses(name, baseline)
        if baseline is None:
            chosen = baseline = search(loss, Setting(rate, momentum, steps))
            target = loss(baseline) - MARGIN
        else:
            best = search(loss, Setting(rate, momentum, round(0.5 * steps)))
            chosen = shortest(loss, best, sorted({round(x * steps) for x in LENGTHS}), target)
        record["chosen"][name] = chosen._asdict()
        path.write_text(json.dumps(record, indent=1) + "\n")


def confirm(task: Task, chosen: dict[str, Setting]) -> dict[str, dict[str, Any]]:
    baseline = chosen[BASELINE]
    results = {
        name: setting._asdict()
        | {"compile_seconds": task.run(name, setting, baseline, TUNING_SEED, stop=1)[1]}
        | {"losses": [], "seconds": []}
        for name, setting in chosen.items()
    }
    # Methods take turns, so that a drift in the machine's speed falls on all alike.
    for seed in CONFIRMING_SEEDS:
        for name, setting in chosen.items():
            loss, seconds = task.run(name, setting, baseline, seed)
            print(f"{name:12} seed {seed}: {loss:.4f} in {seconds:.1f} s", flush=True)
            results[name]["losses"].append(loss)
            results[name]["seconds"].append(seconds)
    return results


def table(results: dict[str, dict[str, Any]]) -> str:
    target = statistics.mean(results[BASELINE]["losses"])
    baseline_seconds = statistics.mean(results[BASELINE]["seconds"])
    lines = [
        "| Method | Rate | Momentum | Steps | Validation loss, mean (range) | Reaches AdamW's "
        "| Seconds | Speed-up | Compilation, seconds |",
        "|---" * 9 + "|",
    ]
    for name, x in results.items():
        loss, seconds = statistics.mean(x["losses"]), statistics.mean(x["seconds"])
        reaches = loss <= target
        cells = (
            name,
            f"{x['rate']:g}",
            f"{x['momentum']:g}",
            str(x["steps"]),
            f"{loss:.3f} ({min(x['losses']):.3f} to {max(x['losses']):.3f})",
            "yes" if reaches else "no",
            f"{seconds:.1f}",
            f"{baseline_seconds / seconds:.2f}x" if reaches else "none",
            f"{x['compile_seconds']:.1f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot(results: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(statistics.mean(results[BASELINE]["losses"]), color="grey", linestyle=":")
    for (name, x), marker in zip(results.items(), "osD^v", strict=False):
        axes.scatter(x["seconds"], x["losses"], marker=marker, label=f"{name}, {x['steps']} steps")
    axes.set(xlabel="Seconds of training", ylabel="Final validation loss", xlim=(0, None))
    axes.set_title("One point per seed, each a full schedule")
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=("tune", "confirm"))
    parser.add_argument("text", type=Path, help="any UTF-8 text file")
    parser.add_argument("--steps", type=int, default=400, help="AdamW's schedule, for tune")
    parser.add_argument("--batch", type=int, default=128, help="windows per step, for tune")
    parser.add_argument("--context", type=int, default=32, help="their length, for tune")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder to write to")
    parser.add_argument("--plot", type=Path, default=Path("time_to_loss.png"), help="for confirm")
    args = parser.parse_args()

    args.results.mkdir(parents=True, exist_ok=True)
    tuning_path = args.results / "time_to_loss_tuning.json"
    corpus, text_hash = load(args.text), hashlib.sha256(args.text.read_bytes()).hexdigest()
    if args.stage == "tune":
        size = Size(batch=args.batch, context=args.context)
        tune(Task(corpus, size), text_hash, args.steps, tuning_path)
        return

    tuning = json.loads(tuning_path.read_text()) if tuning_path.exists() else {}
    if tuning.get("text_sha256") != text_hash:
        parser.error(f"{tuning_path} holds no choices for this text. Run the tune stage first.")
    chosen = {name: Setting(**setting) for name, setting in tuning["chosen"].items()}
    results = confirm(Task(corpus, Size(**tuning["size"])), chosen)
    machine = {
        "device": jax.devices()[0].device_kind,
        "processor": platform.machine(),
        "cores": os.cpu_count(),
        "jax": jax.__version__,
        "optax": optax.__version__,
    }
    record = {"machine": machine, "seeds": CONFIRMING_SEEDS, "methods": results}
    (args.results / "time_to_loss.json").write_text(json.dumps(record, indent=1) + "\n")
    plot(results, args.plot)
    print(table(results))


if __name__ == "__main__":
    main()
