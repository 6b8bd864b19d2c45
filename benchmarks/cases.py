"""The work that `benchmarks.speed` times. Every jitted step donates its buffers."""

import importlib.util
import time
import timeit
from collections.abc import Iterator
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import eqopt
from eqopt import Storage
from eqopt._engine import checks as engine_checks
from eqopt._engine.step import formula

from . import transformer
from .timing import Comparison, Timer, interleave, looping

ROUNDS = 41
LARGE = [(1024, 2048)] * 12
UNFUSED = Storage(fuse=False)
MUON = eqopt.Muon(0.02, outputs_last=False)


class ThreeSlots(eqopt.AbstractRule):
    """A rule that eqopt has never seen: two momenta, over a running mean of the magnitude."""

    learning_rate: eqopt.Hyper = eqopt.hyper(at_least=0)

    def init_leaf(self, param, leaf):
        return {slot: jnp.zeros_like(param) for slot in ("fast", "slow", "size")}

    def step_leaf(self, grad, param, state, leaf):
        fast = 0.9 * state["fast"] + 0.1 * grad
        slow = 0.999 * state["slow"] + 0.001 * grad
        size = 0.99 * state["size"] + 0.01 * jnp.abs(grad)
        moved = param - self.learning_rate * (fast + 2 * slow) / (size + 1e-8)
        return moved, {"fast": fast, "slow": slow, "size": size}


def deep_mlp():
    return eqx.nn.MLP(64, 10, 32, 49, key=jax.random.key(0))


def arrays(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]


def loss_fn(model, batch):
    return jnp.mean((jax.vmap(model)(batch[0]) - batch[1]) ** 2)


def stepper(optimizer, params, storage=None):
    """`update(grads, params, state) -> (params, state)` and a state, for either library."""
    if isinstance(optimizer, eqopt.AbstractOptimizer):
        state = optimizer.init(params, storage=storage or Storage())
        return lambda grads, params, opt: opt.step(grads, params), state

    def update(grads, params, state):
        updates, state = optimizer.update(grads, state, eqx.filter(params, eqx.is_array))
        return eqx.apply_updates(params, updates), state

    return update, optimizer.init(eqx.filter(params, eqx.is_array))


def deep_problem():
    return deep_mlp(), arrays([(16, 64), (16, 10)]), loss_fn


def wide_problem():
    model = eqx.nn.MLP(1024, 1024, 1024, 11, key=jax.random.key(0))
    return model, arrays([(16, 1024)] * 2), loss_fn


def transformer_problem():
    size = transformer.Size()
    batch = np.random.default_rng(0).integers(65, size=(size.batch, size.context + 1))
    model = transformer.Transformer(65, size, jax.random.key(0))
    return model, jnp.asarray(batch), transformer.loss_fn


def training_step(optimizer, storage=None, log=lambda state: None, problem=deep_problem):
    model, batch, loss_fn = problem()
    update, state = stepper(optimizer, model, storage)

    @eqx.filter_jit(donate="all-except-first")
    def step(batch, model, state):
        loss, grads = eqx.filter_value_and_grad(loss_fn)(model, batch)
        model, state = update(grads, model, state)
        return model, state, loss, log(state)

    return lambda model, state: step(batch, model, state)[:2], model, state


def update_alone(optimizer, shapes, storage=None):
    params, grads = arrays(shapes), arrays(shapes, seed=1)
    update, state = stepper(optimizer, params, storage)
    update = jax.jit(update, donate_argnums=(1, 2))
    return lambda params, state: update(grads, params, state), params, state


def first_call(build) -> Timer:
    def measure():
        jax.clear_caches()
        step, *carry = build()
        jax.block_until_ready(carry)
        start = time.perf_counter()
        jax.block_until_ready(step(*carry))
        return time.perf_counter() - start

    return measure


def from_nothing(optimizer, shapes, storage=None) -> Timer:
    """`init` and the first update."""
    params, grads = arrays(shapes), arrays(shapes, seed=1)

    def measure():
        jax.clear_caches()
        start = time.perf_counter()
        update, state = stepper(optimizer, params, storage)
        jax.block_until_ready(jax.jit(update, donate_argnums=2)(grads, params, state))
        return time.perf_counter() - start

    return measure


def compare(work, ours: Timer, peers: dict[str, Timer], rounds=ROUNDS) -> Iterator[Comparison]:
    times = interleave({"eqopt": ours} | peers, rounds)
    return (Comparison(work, peer, times["eqopt"], times[peer]) for peer in peers)


def whole_step():
    def timer(*args, **kwargs):
        return looping(*training_step(*args, **kwargs), calls=40)

    adamw = {"optax.adamw": timer(optax.adamw(1e-3))}
    peers = adamw | {"fuse=False": timer(eqopt.AdamW(1e-3), UNFUSED)}
    yield from compare("Whole step, 100 arrays", timer(eqopt.AdamW(1e-3)), peers)
    peers = adamw | {
        "optax.flatten(adamw)": timer(optax.flatten(optax.adamw(1e-3))),
        "optax.sgd, no state": timer(optax.sgd(1e-3)),
        "fuse=False": timer(eqopt.AdamW(1e-3), Storage(pack=True, fuse=False)),
    }
    yield from compare("Whole step, pack=True", timer(eqopt.AdamW(1e-3), Storage(pack=True)), peers)


