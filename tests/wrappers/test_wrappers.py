import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, Adam, Chain, Groups, MultiSteps, Role, SkipNonFinite
from tests.support import (
    assert_close,
    assert_follows_optax,
    assert_same_bits,
    default_promotion,
    gradient_like,
    mlp,
    random_problem,
    trajectory,
)

CLIP = eqopt.ClipByGlobalNorm(1.0)
NAN = float("nan")


@pytest.mark.parametrize(
    "parts", [(), (CLIP,), (SGD(1), CLIP), (SGD(1), SGD(1)), (CLIP, SGD), (optax.clip(1), SGD(1))]
)
def test_a_chain_ends_in_exactly_one_optimizer(parts):
    with pytest.raises(TypeError, match="exactly one optimizer"):
        Chain(*parts)


def test_schedules_in_a_chain_see_updates_not_micro_steps():
    opt = Chain(eqopt.Scale(lambda step: step + 1), MultiSteps(SGD(1), 2))
    assert trajectory(opt, jnp.zeros(()), jnp.ones(4))[0][-1] == -3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_whole_recipe_follows_optax(dtype):
    rate = eqopt.schedules.WarmupCosine(0.01, 5, 25)
    groups = Groups(head=("vector", SGD(0.01)), rest=eqopt.AdamW(rate, weight_decay=0.1))
    ours = SkipNonFinite(MultiSteps(Chain(CLIP, groups), 4))
    adamw = optax.adamw(
        lambda n: optax.warmup_cosine_decay_schedule(0, 0.01, 5, 25)(n.astype(dtype)),
        weight_decay=0.1,
    )
    parts = optax.partition(
        {"head": optax.sgd(0.01), "rest": adamw}, {"vector": "head", "matrix": "rest"}
    )
    with jax.enable_x64():  # optax reads the dtype now
        theirs = optax.MultiSteps(
            optax.chain(optax.clip_by_global_norm(1), parts), 4, accumulator_dtype=dtype
        )
    assert_follows_optax(ours, theirs, dtype)


def test_the_first_group_wins_and_layers_can_decay():
    model = mlp(depth=2)
    layers = {f"layer{i}": (f"layers.{i}.*", SGD(0.5 ** (2 - i))) for i in range(3)}
    opt = Groups(z=(Role.BIAS, SGD(0)), **layers).init(model)
    new, opt = eqx.filter_jit(Groups.step)(opt, gradient_like(model), model)
    for before, after, rate in zip(model.layers, new.layers, (0.25, 0.5, 1), strict=True):
        assert_same_bits((after.weight, after.bias), (before.weight - rate, before.bias))
    assert set(opt.metrics()) == {
        "count",
        "z/learning_rate",
        *(f"{name}/learning_rate" for name in layers),
    }


def test_bad_groups():
    with pytest.raises(ValueError, match=r"in no group: layers\.0\.bias"):
        Groups(weights=(Role.MATRIX, SGD(1))).init(mlp())
    with pytest.raises(ValueError, match=r"Group norms.*none of layers\.0.*roles="):
        Groups(norms=(Role.NORM, SGD(1)), rest=SGD(1)).init(mlp())
    with pytest.raises(ValueError, match="Earlier groups"):
        Groups(all=("*", SGD(1)), late=(Role.BIAS, SGD(1))).init(mlp())
    with pytest.raises(TypeError, match="pair"):
        Groups(head=SGD(1))


def test_a_group_may_be_frozen_for_now():
    model = mlp()
    opt = Groups(body=("layers.0.*", Adam(1)), head=("layers.1.*", SGD(1))).init(
        model, frozen="layers.0.*"
    )
    new, opt = opt.step(gradient_like(model), model)
    assert new.layers[0].weight is model.layers[0].weight and opt.count == 1


@pytest.mark.parametrize("bad", [NAN, np.inf, -np.inf])
def test_skip_non_finite_never_gives_in(bad):
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    params, opt = SkipNonFinite(eqopt.AdamW(0.1)).init(params).step(params, params)
    grads = params | {"b": jnp.array([1, bad])}
    new, skipped = jax.lax.fori_loop(0, 500, lambda _, c: c[1].step(grads, c[0]), (params, opt))
    assert_same_bits((new, skipped.inner), (params, opt.inner))
    assert skipped.metrics()["skipped_in_a_row"] == 500
    metrics = skipped.step(params, params)[1].metrics()
    assert (metrics["skipped"], metrics["skipped_in_a_row"], metrics["count"]) == (500, 0, 2)


def test_huge_finite_gradients_are_not_skipped():
    grads = jnp.full(4, 3e38)
    new, _ = SkipNonFinite(Chain(CLIP, SGD(1))).init(grads).step(grads, jnp.zeros(4))
    assert_close(new, np.full(4, -0.5), 1e-6)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: eqopt.SAM(x, 0), lambda x: eqopt.AverageWeights(x, 0.5)]
)
def test_loss_scale_rescues_gradients_that_underflow_float16(wrap):
    def loss(p):
        return jnp.sum(p * 2.0**-13).astype(jnp.float32) * 2.0**-13

    p = jnp.ones(2, jnp.float16)
    assert not np.any(jax.grad(loss)(p))
    new, _, value = wrap(eqopt.LossScale(SGD(2.0**24))).init(p).descend(loss, p)
    assert np.all(new == 0.75) and value == loss(p)


def test_loss_scale_through_step_and_through_a_given_pair():
    p = jnp.ones(2)
    opt = eqopt.LossScale(SGD(0.25)).init(p)
    by_step, _ = opt.step(jax.grad(lambda p: opt.scale(p.sum()))(p), p)
    by_pair, *_ = opt.descend(jnp.sum, p, value_and_grad=jax.value_and_grad(jnp.sum)(p))
    assert np.all(by_step == 0.75) and np.all(by_pair == 0.75)


