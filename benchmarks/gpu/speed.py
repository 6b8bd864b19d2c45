"""Time whole steps and bare updates. Every jitted step donates its buffers."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import eqopt
from eqopt import AdamW, Role, Storage

from .. import transformer
from ..cases import lookups, recommender_loss
from ..timing import HEADER, Comparison, Timer, interleave, looping


class Scale(NamedTuple):
    size: transformer.Size
    vocabulary: int
    table_rows: int
    streamed_bytes: int  # to measure the memory bandwidth with
    rounds: int
    calls: int  # in one round. Ten hold one refresh of the preset's preconditioner.


# 101M parameters, in few and wide layers, since compiling takes most of the time.
FULL = Scale(
    size=transformer.Size(depth=6, width=1024, heads=16, context=512, batch=16),
    vocabulary=12288,
    table_rows=10**7,
    streamed_bytes=2**31,
    rounds=9,
    calls=10,
)
SMALL = Scale(
    size=transformer.Size(depth=1, width=64, heads=2, context=8, batch=2),
    vocabulary=64,
    table_rows=10**5,
    streamed_bytes=2**26,
    rounds=2,
    calls=2,
)


class Row(NamedTuple):
    """One of our optimizers, and the name of its nearest peer in the other libraries."""

    name: str
    optimizer: eqopt.AbstractOptimizer
    peer: str
    storage: Storage = Storage()


def head(model):
    return model.head


ADAMW = AdamW(1e-3)
ROWS = (
    Row("AdamW", ADAMW, "AdamW"),
    Row(
        "guarded AdamW",
        eqopt.SkipNonFinite(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), ADAMW)),
        "guarded AdamW",
    ),
    Row("int8 state", ADAMW, "AdamW", Storage("int8")),
    Row(
        "Muon",
        eqopt.Groups(head=(head, ADAMW), hidden=(Role.MATRIX, eqopt.Muon(0.02)), rest=ADAMW),
        "Muon",
    ),
    Row("the preset", eqopt.presets.transformer(10_000, head=head), "Muon"),
)


def optax_peers(params) -> dict[str, optax.GradientTransformation]:
    """They take the weights as a list."""
    labels = [
        "hidden" if path[0].name == "blocks" and x.ndim == 2 else "rest"
        for path, x in jax.tree.leaves_with_path(params)
    ]
    adamw = optax.adamw(1e-3)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    return {
        "AdamW": adamw,
        "guarded AdamW": optax.apply_if_finite(clipped, 10**9),
        "Muon": optax.partition({"hidden": optax.contrib.muon(0.02), "rest": adamw}, labels),
    }


class Rival(NamedTuple):
    """`init(params) -> state`, and `update(grads, params, state) -> (params, state)`."""

    init: Callable
    update: Callable


def from_eqopt(row: Row) -> Rival:
    init = functools.partial(row.optimizer.init, storage=row.storage)
    return Rival(init, lambda grads, params, opt: opt.step(grads, params))


def from_optax(tx: optax.GradientTransformation) -> Rival:
    def update(grads, params, state):
        leaves, structure = jax.tree.flatten(params)
        updates, state = tx.update(jax.tree.leaves(grads), state, leaves)
        return structure.unflatten(optax.apply_updates(leaves, updates)), state

    return Rival(lambda params: tx.init(jax.tree.leaves(params)), update)


def whole_step(rival: Rival, loss_fn: Callable) -> Callable:
    return lambda batch, params, state: rival.update(
        jax.grad(loss_fn)(params, batch), params, state
    )


class Program:
    """`step(data, params, state) -> (params, state)`, which compiles in the background."""

    def __init__(self, pool: Executor, init: Callable, step: Callable, data: Any, params: Any):
        self._init, self._data, self._params = jax.jit(init), data, params
        state = self._init.eval_shape(params)
        lowered = jax.jit(step, donate_argnums=(1, 2)).lower(data, params, state)
        self._compiled = pool.submit(lowered.compile)
        # An update reads the gradient, and reads and writes the weights and the state.
        self.least_bytes = 3 * bytes_of(params) + 2 * bytes_of(state)

    def timer(self, calls: int) -> Timer:
        step = functools.partial(self._compiled.result(), self._data)
        params, state = jax.device_put((self._params, self._init(self._params)), may_alias=False)
        return looping(step, params, state, calls=calls)


def bytes_of(tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def measured_bandwidth(scale: Scale) -> float:
    """Bytes per second, for one pass that reads and writes a large array in place."""
    step = jax.jit(lambda x: (x + 1,), donate_argnums=0)
    timer = looping(step, jnp.zeros(scale.streamed_bytes // 4), calls=scale.calls)
    return 2 * scale.streamed_bytes / min(timer() for _ in range(scale.rounds))


def pytorch_peers():
    """The module with PyTorch's side, if PyTorch can run on the device that JAX uses."""
    if importlib.util.find_spec("torch") is None:
        return None
    from . import pytorch

    return pytorch if pytorch.DEVICE is not None else None


