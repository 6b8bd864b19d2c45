"""The traced preset against tuned `optax.adamw`, on two models of bare arrays.

    python -m benchmarks.traced_preset compare input.txt

The models are a mixture of experts on a text, and a vision transformer on scikit-learn's digits.
Nothing is declared: `init` reads both from their loss. The method is that of `time_to_loss`.
"""

import argparse
import dataclasses
import hashlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree
from sklearn.datasets import load_digits

import eqopt

from . import transformer
from .time_to_loss import Task, compare, tune

STEPS = 400
WIDTH, DEPTH, HEADS = 32, 2, 2
EXPERTS, CHOSEN, BALANCE = 4, 2, 0.01
TEXT = transformer.Size(context=32, batch=16)
IMAGES, SIDE, PATCH, NOISE = 48, 12, 4, 0.1

Batch = tuple[np.ndarray, np.ndarray]  # inputs and labels


def _keys(key: PRNGKeyArray) -> Iterator[PRNGKeyArray]:
    return iter(jax.random.split(key, 64))


def _matrix(keys: Iterator[PRNGKeyArray], *shape: int) -> Array:
    return jax.random.normal(next(keys), shape) / math.sqrt(shape[-2])


def _table(keys: Iterator[PRNGKeyArray], rows: int) -> Array:
    return 0.5 * jax.random.normal(next(keys), (rows, WIDTH))


def _block(keys: Iterator[PRNGKeyArray], *experts: int) -> dict[str, Array]:
    return {
        "attention_gain": jnp.ones(WIDTH),
        "qkv": _matrix(keys, WIDTH, 3 * WIDTH),
        "out": _matrix(keys, WIDTH, WIDTH),
        "mlp_gain": jnp.ones(WIDTH),
        "up": _matrix(keys, *experts, WIDTH, 2 * WIDTH),
        "down": _matrix(keys, *experts, 2 * WIDTH, WIDTH),
    }


def _norm(x: Array, gain: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * gain


def _attention(block: dict[str, Array], x: Array, is_causal: bool) -> Array:
    qkv = _norm(x, block["attention_gain"]) @ block["qkv"]
    q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=is_causal)
    return attended.reshape(x.shape) @ block["out"]


def mixture_of_experts(vocabulary: int, key: PRNGKeyArray) -> PyTree:
    keys = _keys(key)
    blocks = [
        _block(keys, EXPERTS) | {"router": _matrix(keys, WIDTH, EXPERTS)} for _ in range(DEPTH)
    ]
    return {
        "tokens": _table(keys, vocabulary),
        "positions": _table(keys, TEXT.context),
        "blocks": blocks,
        "gain": jnp.ones(WIDTH),
        "head": _matrix(keys, WIDTH, vocabulary),
    }


def text_losses(model: PyTree, batch: Batch) -> tuple[Array, Array]:
    """The cross-entropy, and the penalty that balances the experts' loads."""
    tokens, labels = batch
    x, imbalance = model["tokens"][tokens] + model["positions"], jnp.zeros(())
    for block in model["blocks"]:
        x += _attention(block, x, is_causal=True)
        h = _norm(x, block["mlp_gain"])
        odds = jax.nn.softmax(h @ block["router"])
        is_chosen = jax.nn.one_hot(jax.lax.top_k(odds, CHOSEN)[1], EXPERTS).sum(-2)
        hidden = jax.nn.relu(jnp.einsum("btd,edf->ebtf", h, block["up"]))
        outputs = jnp.einsum("ebtf,efd->ebtd", hidden, block["down"])
        x += jnp.sum(outputs * jnp.moveaxis(odds * is_chosen, -1, 0)[..., None], 0)
        imbalance += EXPERTS / CHOSEN * jnp.sum(odds.mean((0, 1)) * is_chosen.mean((0, 1)))
    logits = _norm(x, model["gain"]) @ model["head"]
    return _cross_entropy(logits, labels), BALANCE * imbalance