def test_the_loss_scale_backs_off_and_grows():
    p = jnp.ones(())
    opt, scales = eqopt.LossScale(SGD(0.1), init_scale=8, growth_interval=2).init(p), []
    for grad in (1.0, np.inf, 1.0, 1.0, 1.0, 1.0, NAN):
        _, opt = opt.step(grad, p)
        scales.append(opt.metrics()["loss_scale"])
    assert scales == [8, 4, 4, 8, 8, 16, 8] and opt.count == 5


def test_the_average_is_of_weights():
    opt = eqopt.AverageWeights(SGD(0.1), 0.5)
    assert opt.init(jnp.ones(())).eval_params(jnp.ones(())) == 1
    path, opt = trajectory(opt, jnp.ones(()), jnp.array([1.0, 0]))
    assert_close(opt.eval_params(path[-1]), 0.9, 1e-6)


@pytest.mark.parametrize("decay", [None, 0.9])
@pytest.mark.parametrize("outside", [True, False])
def test_the_average_takes_each_returned_update_once(decay, outside, x64):
    def wrap(opt):
        return eqopt.Lookahead(MultiSteps(opt, 2))

    opt = (
        eqopt.AverageWeights(wrap(Adam(0.1)), decay)
        if outside
        else wrap(eqopt.AverageWeights(Adam(0.1), decay))
    )
    params, grads = random_problem(np.float64, {"w": (3,)})
    path, opt = trajectory(opt, params, grads)
    expected = np.average(path["w"][1::2], 0, weights=(decay or 1) ** np.arange(49, -1, -1))
    assert_close(opt.eval_params({"w": path["w"][-1]}), expected, 1e-12)


def test_eval_params_is_the_model_itself_without_an_average():
    model = mlp()
    assert SkipNonFinite(Adam(1)).init(model).eval_params(model) is model


def test_lookahead_follows_optax(x64):
    params, grads = random_problem(np.float64)
    tx, pair = optax.lookahead(optax.adam(0.01), 5, 0.5), optax.LookaheadParams.init_synced(params)

    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        pair = optax.apply_updates(carry[0], updates)
        return (pair, state), pair.fast

    with default_promotion():
        expected = jax.lax.scan(step, (pair, tx.init(pair)), grads)[1]
    assert_close(trajectory(eqopt.Lookahead(Adam(0.01)), params, grads)[0], expected, 1e-10)


def test_sam_follows_the_paper(x64):
    def loss(p, scale):
        return scale * jnp.sum(p**4), p

    p = expected = np.array([1.0, -0.5])
    opt = eqopt.SAM(SGD(0.01), 0.1).init(p)
    step = jax.jit(lambda p, opt: opt.descend(loss, p, scale=2.0, has_aux=True))
    for _ in range(100):
        p, opt, (value, seen) = step(p, opt)
        np.testing.assert_allclose((value, *seen), (2 * np.sum(expected**4), *expected))
        g = 8 * expected**3
        expected = expected - 0.01 * 8 * (expected + 0.1 * g / np.linalg.norm(g)) ** 3
    assert_close(p, expected, 1e-12)
    with pytest.raises(TypeError, match="descend"):
        opt.step(p, p)


@pytest.mark.parametrize(
    "opt", [eqopt.SAM(SkipNonFinite(SGD(1)), 2), eqopt.LossScale(eqopt.SAM(SGD(1), 2))]
)
def test_a_guard_sees_both_of_sams_gradients(opt):
    p = jnp.ones(())
    for loss in (lambda p: -jnp.sqrt(p), lambda p: p + jnp.where(jnp.isnan(p), 0, jnp.inf) * p):
        new, stepped, _ = opt.init(p).descend(loss, p)
        assert new == p and stepped.metrics()["skipped"] == 1


def test_plateau_counts_patience_and_cooldown():
    groups = Groups(a=("a", SGD(1)), rest=SGD(lambda _: 2.0))
    params = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    opt, rates = (
        eqopt.ReduceOnPlateau(groups, factor=0.5, patience=1, cooldown=1, rtol=0.1).init(params),
        [],
    )
    for value in (-1, -1.05, -1.05, -1, -1, NAN, -2, -2, -2):
        opt = opt.observe(value)
        rates.append(opt.metrics()["a/learning_rate"])
    assert rates == [1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125]
    assert opt.step({"a": 1.0, "b": 1.0}, params)[0] == {"a": -0.125, "b": -0.25}


def test_plateau_listens_and_scales_from_within_a_stack():
    p = jnp.zeros(())
    opt = SkipNonFinite(
        eqopt.ReduceOnPlateau(MultiSteps(SGD(1), 1), factor=0.5, patience=0, min_scale=0.4)
    )
    opt = jax.jit(lambda opt: opt.observe(1).observe(1).observe(1))(opt.init(p))
    assert_close(opt.step(1.0, p)[0], -0.4, 1e-7)
    with pytest.raises(TypeError, match="scalar"):
        opt.observe(jnp.ones(2))


def test_sam_perturbs_bfloat16_weights_by_rho_on_average():
    p = jnp.ones(40_000, jnp.bfloat16)  # each should move by 0.2 / 200, an eighth of its spacing
    opt = eqopt.SAM(SGD(1, momentum=0.5), rho=0.2).init(p)
    _, opt, _ = opt.descend(lambda p: jnp.sum(p.astype(jnp.float32) ** 2) / 2, p)
    assert_close(np.mean(np.asarray(opt.inner.state["trace"]["params"]) - 1), 1e-3, 1e-4)
