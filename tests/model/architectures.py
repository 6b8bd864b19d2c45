"""Small models of bare arrays in many styles, each with the right role and axes of every array."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import eqopt

B, T, D, F, V, H, K, E, L, M = 2, 5, 8, 12, 11, 2, 4, 3, 6, 7
IDS = np.arange(B * T).reshape(B, T)
X = np.ones((B, T, D), np.float32)
IMAGES = np.ones((B, 8, 8, 3), np.float32)


class Architecture(NamedTuple):
    function: Callable
    arrays: dict  # by name: the shape, and the role and axes as summary() prints them

    @property
    def model(self):
        return {name: jax.ShapeDtypeStruct(x[0], np.float32) for name, x in self.arrays.items()}


ARCHITECTURES = {}
UNDECLARED = None


def architecture(name=None, **arrays):
    def register(function):
        ARCHITECTURES[name or function.__name__] = Architecture(function, arrays)
        return function

    return register


def variant(name, function, **arrays):
    architecture(name, **arrays)(function)


def stacked(count, arrays):
    return {
        name: ((count, *shape), text.replace(" ", " stack ", 1).removesuffix(" -"))
        for name, (shape, text) in arrays.items()
    }


def matrix(*shape, axes="in out"):
    return shape, f"MATRIX {axes}"


def head(*shape, axes="in out"):
    return shape, f"HEAD {axes}"


def table(*shape, axes="in out"):
    return shape, f"EMBEDDING {axes}"


def bias(*shape, axes="out"):
    return shape, f"BIAS {axes}"


def gain(*shape, axes="out"):
    return shape, f"NORM {axes}"


def other(*shape, axes="out"):
    return shape, f"OTHER {axes}"


def norm(x):
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def cross_entropy(logits, labels=IDS):
    return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1))


def attend(q, k, v):
    scores = jnp.einsum("bthk,bshk->bhts", q, k) / np.sqrt(K)
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf)
    return jnp.einsum("bhts,bshk->bthk", jax.nn.softmax(scores), v)


def rotate(x):
    a, b = jnp.split(x, 2, -1)
    angles = np.ones((T, 1, K // 2), np.float32)
    return jnp.concatenate([a * angles - b, b * angles + a], -1)


def in_heads(x):
    return x.reshape(*x.shape[:2], H, K)


# Transformers.

BLOCK = {
    "gain": gain(D),
    "shift": bias(D),
    "qkv": matrix(D, 3 * D, axes="in 3*out"),
    "qkv_bias": bias(3 * D),
    "out": matrix(D, D),
    "up": matrix(2 * F, D, axes="2*out in"),
    "down": matrix(F, D),
    "down_bias": bias(D),
}
ENDS = {"tokens": table(V, D), "positions": table(2 * T, D), "head": head(D, V)}
SPLITS = {
    "split": lambda x: map(in_heads, jnp.split(x, 3, -1)),
    "slices": lambda x: [in_heads(x[..., i * D : (i + 1) * D]) for i in range(3)],
    "unstack": lambda x: jnp.unstack(x.reshape(*x.shape[:2], 3, H, K), axis=2),
    "unpack": lambda x: x.reshape(*x.shape[:2], 3, H, K).transpose(2, 0, 1, 3, 4),
    "heads": lambda x: jnp.split(x.reshape(*x.shape[:2], 3 * H, K), 3, 2),
}


def block(p, x, split=SPLITS["split"], attention=attend):
    q, k, v = split((norm(x) * (1 + p["gain"]) + p["shift"]) @ p["qkv"] + p["qkv_bias"])
    x = x + attention(q, k, v).reshape(x.shape) @ p["out"]
    gate, value = jnp.split(jnp.einsum("fd,btd->btf", p["up"], norm(x)), 2, -1)
    return x + (jax.nn.silu(gate) * value) @ p["down"] + p["down_bias"]


def embedded(p):
    return p["tokens"][IDS] + p["positions"][:T]


def gpt(p, block=block):
    return norm(block(p, embedded(p))) @ p["head"]


def layers(p):
    return {name: p[name] for name in BLOCK}


def scanned(p, x):
    return lax.scan(jax.checkpoint(lambda x, layer: (block(layer, x), x)), x, layers(p))[0]


def indexed(p, x):
    for i in range(L):
        x = block({name: array[i] for name, array in layers(p).items()}, x)
    return x


def counted(p, x):
    return lax.fori_loop(0, L, lambda i, x: block(jax.tree.map(lambda a: a[i], layers(p)), x), x)


def in_bfloat16(p):
    return gpt(jax.tree.map(lambda x: x.astype(jnp.bfloat16), p)).astype(jnp.float32)


def with_penalties(p):
    penalty = sum(jnp.sum((x - np.ones(x.shape, np.float32)) ** 2) for x in p.values())
    penalty += sum(jnp.vdot(x, x) + jnp.abs(x).mean() for x in p.values())
    penalty += jnp.linalg.norm(p["out"] @ p["out"].T - jnp.eye(D)) + jnp.linalg.norm(p["down"], 2)
    return cross_entropy(gpt(p)) + 0.1 * penalty


def with_aux(p):
    hidden = block(p, embedded(p))
    logits = hidden @ p["head"]
    accuracy = jnp.mean(logits.argmax(-1) == IDS)
    return (
        cross_entropy(logits),
        hidden,
        {"hidden": hidden.argmax(), "accuracy": accuracy, "name": "run", "p": p},
    )


def in_chunks(p):
    def add(total, chunk):
        return total + cross_entropy(chunk[0] @ p["head"], chunk[1]), None

    return lax.scan(add, 0.0, (block(p, embedded(p)), IDS))[0]


def in_microbatches(p):
    def loss(p, ids):
        return cross_entropy(block(p, p["tokens"][ids] + p["positions"][:T]) @ p["head"], ids)

    return eqopt.microbatched(loss, 1)(p, IDS)


def on_a_mesh(p):
    def loss(p, ids):
        logits = block(p, p["tokens"][ids] + p["positions"][:T]) @ p["head"]
        return lax.pmean(cross_entropy(logits, ids), "data")

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "data")
    return jax.shard_map(loss, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())(
        p, IDS
    )


def with_sparse_attention(p):
    def attention(q, k, v):
        scores = jnp.einsum("bthk,bshk->bhts", q, k)
        scores = jnp.where(scores >= lax.top_k(scores, 2)[0][..., -1:], scores, -jnp.inf)
        return jnp.einsum("bhts,bshk->bthk", jax.nn.softmax(scores), v)

    return gpt(p, lambda p, x: block(p, x, attention=attention))


def in_a_branch(p, x):
    return lax.cond(x.sum() > 0, block, lambda p, x: x, p, x)


def until_settled(p, x):
    return lax.while_loop(lambda x: x.sum() > 0, lambda x: block(p, x), x)


@jax.custom_vjp
def custom_block(p, x):
    return block(p, x)


custom_block.defvjp(lambda p, x: jax.vjp(block, p, x), lambda pullback, g: pullback(g))

for style, split in SPLITS.items():
    variant(f"gpt_{style}", lambda p, s=split: gpt(p, lambda p, x: block(p, x, s)), **BLOCK, **ENDS)
for run in scanned, indexed, counted:
    variant(f"gpt_{run.__name__}", lambda p, run=run: gpt(p, run), **stacked(L, BLOCK), **ENDS)
for run in in_a_branch, until_settled, custom_block:
    variant(f"gpt_{run.__name__}", lambda p, run=run: gpt(p, run), **BLOCK, **ENDS)
for function in (
    in_bfloat16,
    with_penalties,
    with_aux,
    in_chunks,
    in_microbatches,
    on_a_mesh,
    with_sparse_attention,
):
    variant(f"gpt_{function.__name__}", function, **BLOCK, **ENDS)
variant("gpt_ensemble", jax.vmap(gpt), **stacked(M, BLOCK | ENDS))
variant("gpt_mapped_ensemble", lambda p: lax.map(gpt, p), **stacked(M, BLOCK | ENDS))
variant(
    "gpt_scanned_ensemble",
    lambda p: jax.vmap(lambda p: cross_entropy(gpt(p, scanned)))(p).mean(),
    **stacked(M, stacked(L, BLOCK) | ENDS),
)


@architecture(**BLOCK, tokens=table(V, D), positions=table(1, T, D, axes="in in out"))
def tied(p):
    x = jax.nn.one_hot(IDS, V) @ p["tokens"] * np.sqrt(D) + p["positions"]
    return block(p, x, attention=jax.nn.dot_product_attention) @ p["tokens"].T


@architecture(tokens=table(V, D), w=matrix(D, D))
def tied_with_no_other_table(p):
    return jnp.tanh(p["tokens"][IDS] @ p["w"]) @ p["tokens"].T


@architecture(tokens=table(V, D))
def tied_with_no_matrix(p):
    return p["tokens"][IDS] @ p["tokens"].T


@architecture(
    tokens=table(D, V, axes="out in"),
    types=table(3, D),
    q=matrix(D, H, K, axes="in out out"),
    q_bias=bias(H, K, axes="out out"),
    q_gain=gain(H, K, axes="out out"),
    kv=matrix(2, H, D, K, axes="2*out out in out"),
    out=matrix(H, K, D, axes="in in out"),
    temperature=other(axes="-"),
    head=head(V, D, axes="out in"),
)
def kernels_of_rank_3(p):
    x = jnp.take(p["tokens"].T, IDS, axis=0) + p["types"][0]
    q = norm(jnp.einsum("btd,dhk->bthk", x, p["q"]) + p["q_bias"]) * p["q_gain"]
    k, v = jnp.einsum("btd,chdk->cbthk", x, p["kv"])
    x += jnp.einsum("bthk,hkd->btd", attend(rotate(q), rotate(k), v), p["out"])
    return x @ p["head"].T * p["temperature"]


@architecture(
    interleaved=matrix(D, 3 * D),
    uneven=matrix(D, 2 * D),
    q=matrix(D, D),
    k=matrix(D, D),
    fused=matrix(D, 2 * D, axes="in 2*out"),
    out=matrix(D, D),
    head=head(D // 2, V),
)
def splits_that_are_no_matrices(p):
    q, k, v = jnp.split((X @ p["interleaved"]).reshape(B, T, H, 3 * K), 3, -1)
    x = X + attend(q, k, v).reshape(X.shape)
    q, k, v = jnp.split(x @ p["uneven"], [D, D + K], -1)
    x += attend(in_heads(q), *(jnp.repeat(y[:, :, None], H, 2) for y in (k, v))).reshape(X.shape)
    q, k = jnp.split(x @ jnp.concatenate([p["q"], p["k"]], 1), 2, -1)
    v, gate = (x @ half for half in jnp.split(p["fused"], 2, 1))
    x += (attend(*(rotate(in_heads(y)) for y in (q, k, v))).reshape(X.shape) * gate) @ p["out"]
    return jnp.multiply(*jnp.split(x, 2, -1)) @ p["head"]


@architecture(
    tokens=table(V, D),
    distances=table(7, H),
    q=matrix(D, D),
    k=matrix(H, D, K, axes="out in out"),
    offset=bias(H, K, axes="out out"),
    mix=matrix(T, T),
    head=head(D, V),
)
def relative_attention(p):
    x = p["tokens"][IDS]
    q, k = in_heads(x @ p["q"]) + p["offset"], jnp.einsum("btd,hdk->bthk", x, p["k"])
    scores = jnp.einsum("bthk,bshk->btsh", q, k) + p["distances"][np.eye(T, dtype=int)]
    x = jnp.einsum("btsh,bshk->bthk", jax.nn.softmax(scores, 2), k).reshape(x.shape)
    return (x.mT @ p["mix"]).mT @ p["head"]


def rotate_by_a_swap(x):
    a, b = jnp.split(x, 2, -1)
    return x * np.ones(K, np.float32) + jnp.concatenate([-b, a], -1) * np.ones(K, np.float32)


def rotate_a_stack(x):
    a, b = jnp.unstack(x.reshape(*x.shape[:-1], 2, K // 2), axis=-2)
    return jnp.stack([a - 2 * b, b + 2 * a], -2).reshape(x.shape)


def rotate_as_complex(x):
    z = lax.complex(x[..., : K // 2], x[..., K // 2 :]) * np.ones(K // 2, np.complex64)
    return jnp.concatenate([z.real, z.imag], -1)


def rotate_half_of_it(x):
    a, b = jnp.split(x[..., : K // 2], 2, -1)
    return jnp.concatenate([jnp.concatenate([a - b, b + a], -1), x[..., K // 2 :]], -1)


def multi_query_attention(p, rotate):
    q, k = rotate(in_heads(X @ p["q"])), rotate((X @ p["k"])[:, :, None])
    x = jax.nn.dot_product_attention(q, k, (X @ p["v"])[:, :, None]).reshape(X.shape)
    q, k, v = jnp.split((x @ p["qkv"])[:, :, None], 3, -1)
    x = attend(rotate(q), rotate(k), v)
    cache = jnp.stack(jnp.split(x @ p["kv"], 2, -1))
    return attend(x, *cache) @ p["head"]


for function in rotate, rotate_by_a_swap, rotate_a_stack, rotate_as_complex, rotate_half_of_it:
    variant(
        f"one_head_{function.__name__}",
        functools.partial(multi_query_attention, rotate=function),
        q=matrix(D, D),
        k=matrix(D, K),
        v=matrix(D, K),
        qkv=matrix(D, 3 * K, axes="in 3*out"),
        kv=matrix(K, 2 * K, axes="in 2*out"),
        head=head(K, V),
    )


@architecture(
    qkv=matrix(3, D, H, K, axes="3*out in out out"),
    gate=matrix(D, H),
    out=head(H, K, D, axes="in in out"),
)
def attention_with_gated_heads(p):
    q, k, v = jnp.einsum("btd,cdhk->cbthk", X, p["qkv"])
    gates = jax.nn.sigmoid(X @ p["gate"])[..., None]
    return jnp.einsum("bthk,hkd->btd", attend(q, k, v * gates), p["out"])


def convolved(x, kernel, stride=1, groups=1):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", None, None, numbers, groups
    )


VIT = BLOCK | {
    "patches": matrix(4, 4, 3, D, axes="in in in out"),
    "patch_bias": bias(D),
    "token": table(1, 1, D, axes="in in out"),
    "mask_token": table(D, axes="out"),
    "positions": table(T, D),
    "grid": table(3, 3, D, axes="in in out"),
    "head": head(D, V),
}


@architecture(**VIT)
def vision_transformer(p):
    x = convolved(IMAGES, p["patches"], stride=4) + p["patch_bias"]
    x = (x + jax.image.resize(p["grid"], (2, 2, D), "bilinear")).reshape(B, 4, D)
    x = jnp.where(IDS[:, :4, None] > 3, p["mask_token"], x)
    x = jnp.concatenate([jnp.tile(p["token"], (B, 1, 1)), x], 1) + p["positions"]
    return block(p, x)[:, 0] @ p["head"]


@architecture(
    first=matrix(D, D),
    token=table(1, 1, D, axes="in in out"),
    frequencies=other(D),
    phases=bias(D),
    scale=gain(D),
    head=head(D, V),
)
def vectors_times_one_number_a_row(p):
    mask = X[..., :1]
    x = (X @ p["first"]) * (1 - mask) + p["token"] * mask
    x += jnp.sin(mask * p["frequencies"] + p["phases"])
    return (x + x * (mask * p["scale"])) @ p["head"]


@architecture(tokens=table(V, D), w=matrix(D, D), head=head(V, D, axes="out in"), bias=bias(V))
def head_with_its_targets_gathered(p):
    x = jnp.tanh(p["tokens"][IDS] @ p["w"])
    targets = jnp.einsum("btd,btd->bt", x, p["head"][IDS]) + p["bias"][IDS]
    return jnp.mean(jax.nn.logsumexp(x @ p["head"].T + p["bias"], -1) - targets)


# Choices that no router makes.


def taken(x, indices):
    return jnp.take_along_axis(x, indices, 1)


CHOICES = {
    "neighbours": lambda x: jax.vmap(lambda x, i: x[i])(x, lax.top_k(x @ x.mT, 2)[1]).max(2),
    "pruning": lambda x: taken(x, lax.top_k(jnp.sum(x * x, -1), 3)[1][..., None]),
    "sorted_pruning": lambda x: taken(x, jnp.argsort(jnp.sum(x * x, -1))[:, -3:, None]),
    "pooling": lambda x: taken(x, x.argmax(1, keepdims=True)),
    "flat_pooling": lambda x: (
        taken(x, x.argmax(1, keepdims=True)).reshape(B, 2, -1).mT.reshape(B, F)
    ),
    "winners": lambda x: jnp.where(x >= lax.top_k(x, 2)[0][..., -1:], x, 0),
}
for style, choose in CHOICES.items():
    variant(
        f"choice_of_{style}",
        lambda p, choose=choose: jnp.tanh(choose(jnp.tanh(X @ p["a"])) @ p["b"]) @ p["head"],
        a=matrix(D, F),
        b=matrix(F, D),
        head=head(D, V),
    )


def scattered(z):
    values, indices = lax.top_k(z, 2)
    return jnp.put_along_axis(jnp.zeros_like(z), indices, values, -1, inplace=False)


def scattered_over_the_batch(z):
    values, indices = lax.top_k(z.ravel(), 4)
    return jnp.zeros(z.size).at[indices].set(values).reshape(z.shape)


def by_one_hot(z):
    values, indices = lax.top_k(z, 2)
    return jnp.sum(jax.nn.one_hot(indices, F) * values[..., None], -2)


for keep in scattered, scattered_over_the_batch, by_one_hot:
    variant(
        f"sparse_autoencoder_{keep.__name__}",
        lambda p, keep=keep: keep(jax.nn.relu(X[0] @ p["encoder"])) @ p["decoder"],
        encoder=matrix(D, F),
        decoder=head(F, D),
    )


# Matrices that are applied in chunks.

CHUNKS = {
    "of_logits": lambda x, w: sum(map(jax.nn.logsumexp, jnp.split(x @ w, 3, -1))),
    "of_the_head": lambda x, w: sum(jax.nn.logsumexp(x @ part) for part in jnp.split(w, 3, 1)),
    "rejoined": lambda x, w: jnp.concatenate([x @ part for part in jnp.split(w, 3, 1)], -1),
}
for style, apply in CHUNKS.items():
    variant(
        f"chunks_{style}",
        lambda p, apply=apply: apply(jnp.tanh(CHUNKS["rejoined"](X, p["first"])), p["head"]),
        first=matrix(D, F),
        head=head(F, L),
    )


@architecture(head=head(D, 2 * K, axes="in 2*out"))
def head_for_a_mean_and_a_variance(p):
    mean, log_variance = jnp.split(X @ p["head"], 2, -1)
    return jnp.sum(mean**2 * jnp.exp(-log_variance) + log_variance)


@architecture(gates=matrix(D, 2 * K, axes="in 2*out"), head=head(2 * K, V))
def two_calls_of_a_gated_layer(p):
    def layer(x):
        gate, value = (x @ half for half in jnp.split(p["gates"], 2, 1))
        return jax.nn.sigmoid(gate) * value

    return jnp.concatenate([layer(X[0]), layer(X[1])], -1) @ p["head"]


# Mixtures of experts.

EXPERTS = {
    "first": matrix(D, D),
    "router": head(D, E),
    "up": matrix(E, D, F, axes="stack in out"),
    "up_bias": bias(E, F, axes="stack out"),
    "down": matrix(E, F, D, axes="stack in out"),
    "down_bias": bias(E, D, axes="stack out"),
    "head": head(D, V),
}


def mixture(experts):
    def loss(p):
        x = X.reshape(-1, D) @ p["first"]
        odds = jax.nn.softmax(norm(x) @ p["router"])
        x += experts(p, norm(x), *lax.top_k(odds, 2))
        return cross_entropy(x @ p["head"], IDS.ravel()) + jnp.sum(odds.mean(0) ** 2)

    variant(f"experts_{experts.__name__}", loss, **EXPERTS)


def expert(p, x, i):
    return jax.nn.gelu(x @ p["up"][i] + p["up_bias"][i]) @ p["down"][i] + p["down_bias"][i]


def gates(weights, chosen):
    return jnp.sum(jax.nn.one_hot(chosen, E) * weights[..., None], 1)


@mixture
def dense(p, x, weights, chosen):
    h = jax.nn.relu(jnp.einsum("td,edf->tef", x, p["up"]) + p["up_bias"])
    y = jnp.einsum("tef,efd->ted", h, p["down"]) + p["down_bias"]
    return jnp.take_along_axis(y, chosen[..., None], 1).sum(1)


@mixture
def contracted_at_once(p, x, weights, chosen):
    share = jnp.zeros((len(x), E)).at[jnp.arange(len(x))[:, None], chosen].set(weights)
    h = jax.nn.relu(jnp.einsum("td,edf->tef", x, p["up"]) + p["up_bias"])
    return jnp.einsum("te,tef,efd->td", share, h, p["down"]) + share @ p["down_bias"]


@mixture
def gathered(p, x, weights, chosen):
    h = jax.nn.relu(jnp.einsum("td,tkdf->tkf", x, p["up"][chosen]) + p["up_bias"][chosen])
    y = jnp.einsum("tkf,tkfd->tkd", h, p["down"][chosen]) + p["down_bias"][chosen]
    return jnp.einsum("tk,tkd->td", weights, y)


@mixture
def token_by_token(p, x, weights, chosen):
    return jax.vmap(lambda x, i: expert(p, x, i))(x, chosen[:, 0])


@mixture
def switched(p, x, weights, chosen):
    branches = [lambda x, i=i: expert(p, x, i) for i in range(E)]
    return jax.vmap(lambda x, i: lax.switch(i, branches, x))(x, chosen[:, 0])


@mixture
def one_by_one(p, x, weights, chosen):
    return sum(gates(weights, chosen)[:, i, None] * expert(p, x, i) for i in range(E))


@mixture
def one_by_one_with_blended_biases(p, x, weights, chosen):
    share = gates(weights, chosen)
    hidden = [jax.nn.gelu(x @ p["up"][i] + p["up_bias"][i]) for i in range(E)]
    return sum(share[:, i, None] * hidden[i] @ p["down"][i] for i in range(E)) + (
        share @ p["down_bias"]
    )


@mixture
def ragged(p, x, weights, chosen):
    order, sizes = jnp.argsort(chosen[:, 0]), jnp.bincount(chosen[:, 0], length=E)
    h = lax.ragged_dot(x[order], p["up"], sizes) + p["up_bias"][chosen[order, 0]]
    y = lax.ragged_dot(jax.nn.relu(h), p["down"], sizes)
    y += jnp.repeat(p["down_bias"], sizes, 0, total_repeat_length=len(x))
    return jnp.zeros_like(x).at[order].add(y)


@mixture
def dispatched(p, x, weights, chosen):
    mask = jax.nn.one_hot(chosen[:, 0], E)
    dispatch = mask[..., None] * jax.nn.one_hot(jnp.cumsum(mask, 0).astype(int), 4)
    h = jnp.einsum("tec,td->ecd", dispatch, x) @ p["up"] + p["up_bias"][:, None]
    y = jax.nn.relu(h) @ p["down"] + p["down_bias"][:, None]
    return jnp.einsum("tec,ecd->td", dispatch * weights[:, :1, None], y)


@mixture
def blended(p, x, weights, chosen):
    one_hot, share = jax.nn.one_hot(chosen[:, 0], E), gates(weights, chosen)
    h = jnp.einsum("td,tdf->tf", x, jnp.einsum("te,edf->tdf", one_hot, p["up"]))
    h += one_hot @ p["up_bias"]
    down = jnp.einsum("te,efd->tfd", share, p["down"])
    return jnp.einsum("tf,tfd->td", h, down) + share @ p["down_bias"]


@architecture(**EXPERTS, positions=table(T, D))
def experts_for_tokens_with_positions(p):
    x = X[0] @ p["first"] + p["positions"]
    chosen = lax.top_k(x @ p["router"], 1)[1]
    return jax.vmap(lambda x, i: expert(p, x, i))(x, chosen[:, 0]) @ p["head"]


@architecture(**EXPERTS)
def all_experts_weighted_by_an_argsort(p):
    x = X[0] @ p["first"]
    scores = x @ p["router"]
    chosen = jnp.argsort(-scores)[:, :2]
    share = gates(jnp.take_along_axis(scores, chosen, -1), chosen)
    outputs = jax.vmap(lambda i: expert(p, x, i))(jnp.arange(E))
    return jnp.einsum("te,etd->td", share, outputs) @ p["head"]


WEIGHTINGS = {
    "slices": lambda share, outputs: sum(share[:, i, None] * y for i, y in enumerate(outputs)),
    "a_sum": lambda share, outputs: jnp.sum(share[..., None] * jnp.stack(outputs, 1), 1),
    "a_product": lambda share, outputs: jnp.einsum("te,etd->td", share, jnp.stack(outputs)),
}


def separate_experts(p, weighted):
    share = gates(*lax.top_k(X[0] @ p["router"], 2))
    outputs = [X[0] @ p[f"expert_{i}"] for i in range(E)]
    return (weighted(share, outputs) + share @ p["biases"]) @ p["head"]


for style, weighted in WEIGHTINGS.items():
    variant(
        f"separate_experts_weighted_by_{style}",
        functools.partial(separate_experts, weighted=weighted),
        **{f"expert_{i}": matrix(D, F) for i in range(E)},
        router=head(D, E),
        biases=bias(E, F, axes="stack out"),
        head=head(F, V),
    )


SOFT = {"gate": matrix(D, E), "up": EXPERTS["up"], "down": EXPERTS["down"], "head": head(D, V)}


@architecture(**SOFT)
def experts_with_soft_gates(p):
    share = jax.nn.softmax(X[0] @ p["gate"])
    h = jnp.einsum("td,tdf->tf", X[0], jnp.einsum("te,edf->tdf", share, p["up"]))
    return jnp.einsum("tef,efd->td", share[..., None] * h[:, None], p["down"]) @ p["head"]


@architecture(**SOFT | {"gate": head(D, E)})
def experts_by_argsort(p):
    chosen = jnp.argsort(-X[0] @ p["gate"])[:, :2]
    h = jnp.einsum("td,tkdf->tkf", X[0], p["up"][chosen])
    return jnp.einsum("tkf,tkfd->td", h, p["down"][chosen]) @ p["head"]


def densely_gated(p, gate):
    h = jax.nn.gelu(jnp.einsum("td,edf->tef", X[0], p["up"]))
    share = gate(X[0] @ p["gate"])
    y = jnp.einsum("tef,efd->td", h * share[..., None], p["down"])
    return y @ p["head"]


GATES = {
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "sorted": lambda x: jnp.where(x >= jnp.sort(x)[:, -2:-1], jax.nn.sigmoid(x), 0),
}
for style, gate in GATES.items():
    variant(f"experts_with_{style}_gates", functools.partial(densely_gated, gate=gate), **SOFT)


@architecture(**SOFT | {"gate": head(D, E)})
def experts_that_choose(p):
    weights, chosen = lax.top_k(jax.nn.sigmoid(X[0] @ p["gate"]).T, 2)
    y = jax.nn.gelu(jnp.asarray(X[0])[chosen] @ p["up"]) @ p["down"]
    return jnp.zeros((T, D)).at[chosen].add(weights[..., None] * y) @ p["head"]


@architecture(
    gate=head(D, L), up=matrix(L, D, F, axes="stack in out"), depth=head(F, 1), head=head(F, V)
)
def routers_of_groups_and_of_depth(p):
    scores = jax.nn.sigmoid(X[0] @ p["gate"]).reshape(T, 2, -1)
    scores *= jax.nn.one_hot(scores.max(-1).argmax(-1), 2)[..., None]
    x = jnp.einsum("td,tdf->tf", X[0], p["up"][scores.reshape(T, L).argmax(-1)])
    return x[lax.top_k((x @ p["depth"])[:, 0], 2)[1]] @ p["head"]


# Recurrences.


@architecture(
    tokens=table(V, D),
    positions=table(T, D),
    conv=other(3, D, axes="out out"),
    A=other(D, K, axes="out out"),
    B=other(D, K, axes="out out"),
    C=other(D, K, axes="out out"),
    head=head(D, V),
)
def diagonal_state_space(p):
    def step(h, u):
        h = jnp.exp(p["A"]) * h + p["B"] * u[:, None]
        return h, jnp.einsum("dk,dk->d", h, p["C"])

    x = p["tokens"][IDS[0]] + p["positions"]
    x = jnp.einsum("tkd,kd->td", jnp.stack([jnp.roll(x, i, 0) for i in range(3)], 1), p["conv"])
    return lax.scan(step, jnp.zeros((D, K)), x)[1] @ p["head"]


@architecture(
    tokens=table(V, D),
    into=matrix(D, 2 * F, axes="in 2*out"),
    conv=matrix(F, 1, 3, axes=f"{F}*out in in"),
    selection=matrix(F, 1 + 2 * K),
    step=matrix(1, F),
    step_bias=bias(F),
    A_log=other(F, K, axes="out out"),
    skip=gain(F),
    out=matrix(F, D),
    head=head(D, V),
)
def state_space(p):
    x = p["tokens"][IDS]
    u, z = jnp.split(x @ p["into"], 2, -1)
    u = lax.conv_general_dilated(u.mT, p["conv"], (1,), [(2, 0)], feature_group_count=F).mT
    step, b, c = jnp.split(u @ p["selection"], [1, 1 + K], -1)
    step = jax.nn.softplus(step @ p["step"] + p["step_bias"])
    decay = jnp.exp(jnp.einsum("btf,fk->btfk", step, -jnp.exp(p["A_log"])))
    inputs = jnp.einsum("btf,btk->btfk", step * u, b)
    _, h = lax.associative_scan(
        lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, inputs), axis=1
    )
    y = jnp.einsum("btfk,btk->btf", h, c) + u * p["skip"]
    return (x + (y * jax.nn.silu(z)) @ p["out"]) @ p["head"]


@architecture(
    inputs=matrix(4 * F, D, axes="4*out in"),
    recurrent=matrix(4 * F, F, axes="4*out in"),
    bias=bias(4 * F),
    start=other(F),
    head=head(F, axes="out"),
    offset=bias(axes="-"),
)
def lstm(p):
    def step(state, x):
        i, f, g, o = jnp.split(p["inputs"] @ x + p["recurrent"] @ state[0] + p["bias"], 4)
        cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), p["head"] @ hidden + p["offset"]

    return lax.scan(step, (p["start"], jnp.zeros(F)), X[0])[1]


# Convolutions.

U_NET = {
    "down": matrix(3, 3, 3, D, axes="in in in out"),
    "down_bias": bias(D),
    "time": matrix(1, 2 * D, axes="in 2*out"),
    "grouped": matrix(3, 3, D // 2, F, axes="in in in 2*out"),
    "gain": gain(F),
    "up": matrix(2, 2, F, D, axes="in in in out"),
    "flipped": matrix(2, 2, K, 2 * D, axes="in in out in"),
    "head": head(3, K, 1, 1, axes="out in in in"),
}


@architecture(**U_NET)
def u_net(p):
    scale, shift = jnp.split(jnp.ones((B, 1, 1, 1)) @ p["time"], 2, -1)
    skip = (convolved(IMAGES, p["down"], 2) + p["down_bias"]) * scale + shift
    x = lax.reduce_window(skip, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = convolved(x, p["grouped"], groups=2)
    x = norm(x.reshape(B, 2, 2, 3, -1)).reshape(x.shape) * p["gain"]
    x = jnp.concatenate([lax.conv_transpose(x, p["up"], (2, 2), "SAME"), skip], -1)
    x = lax.conv_transpose(x, p["flipped"], (2, 2), "SAME", transpose_kernel=True)
    return lax.conv(x.transpose(0, 3, 1, 2), p["head"], (1, 1), "SAME")


def demodulation(kernels):
    return lax.rsqrt(jnp.sum(kernels**2, (-4, -3, -2), keepdims=True) + 1e-8)


def modulated_by_vmap(kernel, styles):
    def one(image, style):
        modulated = kernel * style[:, None]
        return convolved(image[None], modulated * demodulation(modulated))[0]

    return jax.vmap(one)(IMAGES, styles)


def modulated_in_groups(kernel, styles):
    kernels = kernel * styles[:, None, None, :, None]
    kernels = jnp.moveaxis(kernels * demodulation(kernels), 0, 3).reshape(3, 3, 3, -1)
    x = convolved(np.moveaxis(IMAGES, 0, 2).reshape(1, 8, 8, -1), kernels, groups=B)
    return jnp.moveaxis(x.reshape(8, 8, B, D), 2, 0)


def modulated_at_the_input(kernel, styles):
    divisors = demodulation(kernel * styles[:, None, None, :, None])[:, 0]
    return convolved(IMAGES * styles[:, None, None], kernel) * divisors


for modulate in modulated_by_vmap, modulated_in_groups, modulated_at_the_input:
    variant(
        modulate.__name__,
        lambda p, f=modulate: jnp.tanh(f(p["kernel"], X[:, 0] @ p["style"])) @ p["head"],
        style=matrix(D, 3),
        kernel=matrix(3, 3, 3, D, axes="in in in out"),
        head=head(D, V),
    )


@architecture(kernel=matrix(3, 3, 3, D, axes="in in in out"), head=head(D, V))
def modulated_by_constants(p):
    return modulated_by_vmap(p["kernel"], np.ones((B, 3), np.float32)) @ p["head"]


@architecture(style=matrix(D, D), head=head(D, V))
def modulated_dense_layer(p):
    return jnp.einsum("btd,bdv->btv", X, p["head"] * (X[:, 0] @ p["style"])[..., None])


# Weights that are computed.


@architecture(
    base=matrix(F, D, axes="out in"),
    a=matrix(2, D, axes="out in"),
    b=matrix(F, 2, axes="out in"),
    apart=matrix(F, D),
    apart_a=matrix(F, 1),
    apart_b=matrix(1, D),
    u=matrix(D, 3),
    s=matrix(3, 2),
    v=matrix(2, D),
    magnitude=gain(D),
    head=head(D, V),
)
def lora(p):
    x = jax.vmap(lambda x: (p["base"] + 2.0 * p["b"] @ p["a"]) @ x)(X[0])
    x = x @ p["apart"] + x @ p["apart_a"] @ p["apart_b"]
    merged = np.eye(D, dtype=np.float32) + p["u"] @ p["s"] @ p["v"]
    return jnp.tanh(x @ (p["magnitude"] * merged / jnp.linalg.norm(merged, axis=0))) @ p["head"]


@architecture(
    direction=matrix(F, D, axes="out in"),
    length=gain(F, 1, axes="out out"),
    standardised=matrix(F, D),
    masked=matrix(D, F),
    pruned=matrix(F, F),
    quantised=matrix(F, D),
    positive=other(D, D, axes="out out"),
    head=head(D, 1),
)
def reparameterised(p):
    unit = p["direction"] / jnp.linalg.norm(p["direction"], axis=1, keepdims=True)
    x = jnp.tanh(X @ (p["length"] * unit).T) @ jax.nn.standardize(p["standardised"], axis=0)
    x = x @ (p["masked"] * np.tri(D, F, dtype=np.float32))
    x = x @ jnp.where(abs(p["pruned"]) > 0.1, p["pruned"], 0)
    x = x @ (p["quantised"] + lax.stop_gradient(jnp.round(p["quantised"]) - p["quantised"]))
    return x @ jax.nn.softplus(p["positive"]) @ p["head"]


@architecture(
    w=matrix(D, 3 * K),
    q_bias=bias(K),
    v_bias=bias(K),
    masked=bias(3 * K),
    gain=gain(3 * K),
    folded_gain=gain(3 * K),
    folded_shift=bias(3 * K),
    head=head(3 * K, V),
)
def computed_vectors(p):
    constant = np.ones(3 * K, np.float32)
    x = X @ p["w"] + jnp.concatenate([p["q_bias"], jnp.zeros(K), p["v_bias"]])
    x = x * (jnp.ones(3 * K) + p["gain"]) + p["masked"] * constant
    factor = p["folded_gain"] * lax.rsqrt(constant)
    return (x * factor + (p["folded_shift"] - constant * factor)) @ p["head"]


MLP = {"gain": gain(D), "first": matrix(F, D, axes="out in"), "bias": bias(F)}
MLP |= {"head": head(1, F, axes="out in"), "offset": bias(1)}


@architecture(**MLP)
def mlp(p, x=X[0, 0]):
    return p["head"] @ jax.nn.relu(p["first"] @ (x * p["gain"]) + p["bias"]) + p["offset"]


variant("mlp_on_ones", lambda p: jax.vmap(lambda x: mlp(p, x))(jnp.ones((B, D))), **MLP)
variant("mlp_ensemble", jax.vmap(mlp), **stacked(M, MLP))


@architecture(
    first=matrix(M, D, F, axes="stack in out"),
    bias=bias(M, 1, F, axes="stack out out"),
    head=head(M, F, axes="stack out"),
)
def ensemble_with_one_input(p):
    hidden = jax.nn.relu(jnp.einsum("td,mdf->mtf", X[0], p["first"]) + p["bias"])
    return jnp.einsum("mtf,mf->mt", hidden, p["head"]).mean(0)


@architecture(w=head(M, D, F, axes="stack in out"), b=bias(M, F, axes="stack out"))
def ensemble_of_one_layer(p):
    return jax.vmap(lambda p: X[0] @ p["w"] + p["b"])(p)


@architecture(users=table(V, D), items=table(F, D), item_bias=bias(F))
def recommender(p):
    return jnp.sum(p["users"][IDS] * p["items"][IDS + 1], -1) + p["item_bias"][IDS + 1]


@architecture(encoder=matrix(D, K), codes=table(V, K), decoder=head(K, D))
def quantised_autoencoder(p):
    z = X @ p["encoder"]
    distances = (
        jnp.sum(z**2, -1, keepdims=True) - 2 * z @ p["codes"].T + jnp.sum(p["codes"] ** 2, 1)
    )
    code = p["codes"][jnp.argmax(-distances, -1)]
    return (z + lax.stop_gradient(code - z)) @ p["decoder"], jnp.mean((code - z) ** 2)


@architecture(tokens=table(V, D), w=head(F, D, axes="out in"))
def one_fixed_token(p):
    return p["w"] @ p["tokens"][3]


@architecture(
    A_log=other(L, D, K, axes="stack out out"),
    gain=gain(L, D, axes="stack out"),
    w=matrix(L, D, D, axes="stack in out"),
)
def stacks_in_a_counted_loop(p):
    def layer(i, x):
        return jnp.sum(x[..., None] * jnp.exp(p["A_log"][i]), -1) * p["gain"][i] @ p["w"][i]

    return lax.fori_loop(0, L, layer, X)


@architecture(prompt=table(3, D))
def prompt_for_a_constant_model(p):
    return jnp.concatenate([p["prompt"], X[0]]) @ np.ones((D, F), np.float32)


# Losses that differentiate the model.


def potential(p, x):
    return jnp.sum(jnp.tanh(jnp.tanh(x @ p["first"] + p["bias"]) * p["gain"] @ p["w"]) @ p["head"])


def after_a_step(p):
    grads = jax.grad(potential)(p, X[0])
    return potential(jax.tree.map(lambda w, g: w - 0.1 * g, p, grads), X[1])


POTENTIAL = {"first": matrix(D, F), "bias": bias(F), "gain": gain(F), "w": matrix(F, K)}
DERIVATIVES = {
    "grad": lambda f: jax.grad(f, 1),
    "grad_of_jit": lambda f: jax.grad(jax.jit(f), 1),
    "grad_of_checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f), 1)),
    "jacfwd": lambda f: jax.jacfwd(f, 1),
    "hessian": lambda f: jax.hessian(f, 1),
}
for style, derivative in DERIVATIVES.items():
    for kind, last in {"vector": head(K, axes="out"), "matrix": head(K, E)}.items():
        variant(
            f"{style}_with_a_last_{kind}",
            lambda p, d=derivative: jnp.sum(jax.vmap(d(potential), (None, 0))(p, X[0]) ** 2),
            **POTENTIAL,
            head=last,
        )
variant("after_a_step", after_a_step, **POTENTIAL, head=head(K, E))
variant(
    "gpt_differentiated",
    jax.grad(lambda p: cross_entropy(gpt(p, scanned))),
    **stacked(L, BLOCK),
    **ENDS,
)


# Whole models under vmap.

for name in (
    "computed_vectors",
    "experts_gathered",
    "experts_with_sigmoid_gates",
    "experts_with_soft_gates",
    "head_with_its_targets_gathered",
    "kernels_of_rank_3",
    "lstm",
    "recommender",
    "relative_attention",
    "u_net",
):
    function, arrays = ARCHITECTURES[name]
    variant(f"{name}_ensemble", jax.vmap(function), **stacked(M, arrays))


# Ensembles whose members share some parameters.


def ensemble_of(name, own):
    function, arrays = ARCHITECTURES[name]
    in_axes = {key: 0 if key in own else None for key in arrays}
    arrays = arrays | stacked(M, {key: arrays[key] for key in own})
    variant(f"{name}_ensemble_of_{'_'.join(own)}", jax.vmap(function, (in_axes,)), **arrays)


ensemble_of("mlp", ["head", "offset"])
ensemble_of("mlp", ["first"])
ensemble_of("mlp", ["gain", "bias"])
ensemble_of("gpt_split", ["qkv"])
ensemble_of("gpt_split", ["positions"])
ensemble_of("vision_transformer", ["patches"])
ensemble_of("vision_transformer", ["token"])
ensemble_of("lora", ["apart_a", "apart_b"])
ensemble_of("lstm", ["recurrent", "start", "offset"])
ensemble_of("computed_vectors", ["w", "q_bias", "v_bias", "masked", "gain"])
ensemble_of("recommender", ["items", "item_bias"])
ensemble_of("prompt_for_a_constant_model", ["prompt"])


@architecture(**stacked(M, {"k": matrix(3, 3, 1, L, axes="in in in 3*out"), "head": head(L, V)}))
def ensemble_that_starts_with_a_grouped_convolution(p):
    return jax.vmap(lambda p: jnp.tanh(convolved(IMAGES, p["k"], groups=3)) @ p["head"])(p)


# First axes that vmap could have added, but did not.


@architecture(qkv=matrix(H, K, D, axes="out out in"), out=head(D, D))
def attention_heads_under_vmap(p):
    def attend_to_itself(w):
        x = X[0] @ w.T
        return jax.nn.softmax(x @ x.T) @ x

    return jax.vmap(attend_to_itself, out_axes=1)(p["qkv"]).reshape(T, D) @ p["out"]


@architecture(
    first=matrix(4, 4, D, K, axes="out out out in"), head=head(3, 3, D, 3, axes="in in in out")
)
def generator_under_vmap(p):
    return jax.vmap(lambda z: convolved((p["first"] @ z)[None], p["head"]))(X[:, 0, :K])


@architecture(first=matrix(D, F), queries=table(K, F), head=head(F, V))
def queries_under_vmap(p):
    return jax.vmap(lambda query: jnp.tanh(X[0, 0] @ p["first"] + query) @ p["head"])(p["queries"])


# What a trace cannot explain.


@architecture(
    unused=((D, D), UNDECLARED),
    dead=((D, D), UNDECLARED),
    both_ways=((D, F), UNDECLARED),
    solved=((D, D), UNDECLARED),
    exponentiated=((D, D), UNDECLARED),
    gain_and_bias=((D,), UNDECLARED),
    flat=((D * D,), UNDECLARED),
    before=matrix(D, D),
    hidden_head=((D, D), UNDECLARED),
)
def unexplained(p):
    _ = X @ p["dead"]
    x = jnp.tanh(X[0] @ p["both_ways"]) @ p["both_ways"].T
    x = jnp.linalg.solve(p["solved"], x.T).T @ jnp.linalg.qr(p["exponentiated"])[0]
    x = (x * p["gain_and_bias"] + p["gain_and_bias"]) @ p["flat"].reshape(D, D) @ p["before"]
    return jax.pure_callback(np.matmul, jax.ShapeDtypeStruct(x.shape, x.dtype), x, p["hidden_head"])


@architecture(latents=((K, D), UNDECLARED), q=((D, F), UNDECLARED), k=matrix(D, F), head=head(D, V))
def learnt_queries(p):
    scores = (p["latents"] @ p["q"]) @ (X[0] @ p["k"]).T
    return (p["latents"] + jax.nn.softmax(scores) @ X[0]) @ p["head"]
