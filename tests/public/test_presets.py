"""The preset against its recipe written out."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt.presets import transformer
from tests import matrix_references as references
from tests.model.architectures import ARCHITECTURES
from tests.support import assert_close, trajectory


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


def forward(model):
    x = (jax.vmap(model["tokens"])(np.arange(3)) + model["positions"]) * jnp.exp(model["log_rates"])
    x = jax.vmap(lambda x: model["up"](model["norm"](x))[:4])(x)
    return jax.vmap(model["head"])(x) if "head" in model else x @ model["tokens"].weight.T


@pytest.mark.parametrize(
    ("tied", "traced"),
    [
        (False, True),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(True, True), (True, False)]),
        pytest.param(False, False, marks=pytest.mark.slow),
    ],
)
def test_the_recipe(tied, traced, x64, lenient):
    steps, scale, rng = 400, 0.5, np.random.default_rng(0)
    model = layers(tied) | {"log_rates": jnp.ones((3, 4))}
    grads = jax.tree.map(lambda x: 0.12 * rng.normal(size=(steps, *x.shape)), model)
    if traced:
        path, _ = trajectory(transformer(steps, rate_scale=scale), model, grads, trace=forward)
    else:
        opt = transformer(steps, head=None if tied else "head.*", rate_scale=scale)
        roles, axes = {"positions": eqopt.Role.EMBEDDING}, {"log_rates": "out out"}
        path, _ = trajectory(opt, model, grads, roles=roles, axes=axes)

    norms = np.sqrt(sum(np.sum(g.reshape(steps, -1) ** 2, 1) for g in jax.tree.leaves(grads)))
    assert norms.min() < 1 < norms.max()
    shape = scale * np.interp(np.arange(steps), [0, 20, 100, 400], [0, 1, 1, 0])
    muon_rate, adam_rate = 0.08 * 0.5**0.3, 0.018 * 0.5**0.3
    by_width = (64 / 4) ** 0.5
    factors = {"tokens": by_width if tied else 3, "head": by_width}
    factors["positions"] = by_width if tied and not traced else 3
    named = jax.tree.leaves_with_path(model)
    for (keys, w), g, found in zip(named, *map(jax.tree.leaves, (grads, path)), strict=True):
        w, g = np.asarray(w), (g.T / np.maximum(norms, 1)).T
        if w.ndim == 1 or keys[0].key == "log_rates":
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


def test_without_a_trace_the_head_must_be_named():
    with pytest.raises(ValueError, match=r"output layer.*trace=.*head="):
        transformer(10).init(eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)))


def test_an_array_that_the_trace_does_not_explain_is_refused(lenient):
    model = layers(tied=False) | {"log_rates": jnp.ones(4), "unused": jnp.ones((2, 2))}
    with pytest.raises(TypeError, match=r"unused.*axes="):
        transformer(10).init(model, trace=forward)


def traced_summary(architecture):
    rows = []

    def init(model):
        storage = eqopt.Storage(fuse=False)
        opt = transformer(10).init(model, trace=architecture.function, storage=storage)
        rows.extend(opt.summary(fold=False).splitlines())

    jax.eval_shape(init, architecture.model)
    return rows


USUAL = "experts_gathered", "state_space", "tied", "tied_with_no_other_table", "recommender"


@pytest.mark.parametrize(
    "name", [x if x in USUAL else pytest.param(x, marks=pytest.mark.slow) for x in ARCHITECTURES]
)
def test_a_traced_model_needs_no_declaration(name, lenient):
    architecture = ARCHITECTURES[name]
    texts = [text for _, text in architecture.arrays.values()]
    roles = {text and text.split()[0] for text in texts}
    has_no_head = "MATRIX" in roles and "HEAD" not in roles and "tied" not in name
    if None in roles or has_no_head:
        with pytest.raises((TypeError, ValueError), match="trace="):
            traced_summary(architecture)
        return
    rows = traced_summary(architecture)
    for array, (_, text) in architecture.arrays.items():
        (row,) = (row for row in rows[1:] if row.startswith(f"{array} "))
        assert ("WhitenedMuon" in row) == text.startswith("MATRIX")
        assert ("decayed" in row) == text.startswith(("MATRIX", "HEAD", "EMBEDDING"))


def test_a_model_of_one_table_trains():
    model = {"bigrams": jnp.zeros((3, 3))}
    opt = transformer(1).init(model, trace=lambda m: m["bigrams"][np.arange(3)])
    new, _ = opt.step({"bigrams": jnp.full((3, 3), 0.1)}, model)
    np.testing.assert_allclose(new["bigrams"], -3 * 0.018 * 2**0.3, rtol=1e-5)


def test_a_head_that_takes_every_matrix_is_refused():
    with pytest.raises(ValueError, match="Earlier groups took all"):
        transformer(10, head=eqx.nn.Linear).init(eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)))


def test_a_traced_run_is_saved_and_loaded(tmp_path, lenient):
    model = layers(tied=True) | {"log_rates": jnp.ones(4)}
    opt = transformer(10).init(model, trace=forward)
    eqopt.save(tmp_path / "run", opt)
    assert eqx.tree_equal(
        eqopt.load(tmp_path / "run", transformer(10).init(model, trace=forward)), opt
    )
    with pytest.raises(TypeError, match="another optimizer"):
        other = transformer(10).init(model, trace=forward, roles={"log_rates": eqopt.Role.HEAD})
        eqopt.load(tmp_path / "run", other)
