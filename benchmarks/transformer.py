"""A small character transformer, its data and its training loop, for the benchmarks.

    python -m benchmarks.transformer input.txt

trains it once with AdamW and prints the validation loss.
"""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

import eqopt

Batch = Int[np.ndarray | Array, "batch context+1"]

VALIDATION_BATCHES = 32


@dataclasses.dataclass(frozen=True)
class Size:
    """The model and its batches. At width 64, every matrix has 4,096 elements or more."""

    depth: int = 2
    width: int = 64
    heads: int = 2
    context: int = 64
    batch: int = 32


class Corpus(NamedTuple):
    """A text as character indices. The last tenth is held out."""

    train: Int[np.ndarray, " length"]
    validation: Int[np.ndarray, " held_out"]
    vocabulary: int


def load(path: str | Path) -> Corpus:
    text = Path(path).read_text(encoding="utf-8")
    characters, tokens = np.unique([ord(c) for c in text], return_inverse=True)
    train, validation = np.split(tokens.astype(np.int32), [len(tokens) * 9 // 10])
    return Corpus(train, validation, len(characters))


def batches(
    tokens: Int[np.ndarray, " length"], size: Size, count: int, seed: int
) -> Int[np.ndarray, "count batch context+1"]:
    """Random windows, each one character longer than the context."""
    if len(tokens) <= size.context:
        raise ValueError(f"{len(tokens)} characters are too few for a context of {size.context}.")
    rng = np.random.default_rng(seed)
    starts = rng.integers(len(tokens) - size.context, size=(count, size.batch, 1))
    return tokens[starts + np.arange(size.context + 1)]


class Block(eqx.Module):
    attention_norm: eqx.nn.RMSNorm
    attention: eqx.nn.MultiheadAttention
    mlp_norm: eqx.nn.RMSNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, size: Size, key: PRNGKeyArray):
        keys = jax.random.split(key, 3)
        self.attention_norm = eqx.nn.RMSNorm(size.width, use_bias=False)
        self.attention = eqx.nn.MultiheadAttention(size.heads, size.width, key=keys[0])
        self.mlp_norm = eqx.nn.RMSNorm(size.width, use_bias=False)
        self.up = eqx.nn.Linear(size.width, 4 * size.width, key=keys[1])
        self.down = eqx.nn.Linear(4 * size.width, size.width, key=keys[2])

    def __call__(self, x: Float[Array, "context width"]) -> Float[Array, "context width"]:
        h = jax.vmap(self.attention_norm)(x)
        x = x + self.attention(h, h, h, mask=jnp.tri(len(x), dtype=bool))
        h = jax.vmap(self.mlp_norm)(x)
        return x + jax.vmap(self.down)(jax.nn.relu(jax.vmap(self.up)(h)))


class Transformer(eqx.Module):
    """A pre-norm decoder with learnt positions."""

    tokens: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.RMSNorm
    head: eqx.nn.Linear

    def __init__(self, vocabulary: int, size: Size, key: PRNGKeyArray):
        keys = jax.random.split(key, size.depth + 3)

        def embedding(rows: int, key: PRNGKeyArray) -> eqx.nn.Embedding:
            # The usual 0.02 would slow AdamW down on a model this small.
            return eqx.nn.Embedding(weight=0.5 * jax.random.normal(key, (rows, size.width)))

        self.tokens = embedding(vocabulary, keys[0])
        self.positions = embedding(size.context, keys[1])
        self.blocks = [Block(size, key) for key in keys[3:]]
        self.norm = eqx.nn.RMSNorm(size.width, use_bias=False)
        self.head = eqx.nn.Linear(size.width, vocabulary, key=keys[2])

    def __call__(self, text: Int[Array, " context"]) -> Float[Array, "context vocabulary"]:
        x = jax.vmap(self.tokens)(text) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


def cast(model: PyTree, dtype: Any) -> PyTree:
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, model)


def loss_fn(model: Transformer, batch: Batch) -> Float[Array, ""]:
    """Nats per character, computed in float32 however the weights are held."""
    logits = jax.vmap(cast(model, jnp.float32))(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


_compiled_loss = eqx.filter_jit(loss_fn)


def validation_loss(model: Transformer, corpus: Corpus, size: Size) -> float:
    """The loss on held-out batches, which are the same on every call."""
    held_out = batches(corpus.validation, size, VALIDATION_BATCHES, seed=0)
    return float(np.mean([_compiled_loss(model, batch) for batch in held_out]))


@eqx.filter_jit(donate="all-except-first")
def train_step(batch: Batch, model: Transformer, opt: Any) -> tuple[Transformer, Any]:
    return opt.step(eqx.filter_grad(loss_fn)(model, batch), model)


class Run(NamedTuple):
    model: Transformer
    opt: Any
    seconds: float


def train(model: Transformer, opt: Any, data: Int[np.ndarray, "steps batch context+1"]) -> Run:
    """One step per batch. It consumes `model` and `opt`, whose buffers are donated.

    `opt` is any PyTree with eqopt's `step`. The time includes compilation, unless an
    earlier call had the same structure.
    """
    jax.block_until_ready((model, opt))
    start = time.perf_counter()
    for batch in data:
        model, opt = train_step(batch, model, opt)
    jax.block_until_ready((model, opt))
    return Run(model, opt, time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the character transformer with AdamW.")
    parser.add_argument("text", type=Path, help="any UTF-8 text file")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    corpus, size = load(args.text), Size()
    model = Transformer(corpus.vocabulary, size, jax.random.key(0))
    data = batches(corpus.train, size, args.steps, seed=0)
    run = train(model, eqopt.AdamW(3e-3).init(model), data)
    loss = validation_loss(run.model, corpus, size)
    print(f"validation loss {loss:.4f} after {args.steps} steps and {run.seconds:.1f} s")


if __name__ == "__main__":
    main()
