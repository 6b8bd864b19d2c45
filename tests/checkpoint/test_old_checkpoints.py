"""Files from earlier releases open whole. Run this module to record new layouts.

Each file holds a run after three steps, and under "later" its weights after three more.
Commit fa1db33 wrote `v1`, commit 199375d wrote `v1-released`, and `v2` and `v3` are of those
formats.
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
from eqopt._protocol.nesting import having
from tests import released_programs as released
from tests.catalogue import OPTIMIZERS, build
from tests.support import assert_close, assert_same_bits, quick_first

ROOT = Path(__file__).parents[1] / "checkpoints"
FOLDER = ROOT / "v3"  # where this module adds files


AS_ONCE_GUESSED = {"axes": {"w": "out in"}, "roles": {"w": eqopt.Role.OTHER}}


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
    chain = eqopt.Chain(*parts, eqopt.ClipByValue(9), eqopt.Scale(0.5), eqopt.SGD(0.1))
    return plain(chain, **AS_ONCE_GUESSED)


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


def grown():
    _, old = run(*plain(eqopt.Adam(0.1)))
    carry = eqopt.Carry(old, rows={"w": [2, 0, -1, 1]}, restart=True)
    return plain(eqopt.Adam(schedules.CosineDecay(0.1, 9)), weights((4, 2)), carry=carry)


def weighted():
    params, opt = plain(eqopt.MultiSteps(eqopt.Adam(0.1), 5))
    return opt.step(params, params, weight=2.5)


def injected():
    params = weights()
    return params, eqopt.to_optax(eqopt.Adam(0.1)).init(params).replace(b1=0.5)


LAYOUTS = {name: lambda name=name: plain(build(name), **AS_ONCE_GUESSED) for name in OPTIMIZERS} | {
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
    "subclass": lambda: plain(released.AdamWithTally(0.1)),
    "rows-restart": grown,
    "weighted": weighted,
    "average-schedule": lambda: plain(
        eqopt.AverageWeights(eqopt.SGD(0.1), schedules.Linear(0.5, decay_steps=9, end_value=0.9))
    ),
    "state-int8-levels": lambda: plain(
        eqopt.Adam(1e-3), weights((64, 64)), storage=Storage("int8")
    ),
    "scaled-monitored": lambda: plain(
        eqopt.Monitor(eqopt.ScaleRates(eqopt.AdamW(0.1), {"w": [1, 0, 0.5]}))
    ),
    "axes": lambda: plain(eqopt.NorMuon(0.1), weights((2, 3, 4)), axes={"w": "stack in 2*out"}),
    "to-optax": injected,
    "preset": lambda: plain(
        eqopt.presets.transformer(9, head="head"),
        {name: weights()["w"] for name in ("w", "head", "table")},
        axes={"w": "out in", "head": "out in"},
        roles={"table": eqopt.Role.EMBEDDING},
    ),
}

# Models of which less trains than did when their files were written.
MODELS = {"learner": released.learner, "batch-norm": released.batch_norm}


def loss(params):
    floats = eqx.filter(params, eqx.is_inexact_array)
    return sum(jnp.sum(jnp.cos(x.astype(jnp.float32))) for x in jax.tree.leaves(floats))


def needs_residuals(opt):
    return bool(having(opt, "residuals"))


@jax.jit
def run(params, opt):
    fit = eqopt.LeastSquares(lambda p: jnp.cos(p["w"])) if needs_residuals(opt) else loss
    return jax.lax.fori_loop(0, 3, lambda _, c: c[1].descend(fit, c[0])[:2], (params, opt))


def recorded(layout):
    return sorted(ROOT.glob(f"*/{layout}.safetensors"))


def with_extras(params, opt):
    return {
        "params": params,
        "opt": opt,
        "later": params,
        "key": jax.random.key(7),
        "z": np.array([1 + 2j]),
    }


QUICK = {"AverageWeights", "MultiSteps", "cohorts", "remainder", "state-int8", "rows-restart"}


@pytest.mark.parametrize("layout", quick_first(LAYOUTS, QUICK))
def test_opens_whole_and_goes_on(layout, tmp_path):
    paths, start = recorded(layout), LAYOUTS[layout]()
    # Format 1 had other int8 levels, which round otherwise. The steps come to 3e-3.
    is_recoded = layout == "state-int8"
    tolerance = 3e-4 if is_recoded else 1e-4
    assert paths, "Run this module to record it."
    for path in paths:
        loaded = eqopt.load(path, with_extras(*start))
        eqopt.save(tmp_path / "again", loaded)
        before, after = map(safetensors.numpy.load_file, (path, tmp_path / "again"))
        kept = [key for key in before if not (is_recoded and key.endswith(("/mu/w", "/nu/w")))]
        assert_same_bits([after[key] for key in kept], [before[key] for key in kept])
        assert_close(run(*start)[0], loaded["params"], tolerance)
        assert_close(run(loaded["params"], loaded["opt"])[0], loaded["later"], tolerance)


@pytest.mark.parametrize("layout", MODELS)
def test_a_model_with_buffers_opens(layout):
    if layout == "batch-norm":
        pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    path = ROOT / "v1-released" / f"{layout}.safetensors"
    with pytest.warns(UserWarning, match="Those slots are dropped"):
        loaded = eqopt.load(path, with_extras(*MODELS[layout]()))
    saved = safetensors.numpy.load_file(path)
    assert loaded["opt"].count == 3
    for key, x in loaded["opt"].state_dict().items():
        assert np.array_equal(x, saved[f"opt/{key}"])


def logged_run(rate=0.1, axes="in out", log=None):
    opt = eqopt.Shampoo(rate).init(weights((2, 2)), axes={"w": axes})
    return {"opt": opt, "log": log or {"run": "", "losses": []}}


LOG = {"run": "größer", "losses": [0.5, 0.25]}


def test_a_file_of_format_3_keeps_its_text_its_axes_and_how_it_was_constructed():
    (path,) = recorded("logged-run")
    assert eqopt.load(path, logged_run())["log"] == LOG
    with pytest.raises(TypeError, match="constructed with other hyperparameters"):
        eqopt.load(path, logged_run(rate=0.2))
    with pytest.raises(TypeError, match="the file has in out"):
        eqopt.load(path, logged_run(axes="out in"))


def test_the_keywords_of_descend_belong_to_the_loss():
    def loss_fn(x, value, weight):
        return weight * (x - value) ** 2

    x, _, _ = eqopt.SGD(0.125).init(1.0).descend(loss_fn, 1.0, value=3.0, weight=2.0)
    assert x == 2


if __name__ == "__main__":
    for layout, start in (LAYOUTS | MODELS).items():
        if not recorded(layout):
            saved, path = run(*start()), FOLDER / f"{layout}.safetensors"
            eqopt.save(path, with_extras(*saved) | {"later": run(*saved)[0]})
