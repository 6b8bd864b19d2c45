import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
from flax.training.train_state import TrainState

import eqopt
from eqopt import FromOptax, to_optax

from .support import (
    assert_close,
    assert_follows_optax,
    assert_same_bits,
    gradient_like,
    mlp,
    optax_trajectory,
    random_problem,
    trajectory,
)

pytestmark = pytest.mark.usefixtures("lenient")
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(optax.linear_schedule(0.01, 0, 100), mask={"matrix": True, "vector": False}),
        optax.partition(
            {"a": optax.sgd(0.01), "b": optax.lamb(0.01)}, {"matrix": "a", "vector": "b"}
        ),
        optax.inject_hyperparams(optax.adafactor, ("min_dim_size_to_factor",))(
            0.01, min_dim_size_to_factor=2
        ),
        optax.sm3(0.01),
        optax.noisy_sgd(0.01, key=0),
    ],
    ids=["masked", "partitioned", "injected", "sm3", "keyed"],
)
def test_from_optax_changes_no_result(tx):
    assert_follows_optax(FromOptax(tx), tx, np.float32)


def test_from_optax_gets_selectors_wrappers_and_names():
    model = mlp()
    groups = eqopt.Groups(biases=(eqopt.Role.BIAS, FromOptax(optax.adam(0.5))), rest=eqopt.SGD(0))
    opt = eqopt.ReduceOnPlateau(eqopt.SkipNonFinite(groups), factor=0.5, patience=0)
    opt = opt.init(model, frozen="layers.0.*").observe(1).observe(1)
    new, opt = opt.step(gradient_like(model), model)
    assert_close(new.layers[1].bias, model.layers[1].bias - 0.25, 1e-5)
    assert_same_bits(new.layers[0], model.layers[0])
    assert sum(key.endswith("/layers.1.bias") for key in opt.state_dict()) == 2


def test_from_optax_with_a_line_search():
    p = jnp.array([3.0, -2.0])
    opt = FromOptax(optax.lbfgs(), needs_loss=True).init(p)
    step = jax.jit(
        lambda p, opt: opt.descend(lambda p: jnp.sum(jnp.array([1, 9]) * (p - 1) ** 2), p)[:2]
    )
    for _ in range(10):
        p, opt = step(p, opt)
    assert_close(p, np.ones(2), 1e-5)


def test_from_optax_carries_all_or_refuses():
    template, (params, grads) = FromOptax(optax.adam(0.1)), random_problem(steps=3)
    _, old = trajectory(template, params, grads)
    assert eqx.tree_equal(template.init(params, carry=old), old)
    with pytest.raises(ValueError, match="one count"):
        template.init(params | {"new": jnp.ones(2)}, carry=old)
    with pytest.raises(TypeError, match="transformation"):
        FromOptax(optax.adam)


@pytest.mark.parametrize("apply_updates", [optax.apply_updates, eqx.apply_updates])
def test_to_optax_keeps_bfloat16_weights_and_their_small_steps(apply_updates):
    tx, p = to_optax(eqopt.SGD(1e-3)), jnp.ones(2, jnp.bfloat16)
    state = tx.init(p)
    for _ in range(100):
        updates, state = tx.update(jnp.ones(2), state, p)
        p = apply_updates(p, updates)
    assert_same_bits(p, jnp.full(2, 0.9, jnp.bfloat16))


def test_to_optax_hands_extra_arguments_to_the_loss():
    def loss(p, target):
        return jnp.sum((p - target) ** 2)

    tx, p = to_optax(eqopt.Backtracking(eqopt.SGD(0.5))), jnp.zeros(2)
    value, grad = jax.value_and_grad(loss)(p, 3.0)
    updates, _ = tx.update(grad, tx.init(p), p, value=value, grad=grad, value_fn=loss, target=3.0)
    assert np.all(updates == 3)


@pytest.mark.parametrize(
    "build", [lambda: eqopt.LossScale(eqopt.SGD(1)), lambda: eqopt.SGD(1).init(X)]
)
def test_to_optax_refuses_what_a_client_would_misuse(build):
    with pytest.raises(TypeError, match="client"):
        to_optax(build())


def test_from_optax_carries_no_injected_hyperparameter():
    old = FromOptax(optax.inject_hyperparams(optax.sgd)(0.1)).init(X)
    opt = FromOptax(optax.inject_hyperparams(optax.sgd)(1.0)).init(X, carry=old)
    assert not np.any(opt.step(X, X)[0])


def test_to_optax_changes_no_result():
    template, (params, grads) = eqopt.MultiSteps(eqopt.AdamW(1e-3), 2), random_problem()
    path = optax_trajectory(to_optax(template, frozen="vector"), params, grads)
    assert_close(path, trajectory(template, params, grads, frozen="vector")[0], 1e-7)


def test_to_optax_needs_params():
    tx = to_optax(eqopt.SGD(0.1))
    with pytest.raises(TypeError, match="params"):
        tx.update(X, tx.init(X))


def test_flax_train_state_and_plain_step():
    net = nn.Dense(2)
    params = net.init(jax.random.key(0), X)
    gradient = jax.grad(lambda p: jnp.sum(net.apply(p, X) ** 2))

    def train(tx):
        state = TrainState.create(apply_fn=net.apply, params=params, tx=tx)
        return jax.lax.fori_loop(
            0, 10, lambda _, s: s.apply_gradients(grads=gradient(s.params)), state
        ).params

    direct = jax.lax.fori_loop(
        0,
        10,
        lambda _, c: c[1].step(gradient(c[0]), c[0]),
        (params, eqopt.AdamW(0.01).init(params)),
    )[0]
    expected = train(optax.adamw(0.01))
    assert_close((train(to_optax(eqopt.AdamW(0.01))), direct), (expected, expected), 1e-5)


@pytest.mark.parametrize("storage", [eqopt.Storage(), eqopt.Storage(pack=True)])
def test_flax_nnx_optimizer(storage):
    # NNX uses JAX's internals, and at times cannot be imported beside the newest jax.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    @nnx.jit
    def step(net, optimizer):
        optimizer.update(net, nnx.grad(lambda net: jnp.sum(net(X) ** 2))(net))

    def train(tx):
        net = nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(i)) for i in range(2)))
        optimizer = nnx.Optimizer(net, tx, wrt=nnx.Param)
        for _ in range(10):
            step(net, optimizer)
        return nnx.state(net)

    ours = eqopt.Chain(eqopt.ClipByGlobalNorm(1), eqopt.AdamW(0.01))
    theirs = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.01))
    assert_close(train(to_optax(ours, storage=storage)), train(theirs), 1e-5)


@pytest.mark.parametrize("opt", [eqopt.SGD(0.1, momentum=0.5), eqopt.LBFGS()], ids=["sgd", "lbfgs"])
def test_optimistix(opt):
    solver = optimistix.OptaxMinimiser(to_optax(opt), rtol=1e-6, atol=1e-6)
    solution = optimistix.minimise(
        lambda y, _: jnp.sum((y["x"] - 2) ** 2), solver, {"x": jnp.zeros(3)}
    )
    assert_close(solution.value, np.full(3, 2.0), 1e-4)