def sparse_programs(pool: Executor, scale: Scale) -> tuple[Program, Program]:
    table = eqx.nn.Embedding(scale.table_rows, 32, key=jax.random.key(0))
    model = table, eqx.nn.Linear(32, 1, key=jax.random.key(1))
    ids, dense = jnp.asarray(lookups(scale.table_rows)), from_optax(optax.adam(1e-2))

    def descend(ids, model, opt):
        return opt.descend(recommender_loss, model, ids)[:2]

    ours = Program(pool, lambda x: eqopt.LazyAdam(1e-2).init(x), descend, ids, model)
    return ours, Program(pool, dense.init, whole_step(dense, recommender_loss), ids, model)


def table(scale: Scale, gigabytes_per_second: float | None) -> Iterator[str]:
    size, torch = scale.size, pytorch_peers()
    model = transformer.Transformer(scale.vocabulary, size, jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    batch = np.random.default_rng(0).integers(scale.vocabulary, size=(size.batch, size.context + 1))
    grads = jax.tree.map(lambda x: 1e-3 * jax.random.normal(jax.random.key(1), x.shape), params)

    def loss_fn(params, batch):
        return transformer.loss_fn(eqx.combine(params, static), batch)

    def programs(rival: Rival) -> dict[str, Program]:
        step = whole_step(rival, loss_fn)
        return {
            "Update": Program(pool, rival.init, rival.update, grads, params),
            "Whole step": Program(pool, rival.init, step, jnp.asarray(batch), params),
        }

    with ThreadPoolExecutor() as pool:  # which finishes before anything is timed
        ours = {row.name: programs(from_eqopt(row)) for row in ROWS}
        theirs = {name: programs(from_optax(tx)) for name, tx in optax_peers(params).items()}
        sparse, dense = sparse_programs(pool, scale)

    bandwidth = 1e9 * gigabytes_per_second if gigabytes_per_second else measured_bandwidth(scale)
    yield f"A transformer of {bytes_of(params) // 4:,} parameters, in float32, with batches of"
    yield f"{size.batch} x {size.context} tokens. The bandwidth is {bandwidth / 1e9:,.0f} GB/s. An"
    yield "update's share of it counts one read of the gradient, and one read and one write of the"
    yield "weights and the state. PyTorch runs eagerly, with its own kernel for attention."
    if torch is None:
        yield "PyTorch is not installed for this device, so its rows are missing."
    titles, rule = HEADER.splitlines()
    yield f"\n{titles} eqopt's share of bandwidth |\n{rule}--:|"

    def compared(work: str, program: Program, peers: dict[str, Timer]) -> Iterator[str]:
        times = interleave({"eqopt": program.timer(scale.calls)} | peers, scale.rounds)
        share = program.least_bytes / np.median(times["eqopt"]) / bandwidth
        last = f" {share:.0%} |" if work.startswith("Update") else " |"
        return (Comparison(work, x, times["eqopt"], times[x]).row() + last for x in peers)

    for row in ROWS:
        for work, program in ours[row.name].items():
            peers = {f"optax, {row.peer}": theirs[row.peer][work].timer(scale.calls)}
            if torch:
                steps = torch.transformer_steps(row.peer, size, scale.vocabulary, batch)
                peers[f"PyTorch, {row.peer}"] = torch.timer(steps[work], scale.calls)
            yield from compared(f"{work}, {row.name}", program, peers)

    peers = {"optax, dense Adam": dense.timer(scale.calls)}
    if torch:
        peers["PyTorch, SparseAdam"] = torch.timer(torch.sparse_step(scale.table_rows), scale.calls)
    yield from compared(f"Whole step, sparse rows of {scale.table_rows:,} x 32", sparse, peers)
