"""`Monitor`, against norms worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import SGD, Monitor
from tests.support import assert_same_bits, random_problem, trajectory

KINDS = "grad_norm", "nonfinite", "update_norm", "param_norm"
PARAMS = {"a": np.float32([9, 12]), "b": np.float32([0, 2])}
GRADS = {"a": np.float32([6, 8]), "b": np.float32([0, 0])}


def readings(opt, name, prefix=""):
    metrics = opt.metrics()
    return pytest.approx([float(metrics[f"{prefix}{x}/{name}"]) for x in KINDS], 1e-5, 0, True)


@pytest.fixture(params=[0, 2**18], ids=["small", "large"])
def padded(request):
    return lambda tree: jax.tree.map(lambda x: np.pad(x, (0, request.param)), tree)


def test_it_reports_the_latest_call_skipped_or_not(padded):
    opt = Monitor(eqopt.SkipNonFinite(SGD(0.5))).init(padded(PARAMS))
    assert readings(opt, "a") == [0, 0, 0, 0]
    params, opt = opt.step(padded(GRADS), padded(PARAMS))
    assert (readings(opt, "a"), readings(opt, "b")) == ([10, 0, 5, 10], [0, 0, 0, 2])
    params, opt = opt.step(padded(GRADS | {"b": np.float32([np.nan, -np.inf])}), params)
    assert (readings(opt, "a"), readings(opt, "b")) == ([10, 0, 0, 10], [np.nan, 2, 0, 2])
    _, opt = opt.step(padded(GRADS), params)
    assert (readings(opt, "a"), readings(opt, "b")) == ([10, 0, 5, 5], [0, 0, 0, 2])
    assert (opt.count, opt.metrics()["skipped"]) == (2, 1)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_norms_whose_squares_are_out_of_range(unit, padded):
    params, grads = jax.tree.map(lambda x: x * np.float32(unit), padded((PARAMS, GRADS)))
    _, opt = Monitor(eqopt.SkipNonFinite(SGD(0.5))).init(params).step(grads, params)
    assert readings(opt, "a") == [10 * unit, 0, 5 * unit, 10 * unit]


def test_working_precision(lenient):
    params = {"half": jnp.ones(4, jnp.float16), "complex": jnp.array([3 + 4j]), "frozen": 1.0}
    opt = Monitor(eqopt.LossScale(SGD(2.0**-14), init_scale=8)).init(params, frozen="frozen")
    _, opt = opt.step(jax.tree.map(lambda x: 8 * jnp.conj(x), params), params)
    assert readings(opt, "half") == [2, 0, 2**-13, 2 - 2**-13]
    assert readings(opt, "complex") == [5, 0, 5 * 2**-14, 5 - 5 * 2**-14]
    assert not any("frozen" in key for key in opt.metrics())


def test_names_stay_text():
    params = dict.fromkeys(["learning_rate", "count", "a/b", "{0} %s *"], PARAMS["a"])
    opt = eqopt.ReduceOnPlateau(Monitor(SGD(0.5)), patience=0).init(params)
    _, opt = opt.step(dict.fromkeys(params, GRADS["a"]), params)
    opt = opt.observe(1.0).observe(1.0)
    assert opt.metrics()["learning_rate"] == pytest.approx(0.05)
    for name in params:
        assert readings(opt, name) == [10, 0, 5, 10]


def test_one_on_each_side_of_a_transform():
    opt = Monitor(eqopt.Chain(eqopt.ClipByGlobalNorm(5), Monitor(SGD(1)))).init(PARAMS)
    _, opt = opt.step(GRADS, PARAMS)
    assert (readings(opt, "a"), readings(opt, "a", "inner/")) == ([10, 0, 5, 10], [5, 0, 5, 10])


@pytest.mark.slow
def test_training_is_unchanged():
    params, grads = random_problem(steps=6)
    inner = eqopt.MultiSteps(eqopt.ScheduleFreeAdamW(0.1), 2)
    assert_same_bits(*(trajectory(opt, params, grads)[0] for opt in (Monitor(inner), inner)))


@pytest.mark.slow
def test_around_a_search():
    opt = Monitor(eqopt.Backtracking(SGD(1))).init(PARAMS["a"])
    _, opt, _ = opt.descend(lambda x: jnp.sum(x**2) / 4, PARAMS["a"])
    assert readings(opt, "params") == [7.5, 0, 7.5, 7.5]


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_across_shards(check_vma):
    opt = eqopt.Distributed(Monitor(eqopt.SkipNonFinite(SGD(0.5))), shards="x").init(PARAMS)
    mesh, specs = jax.sharding.Mesh(jax.devices()[:2], "x"), {"a": P("x"), "b": P()}
    options = {"mesh": mesh, "in_specs": (specs, specs), "out_specs": P(), "check_vma": check_vma}
    step = jax.jit(jax.shard_map(lambda g, p: local.step(g, p)[1].metrics(), **options))
    local = opt.init({"a": PARAMS["a"][:1], "b": PARAMS["b"]})
    assert [step(GRADS, PARAMS)[f"{x}/a"] for x in KINDS] == pytest.approx([10, 0, 5, 10])
    bad = step({"a": np.float32([np.inf, np.nan]), "b": np.float32([1, np.nan])}, PARAMS)
    assert (bad["nonfinite/a"], bad["nonfinite/b"], bad["param_norm/b"]) == (2, 1, 2)
