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
from eqopt._engine import formula

from .timing import Comparison, Timer, interleave, looping

ROUNDS = 41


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


def training_step(optimizer, storage=None, log=lambda state: None):
    model, batch = deep_mlp(), arrays([(16, 64), (16, 10)])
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


def compare(work, ours: Timer, peers: dict[str, Timer], rounds=ROUNDS) -> Iterator[Comparison]:
    times = interleave({"eqopt": ours} | peers, rounds)
    return (Comparison(work, peer, times["eqopt"], times[peer]) for peer in peers)


def whole_step():
    def timer(*args, **kwargs):
        return looping(*training_step(*args, **kwargs), calls=40)

    adamw = {"optax.adamw": timer(optax.adamw(1e-3))}
    yield from compare("Whole step, 100 leaves", timer(eqopt.AdamW(1e-3)), adamw)
    peers = adamw | {
        "optax.flatten(adamw)": timer(optax.flatten(optax.adamw(1e-3))),
        "optax.sgd, no state": timer(optax.sgd(1e-3)),
    }
    yield from compare("Whole step, pack=True", timer(eqopt.AdamW(1e-3), Storage(pack=True)), peers)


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


def large_update():
    shapes = [(1024, 2048)] * 12

    def timer(*args, **kwargs):
        return looping(*update_alone(*args, shapes, **kwargs), calls=3)

    adamw = {"optax.adamw": timer(optax.adamw(1e-3))}
    peers = dict(adamw)
    if importlib.util.find_spec("torch"):
        peers["torch AdamW, fused"] = fused_torch(shapes)
    yield from compare("AdamW update, 25M values", timer(eqopt.AdamW(1e-3)), peers)
    for dtype in ("bfloat16", "int8"):
        ours = timer(eqopt.AdamW(1e-3), storage=Storage(dtype))
        yield from compare(f"AdamW update, {dtype} state", ours, adamw, rounds=7)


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


def accumulation():
    def timer(optimizer):
        return looping(*update_alone(optimizer, [(1024, 1024)] * 8), calls=8)

    peers = {"optax.MultiSteps": timer(optax.MultiSteps(optax.adamw(1e-3), 8))}
    ours = timer(eqopt.MultiSteps(eqopt.AdamW(1e-3), 8))
    yield from compare("Micro-step, k=8, 8M values", ours, peers)


def eager():
    def timer(optimizer, calls):
        model = eqx.nn.MLP(16, 16, 16, 35, key=jax.random.key(0))
        grads = eqx.filter(model, eqx.is_array)
        update, state = stepper(optimizer, model)
        return looping(lambda *carry: update(grads, *carry), model, state, calls=calls)

    peers = {"optax.adamw": timer(optax.adamw(1e-3), 3)}
    yield from compare("Outside jit, 72 leaves", timer(eqopt.AdamW(1e-3), 30), peers)


def muon():
    shapes = [(128, 128)] * 24 + [(512, 128)] * 6 + [(128, 512)] * 6
    ours, theirs = (
        looping(*update_alone(x(0.02), shapes), calls=3) for x in (eqopt.Muon, optax.contrib.muon)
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
        yield from compare(f"Compile update, {leaves:,} leaves", ours, peers, rounds)


def huge_compilation():
    shapes = [(32, 32), (32,)] * 5000
    ours, theirs = (
        first_call(lambda x=x: update_alone(x(1e-3), shapes)) for x in (eqopt.AdamW, optax.adamw)
    )
    yield from compare("Compile update, 10,000 leaves", ours, {"optax.adamw": theirs}, rounds=1)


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
    yield from compare("Trace, 1,000 leaves", timer(real), peers, rounds=11)


CASES = {
    case.__name__: case
    for case in (
        whole_step,
        recipe,
        large_update,
        accumulation,
        eager,
        muon,
        compilation,
        checks,
        huge_compilation,
    )
}