def vision_transformer(key: PRNGKeyArray) -> PyTree:
    keys = _keys(key)
    return {
        "patches": _matrix(keys, PATCH**2, WIDTH),
        "class_token": _table(keys, 1),
        "positions": _table(keys, 1 + (SIDE // PATCH) ** 2),
        "blocks": [_block(keys) for _ in range(DEPTH)],
        "gain": jnp.ones(WIDTH),
        "head": _matrix(keys, WIDTH, 10),
    }


def image_losses(model: PyTree, batch: Batch) -> tuple[Array, Array]:
    images, labels = batch
    grid = images.reshape(len(images), SIDE // PATCH, PATCH, SIDE // PATCH, PATCH)
    x = grid.swapaxes(2, 3).reshape(len(images), -1, PATCH**2) @ model["patches"]
    class_tokens = jnp.broadcast_to(model["class_token"], (len(x), 1, WIDTH))
    x = jnp.concatenate([class_tokens, x], axis=1) + model["positions"]
    for block in model["blocks"]:
        x += _attention(block, x, is_causal=False)
        x += jax.nn.relu(_norm(x, block["mlp_gain"]) @ block["up"]) @ block["down"]
    logits = _norm(x[:, 0], model["gain"]) @ model["head"]
    return _cross_entropy(logits, labels), jnp.zeros(())


def _cross_entropy(logits: Array, labels: np.ndarray) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def text_batches(tokens: np.ndarray, count: int, seed: int) -> list[Batch]:
    return [(x[:, :-1], x[:, 1:]) for x in transformer.batches(tokens, TEXT, count, seed)]


def image_batches(digits: Batch, count: int, seed: int) -> list[Batch]:
    """Each 8 x 8 digit lies at a random place on a larger, noisy canvas."""
    rng, margin = np.random.default_rng(seed), SIDE - 8
    padded = np.pad(digits[0] / 16, [(0, 0), (margin, margin), (margin, margin)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (SIDE, SIDE), axis=(1, 2))
    picks = rng.integers(len(padded), size=(count, IMAGES))
    images = windows[picks, *rng.integers(margin + 1, size=(2, count, IMAGES))]
    images = (images + NOISE * rng.normal(size=images.shape)).astype(np.float32)
    return list(zip(images, digits[1][picks], strict=True))


@eqx.filter_jit(donate="all-except-first")
def _train_step(batch: Batch, losses: Callable, model: PyTree, opt: Any) -> tuple[PyTree, Any]:
    return opt.step(jax.grad(lambda model: sum(losses(model, batch)))(model), model)


@dataclasses.dataclass(frozen=True)
class TracedTask(Task):
    model: Callable[[PRNGKeyArray], PyTree]
    losses_of: Callable[[PyTree, Batch], tuple[Array, Array]]
    batches: Callable[[Any, int, int], list[Batch]]
    training: Any
    held_out: Any

    def preset(self, model: Any, steps: int, rate_scale: float = 1.0) -> eqopt.AbstractOptimizer:
        (batch,) = self.batches(self.training, 1, 0)
        template = eqopt.presets.transformer(steps, rate_scale=rate_scale)
        return template.init(model, trace=lambda model: self.losses_of(model, batch))

    def run(
        self, build: Any, seed: int, steps: int, *settings: float, stop: int | None = None
    ) -> tuple[float, float]:
        model = self.model(jax.random.key(seed))
        opt = build(model, steps, *settings)
        data = self.batches(self.training, steps, seed)[:stop]
        start = time.perf_counter()
        for batch in data:
            model, opt = _train_step(batch, self.losses_of, model, opt)
        jax.block_until_ready(model)
        seconds = time.perf_counter() - start

        held_out = self.batches(self.held_out, transformer.VALIDATION_BATCHES, 0)
        loss = float(np.mean([jax.jit(self.losses_of)(model, batch)[0] for batch in held_out]))
        return loss if math.isfinite(loss) else math.inf, seconds


def tasks(text: Path, folder: Path) -> dict[str, TracedTask]:
    corpus = transformer.load(text)
    digits = load_digits()
    is_held_out = np.arange(len(digits.target)) % 5 == 0
    return {
        "Mixture of experts": TracedTask(
            STEPS,
            folder / "mixture_of_experts.json",
            lambda key: mixture_of_experts(corpus.vocabulary, key),
            text_losses,
            text_batches,
            corpus.train,
            corpus.validation,
        ),
        "Vision transformer": TracedTask(
            STEPS,
            folder / "vision_transformer.json",
            vision_transformer,
            image_losses,
            image_batches,
            (digits.images[~is_held_out], digits.target[~is_held_out]),
            (digits.images[is_held_out], digits.target[is_held_out]),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=("tune", "compare"))
    parser.add_argument("text", type=Path, help="any UTF-8 text file")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args()

    digest = hashlib.sha256(args.text.read_bytes()).hexdigest()[:8]
    folder = args.results / f"traced_preset_{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, task in tasks(args.text, folder).items():
        row = {"AdamW's rate, b1": tune(task)} if args.stage == "tune" else compare(task)
        print(name, *(f"  {label}: {value}" for label, value in row.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