def larger_steps():
    for work, problem in [("width 1024", wide_problem), ("transformer", transformer_problem)]:
        ours, unfused, theirs = (
            looping(*training_step(*x, problem=problem), calls=3)
            for x in [(eqopt.AdamW(1e-3),), (eqopt.AdamW(1e-3), UNFUSED), (optax.adamw(1e-3),)]
        )
        peers = {"optax.adamw": theirs, "fuse=False": unfused}
        yield from compare(f"Whole step, {work}", ours, peers)


def recipe():
    rate = eqopt.schedules.WarmupCosine(1e-3, 100, 10_000)
    ours = eqopt.AdamW(rate, weight_decay=0.1, no_decay=eqopt.Role.BIAS)
    ours = eqopt.SkipNonFinite(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), ours))
    theirs = optax.inject_hyperparams(optax.adamw, static_args="mask")(
        optax.warmup_cosine_decay_schedule(0, 1e-3, 100, 10_000),
        weight_decay=0.1,
        mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )
    theirs = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), theirs), 10**9)
    ours = training_step(ours, log=lambda opt: opt.metrics()["learning_rate"])
    theirs = training_step(theirs, log=lambda s: s.inner_state[1].hyperparams["learning_rate"])
    peers = {"the same in optax": looping(*theirs, calls=40)}
    yield from compare("Whole step, full recipe", looping(*ours, calls=40), peers)


def large(optimizer, storage=None) -> Timer:
    return looping(*update_alone(optimizer, LARGE, storage), calls=3)


def large_update():
    adamw = {"optax.adamw": large(optax.adamw(1e-3))}
    peers = adamw | {"fuse=False": large(eqopt.AdamW(1e-3), UNFUSED)}
    if importlib.util.find_spec("torch"):
        peers["torch AdamW, fused"] = fused_torch(LARGE)
    yield from compare("AdamW update, 25M values", large(eqopt.AdamW(1e-3)), peers)
    for dtype in ("bfloat16", "int8"):
        ours = large(eqopt.AdamW(1e-3), Storage(dtype))
        peers = adamw | {"fuse=False": large(eqopt.AdamW(1e-3), Storage(dtype, fuse=False))}
        yield from compare(f"AdamW update, {dtype} state", ours, peers, rounds=7)


def large_rules():
    ours = large(eqopt.SkipNonFinite(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.AdamW(1e-3))))
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    peers = {"the same in optax": large(optax.apply_if_finite(theirs, 10**9))}
    yield from compare("AdamW update, with clipping and NaN skips", ours, peers, rounds=15)
    ours, peers = large(eqopt.Adan(1e-3)), {"optax.adan": large(optax.adan(1e-3))}
    yield from compare("Adan update, 25M values", ours, peers, rounds=15)
    ours, peers = large(ThreeSlots(1e-3)), {"fuse=False": large(ThreeSlots(1e-3), UNFUSED)}
    yield from compare("A user's rule with three slots", ours, peers, rounds=15)


def fused_torch(shapes) -> Timer:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    opt = torch.optim.AdamW(params, fused=True)

    def step():
        opt.step()
        params[-1][0, 0].item()  # waits for the device
        return ()

    return looping(step, calls=3)


def recommender_loss(model, ids):
    table, head = model
    pooled = jax.vmap(jax.vmap(table))(ids).sum(1)
    return jnp.mean((jax.vmap(head)(pooled) - 1) ** 2)


def lookups(rows):
    return np.random.default_rng(0).integers(rows, size=(1024, 7))


def recommender(rows) -> Timer:
    table = eqx.nn.Embedding(rows, 32, key=jax.random.key(0))
    model, ids = (table, eqx.nn.Linear(32, 1, key=jax.random.key(1))), jnp.asarray(lookups(rows))

    @eqx.filter_jit(donate="all-except-first")
    def step(ids, model, opt):
        return opt.descend(recommender_loss, model, ids)[:2]

    opt = eqopt.LazyAdam(1e-2).init(model)
    return looping(lambda model, opt: step(ids, model, opt), model, opt, calls=10)


def torch_recommender(rows) -> Timer:
    import torch

    table, head = torch.nn.Embedding(rows, 32, sparse=True), torch.nn.Linear(32, 1)
    ids = torch.tensor(lookups(rows))
    opts = torch.optim.SparseAdam(table.parameters(), 1e-2), torch.optim.Adam(head.parameters())

    def step():
        (head(table(ids).sum(1)) - 1).square().mean().backward()
        for opt in opts:
            opt.step()
            opt.zero_grad()
        return ()

    return looping(step, calls=10)


