"""Take the same steps on an accelerator and on the CPU, with a rule of each family."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import eqopt
from eqopt import AdamW, Role, Storage

STEPS = 6
TOLERANCE = 1e-2  # an eigenbasis or an int8 code magnifies a difference in the last bit


def on_matrices(rule):
    return eqopt.Groups(hidden=(Role.MATRIX, rule), rest=AdamW(1e-2))


CLIPPED = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), AdamW(1e-2))
OPTIMIZERS = {
    "SGD": eqopt.SGD(1.0, momentum=0.9),
    "Adafactor": eqopt.Adafactor(1e-2),
    "AdamW": AdamW(1e-2),
    "AdamW, int8 state": AdamW(1e-2),
    "LazyAdam": eqopt.LazyAdam(1e-2),
    "Guarded, clipped and accumulated": eqopt.SkipNonFinite(eqopt.MultiSteps(CLIPPED, 2)),
    "ScheduleFreeAdamW": eqopt.ScheduleFreeAdamW(1e-2),
    "Muon": on_matrices(eqopt.Muon(0.02)),
    "SOAP": on_matrices(eqopt.SOAP(1e-2, precondition_frequency=3)),
    "Shampoo": on_matrices(eqopt.Shampoo(1e-2, precondition_frequency=3)),
    "Kron": on_matrices(eqopt.Kron(1e-2)),
    "GaLore": on_matrices(eqopt.GaLore(1e-2, rank=4)),
    "The preset": eqopt.presets.transformer(STEPS, head=lambda model: model["head"]),
    "LBFGS": eqopt.LBFGS(),
}
STORAGES = {"AdamW, int8 state": Storage("int8")}


def new_model():
    first, second, table, head = jax.random.split(jax.random.key(0), 4)
    return {
        "table": eqx.nn.Embedding(4096, 8, key=table),
        "hidden": [eqx.nn.Linear(96, 48, use_bias=False, key=key) for key in (first, second)],
        "head": eqx.nn.Linear(48, 4, key=head),
    }


def loss_fn(model, batch):
    """The distance from a target. Its gradients have full rank, so that rounding decides little."""
    rows, targets = batch
    differences = jax.tree.map(jnp.subtract, (model["hidden"], model["head"]), targets)
    looked_up = jax.vmap(model["table"])(rows)
    return sum(jnp.mean(jnp.cosh(x)) for x in jax.tree.leaves((differences, looked_up)))


def new_batches(model):
    rng = np.random.default_rng(0)
    targets = jax.tree.map(
        lambda x: rng.normal(size=(STEPS, *x.shape)).astype(np.float32),
        (model["hidden"], model["head"]),
    )
    return rng.integers(4096, size=(STEPS, 16), dtype=np.int32), targets


def train(name, model, batches):
    def step(carry, batch):
        model, opt, _ = carry[1].descend(loss_fn, carry[0], batch)
        return (model, opt), None

    opt = OPTIMIZERS[name].init(model, storage=STORAGES.get(name, Storage()))
    (model, _), _ = jax.lax.scan(step, (model, opt), batches)
    return model


def flat(model) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(model)])


def distances(device) -> Iterator[tuple[str, float]]:
    model, cpu = new_model(), jax.devices("cpu")[0]
    inputs = {x: jax.device_put((model, new_batches(model)), x) for x in {device, cpu}}
    with ThreadPoolExecutor() as pool, jax.default_matmul_precision("highest"):
        programs = {}
        for name in OPTIMIZERS:
            jitted = jax.jit(functools.partial(train, name))
            programs[name] = {x: pool.submit(jitted.lower(*inputs[x]).compile) for x in inputs}
    for name, compiled in programs.items():
        found, expected = (flat(compiled[x].result()(*inputs[x])) for x in (device, cpu))
        yield name, np.linalg.norm(found - expected) / np.linalg.norm(expected - flat(model))
