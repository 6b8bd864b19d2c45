"""Files from earlier releases open whole. Run this module to add the missing ones.

Each file holds a run after three steps, and under "later" its weights after three more.
Never rewrite one: if a test here fails, `load` needs a migration.
"""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import eqopt
from eqopt import Storage, schedules

from .catalogue import OPTIMIZERS, build
from .support import assert_close

FOLDER = Path(__file__).with_name("checkpoints") / "v1"


def weights(shape=(3, 2), dtype=jnp.float32):
    values = 1 + np.sin(np.arange(np.prod(shape))).reshape(shape) / 2
    return {"w": jnp.asarray(values, dtype)}


def plain(template, params=None, **options):
    params = params or weights()
    return params, template.init(params, **options)


def late_joiner():
    params = weights() | {"late": jnp.ones(2)}
    params, old = run(*plain(eqopt.Adam(0.1), params, frozen="late"))
    return plain(eqopt.Adam(0.1), params, carry=old)


def transforms():
    parts = eqopt.Ema(0.9), eqopt.ScaleByAdam(), eqopt.AddNoise(1e-4, 0.5), eqopt.AdaptiveClip(9)
    parts += eqopt.AddDecayedWeights(0.1, no_decay="w"), eqopt.Centralize(), eqopt.ZeroNans()
    return plain(eqopt.Chain(*parts, eqopt.ClipByValue(9), eqopt.Scale(0.5), eqopt.SGD(0.1)))


def all_schedules():
    parts = [
        schedules.WarmupCosine(0.1, 1, 9),
        schedules.Constant(0.1),
        schedules.Linear(0.1, decay_steps=9, end_value=0),
        schedules.PolynomialDecay(0.1, 9, 0),
        schedules.ExponentialDecay(0.1, 9, 0.5),
        schedules.InverseTimeDecay(0.1, 9, 0.5),
        schedules.CosineDecay(0.1, 9),
        schedules.WarmupStableDecay(0.1, 1, 9, 2),
        schedules.OneCycle(0.1, 9),
        schedules.CosineRestarts(0.1, 9),
        schedules.PiecewiseConstant([1], [0.1, 0.2]),
    ]
    return plain(eqopt.SGD(schedules.Join(parts, range(5, 15)), momentum=0.5))


LAYOUTS = {name: lambda name=name: plain(build(name)) for name in OPTIMIZERS} | {
    "adafactor-factored": lambda: plain(
        eqopt.Adafactor(0.1, min_dim_size_to_factor=2, momentum=0.5)
    ),
    "adagrad-momentum": lambda: plain(eqopt.Adagrad(0.1, momentum=0.5)),
    "rmsprop-centered": lambda: plain(eqopt.RMSProp(0.01, centered=True, momentum=0.5)),
    "state-bfloat16": lambda: plain(
        eqopt.SGD(1e-4, momentum=0.5), weights((64, 64)), storage=Storage("bfloat16")
    ),
    "state-int8": lambda: plain(eqopt.Adam(1e-3), weights((64, 64)), storage=Storage("int8")),
    "remainder": lambda: plain(eqopt.Adam(1e-3), weights(dtype=jnp.bfloat16)),
    "cohorts": late_joiner,
    "transforms": transforms,
    "schedules": all_schedules,
}


def loss(params):
    return sum(jnp.sum(jnp.cos(x.astype(jnp.float32))) for x in params.values())


@jax.jit
def run(params, opt):
    return jax.lax.fori_loop(0, 3, lambda _, c: c[1].descend(loss, c[0])[:2], (params, opt))


def with_extras(params, opt):
    return {
        "params": params,
        "opt": opt,
        "later": params,
        "key": jax.random.key(7),
        "z": np.array([1 + 2j]),
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_opens_whole_and_goes_on(layout, tmp_path):
    path = FOLDER / f"{layout}.safetensors"
    loaded = eqopt.load(path, with_extras(*LAYOUTS[layout]()))
    eqopt.save(tmp_path / "again", loaded)
    before, after = map(safetensors.numpy.load_file, (path, tmp_path / "again"))
    assert eqx.tree_equal({key: after[key] for key in before}, before)
    assert_close(run(loaded["params"], loaded["opt"])[0], loaded["later"], 1e-4)


if __name__ == "__main__":
    for layout, start in LAYOUTS.items():
        if not (path := FOLDER / f"{layout}.safetensors").exists():
            saved = run(*start())
            eqopt.save(path, with_extras(*saved) | {"later": run(*saved)[0]})
