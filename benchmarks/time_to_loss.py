"""How soon the untuned preset reaches the validation loss of tuned `optax.adamw`.

    python -m benchmarks.time_to_loss tune input.txt
    python -m benchmarks.time_to_loss compare input.txt
    python -m benchmarks.time_to_loss time input.txt

`tune` searches AdamW's rate and b1 on one seed. `compare` finds, on three other seeds, the
shortest schedule on which the preset's mean loss is no higher. Both look at losses only, so
the machine may be busy, and both keep each run in a file and never repeat one. `time` times
bursts of each in turn, and scales them to those schedules. It needs a quiet machine.
"""

import abc
import argparse
import dataclasses
import hashlib
import json
import math
import statistics
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import eqopt

from .transformer import Corpus, Size, Transformer, batches, load, train, validation_loss

# Each with the length of AdamW's run. The preset was developed on the first four.
MODELS = {
    "A": (Size(depth=2, width=64, heads=2, context=32, batch=128), 400),
    "B": (Size(depth=3, width=96, heads=3, context=48, batch=24, style="gpt2", tied=True), 450),
    "C": (Size(depth=1, width=128, heads=4, context=32, batch=32, style="llama", words=1000), 800),
    "D": (Size(depth=2, width=48, heads=2, context=32, batch=12), 2400),
    "E": (Size(depth=4, width=112, heads=4, context=48, batch=40, style="llama"), 500),
    "F": (Size(depth=2, width=80, heads=2, context=48, batch=32, style="gpt2", words=4000), 450),
}
TUNING_SEED, SEEDS = 0, (1, 2, 3)
BURST, ROUNDS = 20, 9  # of timing. A burst holds whole periods of the preset's refresh.

RATES = tuple(float(f"{1e-4 * 2 ** (i / 2):.2g}") for i in range(24))
MOMENTA = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98)
LENGTHS = tuple(i / 20 for i in range(2, 21))  # of the preset's run, as shares of AdamW's


class OptaxAdamW(eqx.Module):
    """optax behind eqopt's `step`, with clipping, a warm-up and a linear decay to zero.

    Its settings are leaves, so that it compiles once for all of them.
    """

    rate: Any
    b1: jax.Array
    state: optax.OptState

    def __init__(self, model: Transformer, steps: int, rate: float, b1: float):
        warmup = round(0.1 * steps)
        schedule = eqopt.schedules.WarmupStableDecay(
            rate, warmup_steps=warmup, total_steps=steps, decay_steps=steps - warmup
        )
        self.rate, self.b1 = jax.tree.map(jnp.array, schedule), jnp.array(b1, jnp.float32)
        self.state = _optax_chain(self.rate, self.b1).init(eqx.filter(model, eqx.is_array))

    def step(self, grads: Transformer, model: Transformer) -> tuple[Transformer, "OptaxAdamW"]:
        params = eqx.filter(model, eqx.is_array)
        updates, state = _optax_chain(self.rate, self.b1).update(grads, self.state, params)
        return eqx.apply_updates(model, updates), eqx.tree_at(lambda x: x.state, self, state)

    def eval_params(self, model: Transformer) -> Transformer:
        return model


def _optax_chain(rate: Any, b1: jax.Array) -> optax.GradientTransformation:
    adamw = optax.adamw(rate, b1, 0.99, weight_decay=0.1)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """One model on one data set, with the losses of the runs made so far."""

    steps: int
    record: Path

    @abc.abstractmethod
    def preset(self, model: Any, steps: int, rate_scale: float = 1.0) -> eqopt.AbstractOptimizer:
        """The preset, initialised for this task's model."""

    @abc.abstractmethod
    def run(
        self, build: Any, seed: int, steps: int, *settings: float, stop: int | None = None
    ) -> tuple[float, float]:
        """The final validation loss, and the seconds of training."""

    def loss(self, build: Any, seed: int, steps: int, *settings: float) -> float:
        losses = json.loads(self.record.read_text()) if self.record.exists() else {}
        label = f"{build.__name__}{(steps, *settings)}, seed {seed}"
        if label not in losses:
            losses[label] = round(self.run(build, seed, steps, *settings)[0], 4)
            self.record.write_text(json.dumps(losses, indent=1, sort_keys=True) + "\n")
            print(f"{self.record.stem} {label}: {losses[label]}", flush=True)
        return losses[label]

    def losses(self, build: Any, steps: int, *settings: float) -> list[float]:
        return [self.loss(build, seed, steps, *settings) for seed in SEEDS]


