"""Small transformers, their data and their training loop, for the benchmarks.

    python -m benchmarks.transformer input.txt

trains the default one once with AdamW and prints the validation loss.
"""

import argparse
import collections
import dataclasses
import re
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple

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
    """The model and its batches. At width 64, every matrix has 4,096 elements or more.

    The styles, all with pre-norm blocks:
    - plain: RMSNorm, ReLU, learnt positions, embeddings of deviation 0.5.
    - gpt2: LayerNorm, GELU, fused QKV, positions in a bare array, all weights of deviation 0.02.
    - llama: RMSNorm, SwiGLU, rotary positions, no biases, Equinox's own initial weights.
    """

    depth: int = 2
    width: int = 64
    heads: int = 2
    context: int = 64
    batch: int = 32
    style: Literal["plain", "gpt2", "llama"] = "plain"
    tied: bool = False
    words: int = 0  # that have a token of their own


class Corpus(NamedTuple):
    """A text as token indices. The last tenth is held out."""

    train: Int[np.ndarray, " length"]
    validation: Int[np.ndarray, " held_out"]
    vocabulary: int


def load(path: str | Path, words: int = 0) -> Corpus:
    """A token for each of the commonest `words`, with its space. The rest is spelt out."""
    text = Path(path).read_text(encoding="utf-8")
    pieces = re.findall(r" ?\w+|\W", text)
    counts = collections.Counter(piece for piece in pieces if len(piece) > 1)
    vocabulary = sorted(set(text)) + [word for word, _ in counts.most_common(words)]
    index = {token: i for i, token in enumerate(vocabulary)}
    tokens = [index[x] for piece in pieces for x in ([piece] if piece in index else piece)]
    train, validation = np.split(np.array(tokens, np.int32), [len(tokens) * 9 // 10])
    return Corpus(train, validation, len(vocabulary))


def batches(
    tokens: Int[np.ndarray, " length"], size: Size, count: int, seed: int
) -> Int[np.ndarray, "count batch context+1"]:
    """Random windows, each one token longer than the context."""
    if len(tokens) <= size.context:
        raise ValueError(f"{len(tokens)} tokens are too few for a context of {size.context}.")
    rng = np.random.default_rng(seed)
    starts = rng.integers(len(tokens) - size.context, size=(count, size.batch, 1))
    return tokens[starts + np.arange(size.context + 1)]


def _norm(size: Size) -> eqx.nn.LayerNorm | eqx.nn.RMSNorm:
    if size.style == "gpt2":
        return eqx.nn.LayerNorm(size.width)
    return eqx.nn.RMSNorm(size.width, use_bias=False)


def _linear(inputs: int, outputs: int, size: Size, key: PRNGKeyArray) -> eqx.nn.Linear:
    layer = eqx.nn.Linear(inputs, outputs, use_bias=size.style != "llama", key=key)
    if size.style != "gpt2":
        return layer
    new = 0.02 * jax.random.normal(key, (outputs, inputs)), jnp.zeros(outputs)
    return eqx.tree_at(lambda x: (x.weight, x.bias), layer, new)


def _rotate(x: Float[Array, "heads context size"]) -> Float[Array, "heads context size"]:
    _, context, size = x.shape
    angles = np.outer(np.arange(context), 1e4 ** -np.linspace(0, 1, size // 2, endpoint=False))
    cos, sin = (f(angles).astype(x.dtype)[None] for f in (np.cos, np.sin))
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class FusedAttention(eqx.Module):
    qkv: eqx.nn.Linear
    out: eqx.nn.Linear
    size: Size = eqx.field(static=True)

    def __init__(self, size: Size, key: PRNGKeyArray):
        keys = jax.random.split(key)
        self.qkv = _linear(size.width, 3 * size.width, size, keys[0])
        self.out = _linear(size.width, size.width, size, keys[1])
        self.size = size

    def __call__(self, x: Float[Array, "context width"], mask: Array) -> Array:
        q, k, v = (
            jax.vmap(self.qkv)(x).reshape(len(x), 3, self.size.heads, -1).transpose(1, 2, 0, 3)
        )
        if self.size.style == "llama":
            q, k = _rotate(q), _rotate(k)
        scores = jnp.where(mask[None], q @ k.mT / q.shape[-1] ** 0.5, -jnp.inf)
        return jax.vmap(self.out)((jax.nn.softmax(scores) @ v).swapaxes(0, 1).reshape(x.shape))


class Block(eqx.Module):
    attention_norm: eqx.nn.LayerNorm | eqx.nn.RMSNorm
    attention: eqx.nn.MultiheadAttention | FusedAttention
    mlp_norm: eqx.nn.LayerNorm | eqx.nn.RMSNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    gate: eqx.nn.Linear | None
    style: str = eqx.field(static=True)

    def __init__(self, size: Size, key: PRNGKeyArray):
        keys, is_gated = jax.random.split(key, 4), size.style == "llama"
        hidden = (2 if is_gated else 4) * size.width
        self.attention_norm, self.mlp_norm = _norm(size), _norm(size)
        if size.style == "plain":
            self.attention = eqx.nn.MultiheadAttention(size.heads, size.width, key=keys[0])
        else:
            self.attention = FusedAttention(size, keys[0])
        self.up = _linear(size.width, hidden, size, keys[1])
        self.down = _linear(hidden, size.width, size, keys[2])
        self.gate = _linear(size.width, hidden, size, keys[3]) if is_gated else None
        self.style = size.style

    def __call__(self, x: Float[Array, "context width"]) -> Float[Array, "context width"]:
        h, mask = jax.vmap(self.attention_norm)(x), jnp.tri(len(x), dtype=bool)
        if isinstance(self.attention, FusedAttention):
            x = x + self.attention(h, mask)
        else:
            x = x + self.attention(h, h, h, mask=mask)
        h = jax.vmap(self.mlp_norm)(x)
        up = jax.vmap(self.up)(h)
        if self.gate is not None:
            h = jax.nn.silu(jax.vmap(self.gate)(h)) * up
        else:
            h = jax.nn.gelu(up) if self.style == "gpt2" else jax.nn.relu(up)
        return x + jax.vmap(self.down)(h)


class Transformer(eqx.Module):
    tokens: eqx.nn.Embedding
    positions: eqx.nn.Embedding | Float[Array, "context width"] | None
    blocks: list[Block]
    norm: eqx.nn.LayerNorm | eqx.nn.RMSNorm
    head: eqx.nn.Linear | None

    def __init__(self, vocabulary: int, size: Size, key: PRNGKeyArray):
        keys = jax.random.split(key, size.depth + 3)
        deviation = {"plain": 0.5, "gpt2": 0.02, "llama": 1.0}[size.style]
        tokens, positions = (
            deviation * jax.random.normal(key, (rows, size.width))
            for key, rows in zip(keys, (vocabulary, size.context), strict=False)
        )
        self.tokens = eqx.nn.Embedding(weight=tokens)
        by_style = {"plain": eqx.nn.Embedding(weight=positions), "gpt2": positions, "llama": None}
        self.positions = by_style[size.style]
        self.blocks = [Block(size, key) for key in keys[3:]]
        self.norm = _norm(size)
        self.head = None if size.tied else _linear(size.width, vocabulary, size, keys[2])

    def __call__(self, text: Int[Array, " context"]) -> Float[Array, "context vocabulary"]:
        x = jax.vmap(self.tokens)(text)
        if self.positions is not None:
            x = x + getattr(self.positions, "weight", self.positions)
        for block in self.blocks:
            x = block(x)
        x = jax.vmap(self.norm)(x)
        return x @ self.tokens.weight.T if self.head is None else jax.vmap(self.head)(x)


def cast(model: PyTree, dtype: Any) -> PyTree:
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, model)


def loss_fn(model: Transformer, batch: Batch) -> Float[Array, ""]:
    """Nats per token, computed in float32 however the weights are held."""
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