def sparse_rows():
    peers = {"itself, 10M rows": recommender(10**7)}
    if importlib.util.find_spec("torch"):
        peers["torch SparseAdam"] = torch_recommender(10**6)
    yield from compare("Whole step, 7,168 lookups in 1M x 32", recommender(10**6), peers)


def accumulation():
    def timer(optimizer):
        return looping(*update_alone(optimizer, [(1024, 1024)] * 8), calls=8)

    peers = {"optax.MultiSteps": timer(optax.MultiSteps(optax.adamw(1e-3), 8))}
    ours = timer(eqopt.MultiSteps(eqopt.AdamW(1e-3), 8))
    yield from compare("MultiSteps, 8M values", ours, peers)


def eager():
    def timer(optimizer, calls):
        model = eqx.nn.MLP(16, 16, 16, 35, key=jax.random.key(0))
        grads = eqx.filter(model, eqx.is_array)
        update, state = stepper(optimizer, model)
        return looping(lambda *carry: update(grads, *carry), model, state, calls=calls)

    peers = {"optax.adamw": timer(optax.adamw(1e-3), 3)}
    yield from compare("Outside jit, 72 arrays", timer(eqopt.AdamW(1e-3), 30), peers)


def muon():
    shapes = [(128, 128)] * 24 + [(512, 128)] * 6 + [(128, 512)] * 6
    ours, theirs = (
        looping(*update_alone(x, shapes), calls=3) for x in (MUON, optax.contrib.muon(0.02))
    )
    yield from compare("Muon update, 36 matrices", ours, {"optax.contrib.muon": theirs})


def compilation():
    def timers(build):
        ours, theirs = (first_call(lambda x=x: build(x(1e-3))) for x in (eqopt.AdamW, optax.adamw))
        return ours, {"optax.adamw": theirs}

    ours, peers = timers(training_step)
    yield from compare("First call, whole step", ours, peers, rounds=5)
    packed = first_call(lambda: training_step(eqopt.AdamW(1e-3), Storage(pack=True)))
    yield from compare("First call, pack=True", packed, peers, rounds=3)
    for leaves, rounds in ((100, 5), (1000, 3)):
        ours, peers = timers(lambda x, n=leaves: update_alone(x, [(32, 32), (32,)] * (n // 2)))
        yield from compare(f"Compile update, {leaves:,} arrays", ours, peers, rounds)


def starting():
    shapes = [(32, 32), (32,)] * 500
    ours = from_nothing(eqopt.AdamW(1e-3), shapes, Storage(pack=True))
    peers = {
        "optax.adamw": from_nothing(optax.adamw(1e-3), shapes),
        "fuse=False": from_nothing(eqopt.AdamW(1e-3), shapes, Storage(pack=True, fuse=False)),
    }
    yield from compare("init and first step, 1,000 arrays, pack=True", ours, peers, rounds=2)
    ours, theirs = (from_nothing(x, [(32, 32)] * 200) for x in (MUON, optax.contrib.muon(0.02)))
    peers = {"optax.contrib.muon": theirs}
    yield from compare("init and first step, Muon, 200 arrays", ours, peers, rounds=2)


def guarded_compilation():
    inner = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.AdamW(1e-3))
    stack = eqopt.SkipNonFinite(eqopt.MultiSteps(inner, 4))
    few, many = (
        first_call(lambda n=n: update_alone(stack, [(32, 32), (32,)] * n)) for n in (50, 500)
    )
    peers = {"itself, 1,000 arrays": many}
    yield from compare("Compile nested wrappers, 100 arrays", few, peers, rounds=2)


def huge_compilation():
    shapes = [(32, 32), (32,)] * 5000
    ours, theirs = (
        first_call(lambda x=x: update_alone(x(1e-3), shapes)) for x in (eqopt.AdamW, optax.adamw)
    )
    yield from compare("Compile update, 10,000 arrays", ours, {"optax.adamw": theirs}, rounds=1)


def checks():
    def timer(stand_in):
        def measure():
            jax.clear_caches()
            params = arrays([(32, 32), (32,)] * 500)
            opt = eqopt.AdamW(1e-3).init(params)
            with (
                mock.patch.multiple(engine_checks, **stand_in),
                mock.patch.multiple(formula, **in_formula(stand_in)),
            ):
                # timeit pauses the garbage collector, whose pauses dwarf the difference.
                return timeit.timeit(lambda: jax.eval_shape(opt.step, params, params), number=1)

        return measure

    def in_formula(stand_in):
        return {"_check": formula._check if stand_in is real else lambda *_: None}

    real = {name: x for name, x in vars(engine_checks).items() if name.startswith("check_")}
    peers = {"eqopt with no checks": timer(dict.fromkeys(real, lambda *_: None))}
    yield from compare("Trace, 1,000 arrays", timer(real), peers, rounds=11)


CASES = {
    case.__name__: case
    for case in (
        whole_step,
        larger_steps,
        recipe,
        large_update,
        large_rules,
        sparse_rows,
        accumulation,
        eager,
        muon,
        compilation,
        starting,
        guarded_compilation,
        checks,
        huge_compilation,
    )
}