@dataclasses.dataclass(frozen=True)
class TextTask(Task):
    corpus: Corpus
    size: Size

    def preset(self, model: Any, steps: int, rate_scale: float = 1.0) -> eqopt.AbstractOptimizer:
        # Models B and F were recorded with the head's recipe for their bare table of positions.
        is_bare = eqx.is_array(model.positions)
        head = ("head.*", "positions") if is_bare else "head.*"
        head = None if model.head is None else head
        template = eqopt.presets.transformer(steps, head=head, rate_scale=rate_scale)
        roles = {"positions": eqopt.Role.EMBEDDING} if is_bare else None
        return template.init(model, roles=roles)

    def run(
        self, build: Any, seed: int, steps: int, *settings: float, stop: int | None = None
    ) -> tuple[float, float]:
        model = Transformer(self.corpus.vocabulary, self.size, jax.random.key(seed))
        data = batches(self.corpus.train, self.size, steps, seed)[:stop]
        run = train(model, build(model, steps, *settings), data)
        if stop:
            return math.nan, run.seconds
        loss = validation_loss(run.opt.eval_params(run.model), self.corpus, self.size)
        return loss if math.isfinite(loss) else math.inf, run.seconds


def tune(task: Task) -> tuple[float, float]:
    """AdamW's rate and b1, each better than both of its neighbours in the grid."""

    def loss(at: tuple[int, int]) -> float:
        if not (0 <= at[0] < len(RATES) and 0 <= at[1] < len(MOMENTA)):
            raise ValueError("AdamW's best setting is at the edge of the grid. Widen it.")
        return task.loss(OptaxAdamW, TUNING_SEED, task.steps, RATES[at[0]], MOMENTA[at[1]])

    best, moves = (13, 3), ((1, 0), (-1, 0), (0, -1), (0, 1))
    while True:
        around = ((best[0] + i, best[1] + j) for i, j in moves)
        if (better := next((at for at in around if loss(at) < loss(best)), None)) is None:
            return RATES[best[0]], MOMENTA[best[1]]
        best = better


def shortest(task: Task, target: float) -> int:
    """The steps of the preset's shortest schedule that reaches `target`, or of its longest."""
    ladder, at = [round(share * task.steps) for share in LENGTHS], LENGTHS.index(0.45)

    def reaches(at: int) -> bool:
        return statistics.mean(task.losses(task.preset, ladder[at])) <= target

    while not reaches(at) and at + 1 < len(ladder):
        at += 1
    while at > 0 and reaches(at - 1):
        at -= 1
    return ladder[at]


def compare(task: Task) -> dict[str, Any]:
    tuned = tune(task)
    baseline = task.losses(OptaxAdamW, task.steps, *tuned)
    steps = shortest(task, statistics.mean(baseline))
    return {
        "AdamW's rate, b1": tuned,
        "AdamW's steps": task.steps,
        "AdamW's loss": _spread(baseline),
        "Preset's steps": steps,
        "Preset's loss": _spread(task.losses(task.preset, steps)),
    }


def sensitivity(task: Task) -> dict[str, str]:
    """The losses after AdamW's number of steps, on one seed."""
    same = SEEDS[0], task.steps
    losses = {"AdamW": task.loss(OptaxAdamW, *same, *tune(task))}
    losses |= {f"rate_scale={x}": task.loss(task.preset, *same, x) for x in (0.5, 2.0)}
    return {f"Equal steps, {name}": f"{loss:.3f}" for name, loss in losses.items()}


def timing(task: Task, row: dict[str, Any]) -> dict[str, str]:
    runs = (OptaxAdamW, task.steps, *row["AdamW's rate, b1"]), (task.preset, row["Preset's steps"])
    compiling = [task.run(build, 0, *rest, stop=2)[1] for build, *rest in runs]
    # The two take turns, so that a drift in the machine's speed falls on both alike.
    rounds = [
        [
            task.run(build, 0, steps, *rest, stop=BURST)[1] * steps / BURST
            for build, steps, *rest in runs
        ]
        for _ in range(ROUNDS)
    ]
    adamw, ours = map(statistics.median, zip(*rounds, strict=True))
    return {
        "Seconds: AdamW, preset": f"{adamw:.1f}, {ours:.1f}",
        "Speed-up": f"{adamw / ours:.2f}x",
        "Compilation: AdamW, preset": "{:.1f}, {:.1f}".format(*compiling),
    }


def _spread(losses: list[float]) -> str:
    return f"{statistics.mean(losses):.3f} ± {(max(losses) - min(losses)) / 2:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=("tune", "compare", "time"))
    parser.add_argument("text", type=Path, help="any UTF-8 text file")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args()

    digest = hashlib.sha256(args.text.read_bytes()).hexdigest()[:8]
    folder = args.results / f"time_to_loss_{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in args.models:
        size, steps = MODELS[name]
        task = TextTask(steps, folder / f"{name}.json", load(args.text, size.words), size)
        if args.stage == "tune":
            row = {"AdamW's rate, b1": tune(task)}
        else:
            row = compare(task)
            row |= timing(task, row) if args.stage == "time" else sensitivity(task)
        print(name, *(f"  {label}: {value}" for label, value in row.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
