import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import SGD, MultiSteps, SkipNonFinite
from tests.support import (
    assert_close,
    assert_follows_optax,
    assert_same_bits,
    gradient_like,
    mlp,
    trajectory,
)

NAN = float("nan")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mean", [True, False])
@pytest.mark.parametrize("every_k", [3, lambda n: 1 + n % 4], ids=["fixed", "scheduled"])
def test_follows_optax(every_k, mean, dtype):
    ours = MultiSteps(eqopt.SGD(0.01, momentum=0.5), every_k, use_grad_mean=mean)
    with jax.enable_x64():  # optax reads the dtype now
        theirs = optax.MultiSteps(
            optax.sgd(0.01, 0.5), every_k, use_grad_mean=mean, accumulator_dtype=dtype
        )
    assert_follows_optax(ours, theirs, dtype)


def test_micro_batches_equal_one_large_batch():
    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    model, x = mlp(), jax.random.normal(jax.random.key(1), (12, 3))
    new, opt = model, MultiSteps(eqopt.Adam(0.1), 3).init(model)
    assert not opt.has_updated
    for i, part in enumerate(jnp.split(x, 3)):
        assert_same_bits(new, model)
        new, opt, _ = opt.descend(loss, new, part)
        assert (opt.has_updated, opt.mini_step, opt.count) == (i == 2, (i + 1) % 3, i // 2)
    assert_close(new, eqopt.Adam(0.1).init(model).descend(loss, model, x)[0], 1e-6)


def test_the_inner_rule_runs_only_on_updates():
    runs = []

    class Counting(eqopt.AbstractRule):
        learning_rate: eqopt.Hyper = eqopt.hyper()

        def init_leaf(self, param, leaf):
            return {}

        def step_leaf(self, grad, param, state, leaf):
            jax.debug.callback(lambda count: runs.append(int(count)), leaf.count)
            return param - grad, state

    trajectory(MultiSteps(Counting(1), 4), jnp.ones(()), jnp.ones(8))
    jax.effects_barrier()
    assert runs == [1, 2]


@pytest.mark.parametrize(
    "opt",
    [
        SkipNonFinite(MultiSteps(SGD(0.1), 2)),
        MultiSteps(SkipNonFinite(SGD(0.1)), 2),
        MultiSteps(SGD(0.1), 2, should_skip=eqopt.skip_not_finite),
        MultiSteps(
            SGD(0.1), 2, should_skip=functools.partial(eqopt.skip_large_updates, max_squared_norm=9)
        ),
        MultiSteps(SGD(0.1), 2, should_skip=lambda grad: (jnp.isnan(grad), {})),
    ],
)
def test_one_nan_does_not_stop_accumulation(opt):
    path, opt = trajectory(opt, jnp.ones(()), jnp.array([1, NAN, 1, 1, 1, 1]))
    assert_close(path[-1], 0.8, 1e-6)
    assert opt.count == 2


def test_around_zero_nans():
    opt = MultiSteps(eqopt.Chain(eqopt.ZeroNans(), SGD(0.1)), 2)
    assert_close(
        trajectory(opt, jnp.ones(()), jnp.array([1, NAN, 1, 1]))[0], np.array([1, 1, 1, 0.9]), 1e-6
    )


@pytest.mark.parametrize("rounding", ["compensated", "stochastic"])
def test_a_skipped_micro_step_changes_nothing(rounding):
    params = jnp.array([1.0, -0.0], jnp.bfloat16)
    opt = MultiSteps(eqopt.Adam(0.1), 3, should_skip=eqopt.skip_not_finite)
    new, opt = opt.init(params, storage=eqopt.Storage(rounding=rounding)).step(params, params)
    assert_same_bits(opt.step(params * jnp.inf, new), (params, opt))


def test_should_skip_sees_the_models_own_structure():
    model = mlp()
    opt = MultiSteps(SGD(0.1), 2, should_skip=lambda g: (g.layers[0].bias[0] > 1, {})).init(model)
    assert [opt.step(gradient_like(model, g), model)[1].mini_step for g in (1, 2)] == [1, 0]


def test_has_updated_is_false_after_a_skip_outside():
    _, opt = trajectory(SkipNonFinite(MultiSteps(SGD(0.1), 1)), jnp.ones(()), jnp.array([1, NAN]))
    assert not opt.metrics()["has_updated"]


@pytest.mark.parametrize(("bad", "count"), [(1.0, 0), (jnp.inf, 3), (NAN, 3)])
def test_skip_not_finite(bad, count):
    skip, info = eqopt.skip_not_finite({"a": jnp.array([bad, 0, bad]), "b": bad, "f": jnp.sin})
    assert skip == info["should_skip"] == (count > 0) and info["num_not_finite"] == count


@pytest.mark.parametrize(
    ("value", "skips"), [(3.9, False), (4.0, True), (jnp.inf, True), (NAN, True)]
)
def test_skip_large_updates(value, skips):
    skip, info = eqopt.skip_large_updates([jnp.array(3.0), jnp.array([value])], 25)
    assert skip == info["should_skip"] == skips
    np.testing.assert_allclose(info["norm_squared"], 9 + value**2, rtol=1e-6)


@pytest.mark.parametrize(
    ("every_k", "error"), [(0, ValueError), (2.5, ValueError), ("2", TypeError)]
)
def test_bad_every_k(every_k, error):
    with pytest.raises(error, match="every_k"):
        MultiSteps(SGD(0.1), every_k)


def test_shrinking_every_k_in_mid_accumulation():
    _, opt = trajectory(MultiSteps(SGD(1), 8), jnp.zeros(()), jnp.array([1.0, 2, 3]))
    assert opt.replace(every_k=2).step(6.0, jnp.zeros(()))[0] == -3


def test_reverse_mode():
    def outcome(rate, grads):
        return trajectory(SkipNonFinite(MultiSteps(SGD(rate), 2)), jnp.ones(()), grads)[0][-1]

    by_rate, by_grads = jax.jit(jax.grad(outcome, (0, 1)))(0.1, jnp.array([1.0, 3, 5, 7, 9]))
    assert_close((by_rate, by_grads), (-8.0, np.array([-0.05] * 4 + [0])), 1e-6)


@pytest.mark.parametrize("averaged", [True, False])
@pytest.mark.parametrize("how", ["pmap", "shard_map"])
def test_on_several_devices(how, averaged):
    def per_device(grads):
        grads = jax.lax.pmean(grads, "i") if averaged else grads
        params = jnp.ones(())
        opt = SkipNonFinite(MultiSteps(SGD(0.1), 2)).init(params)
        for grad in grads.ravel():
            params, opt = opt.step(grad, params)
        return params[None]

    devices = jax.devices("cpu")
    grads = np.arange(8, dtype=np.float32).reshape(4, 2)
    if how == "pmap":
        found = jax.pmap(per_device, "i", devices=devices)(grads).ravel()
    else:
        mesh = jax.sharding.Mesh(devices, ("i",))
        found = jax.jit(jax.shard_map(per_device, mesh=mesh, in_specs=P("i"), out_specs=P("i")))(
            grads
        )
    assert_close(found, 1 - 0.1 * (np.full(4, grads.mean()) if averaged else grads.mean(1)), 1e-6)


def test_finite_gradients_cannot_overflow_the_mean():
    opt = SkipNonFinite(MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(1), SGD(1)), 2))
    assert_close(trajectory(opt, jnp.zeros(()), jnp.full(2, 3e38))[0][-1], -1.0, 1e-6)


def test_a_micro_step_copies_nothing(optimized):
    params = [jnp.ones((256, 256)) for _ in range(3)]
    opt = eqopt.MultiSteps(eqopt.AdamW(0.1), 4).init(params)
    step = jax.jit(lambda grads, params, opt: opt.step(grads, params), donate_argnums=(1, 2))
    memory = step.lower(params, params, opt).compile().memory_analysis()
    assert memory.temp_size_in_bytes < params[0].nbytes
