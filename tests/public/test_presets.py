"""The preset against its recipe written out."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt.presets import transformer
from tests import matrix_references as references
from tests.support import assert_close, trajectory

BARE = {"positions": eqopt.Role.OTHER}


def layers(tied):
    keys = jax.random.split(jax.random.key(0), 3)
    model = {
        "tokens": eqx.nn.Embedding(5, 4, key=keys[0]),
        "up": eqx.nn.Linear(4, 6, key=keys[1]),
        "norm": eqx.nn.RMSNorm(4, use_bias=False),
        "positions": jnp.ones((3, 4)),
    }
    return model if tied else model | {"head": eqx.nn.Linear(4, 5, key=keys[2])}


def qhadam(w, grads, rates, decay):
    m = v = 0
    for t, (g, rate) in enumerate(zip(grads, rates, strict=True), 1):
        m, v = 0.88 * m + 0.12 * g, 0.99 * v + 0.01 * g**2
        step = (0.64 * m / (1 - 0.88**t) + 0.36 * g) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8)
        w = w - rate * (step + decay * w)
        yield w


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_recipe(tied, x64):
    steps, scale, rng = 400, 0.5, np.random.default_rng(0)
    model = layers(tied)
    grads = jax.tree.map(lambda x: 0.13 * rng.normal(size=(steps, *x.shape)), model)
    opt = transformer(steps, head=None if tied else "head.*", rate_scale=scale)
    path, _ = trajectory(opt, model, grads, axes={"positions": "out in"}, roles=BARE)

    norms = np.sqrt(sum(np.sum(g.reshape(steps, -1) ** 2, 1) for g in jax.tree.leaves(grads)))
    assert norms.min() < 1 < norms.max()
    shape = scale * np.interp(np.arange(steps), [0, 20, 100, 400], [0, 1, 1, 0])
    muon_rate, adam_rate = 0.08 * 0.5**0.3, 0.018 * 0.5**0.3
    by_width = (64 / 4) ** 0.5
    factors = {"tokens": by_width if tied else 3, "positions": by_width, "head": by_width}
    named = jax.tree.leaves_with_path(model)
    for (keys, w), g, found in zip(named, *map(jax.tree.leaves, (grads, path)), strict=True):
        w, g = np.asarray(w), (g.T / np.maximum(norms, 1)).T
        if w.ndim == 1:
            expected = qhadam(w, g, adam_rate * shape, 0)
        elif keys[0].key == "up":
            expected = references.whitened_muon(w, g, muon_rate * shape, 1.5 / muon_rate / steps)
        else:
            rates = factors[keys[0].key] * adam_rate * shape
            expected = qhadam(w, g, rates, 1 / adam_rate / steps)
        assert_close(found, np.array(list(expected)), 1e-9)


@pytest.mark.parametrize("steps", [1, 2, 1e4, np.int64(50)])
def test_any_length_of_run(steps):
    assert f"total_steps={int(steps)}" in repr(transformer(steps, head=None))


def test_it_is_an_ordinary_template():
    opt = transformer(100, head=lambda m: m["head"]).init(
        layers(tied=False), roles={"positions": eqopt.Role.EMBEDDING}
    )
    changed = opt.replace(group="hidden", beta=0.5)
    assert changed.inner.inner["hidden"].beta == 0.5
    (head,) = (row for row in opt.summary().splitlines() if row.startswith("head.weight"))
    assert "QHAdam" in head


@pytest.mark.parametrize("steps", [0, -1, 1.5, float("nan"), float("inf"), "10", None, True])
def test_a_bad_length_is_named(steps):
    with pytest.raises(ValueError, match="total_steps"):
        transformer(steps, head=None)


@pytest.mark.parametrize("scale", [0, -1, float("nan"), "2"])
def test_a_bad_scale_is_named(scale):
    with pytest.raises(ValueError, match="rate_scale"):
        transformer(10, head=None, rate_scale=scale)


def test_a_head_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="matches no parameter"):
        transformer(10, head="output.*").init(layers(tied=False))


def test_rates_by_width():
    model = layers(tied=False) | {"conv": eqx.nn.Conv1d(4, 2, 2, key=jax.random.key(0))}
    opt = eqopt.ScaleRatesByWidth(eqopt.SGD(1.0), 2, exclude="head.*")
    opt = opt.init(model, axes={"positions": "out in"})
    new, _ = opt.step(jax.tree.map(jnp.ones_like, model), model)
    moves = jax.tree.map(jnp.subtract, model, new)
    expected = {"tokens": [0.5], "up": [0.5, 1], "norm": [1], "positions": [0.5]}
    for name, rates in (expected | {"head": [1, 1], "conv": [0.25, 1]}).items():
        for move, rate in zip(jax.tree.leaves(moves[name]), rates, strict=True):
            np.testing.assert_allclose(move, rate, rtol=1e-6)


def test_a_model_without_an_embedding():
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    summary = transformer(10, head=lambda m: m.layers[-1]).init(model).summary()
    assert summary.count("WhitenedMuon") == 1


def test_plain_arrays_are_asked_for_their_roles():
    with pytest.raises(ValueError, match="roles="):
        transformer(10, head="head").init({"w": jnp.ones((2, 2)), "head": jnp.ones((2, 2))})
