import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt
from eqopt import FromOptax, schedules, to_optax
from tests.support import (
    assert_close,
    assert_follows_optax,
    assert_same_bits,
    gradient_like,
    mlp,
    optax_trajectory,
    quick_first,
    random_problem,
    trajectory,
)

pytestmark = pytest.mark.usefixtures("lenient")
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
ONE = np.ones(1, np.float32)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(optax.linear_schedule(0.01, 0, 100), mask={"matrix": True, "vector": False}),
        optax.partition(
            {"a": optax.sgd(0.01), "b": optax.lamb(0.01)}, {"matrix": "a", "vector": "b"}
        ),
        pytest.param(
            optax.inject_hyperparams(optax.adafactor, ("min_dim_size_to_factor",))(
                0.01, min_dim_size_to_factor=2
            ),
            marks=pytest.mark.slow,
        ),
        pytest.param(optax.sm3(0.01), marks=pytest.mark.slow),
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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "storage", [pytest.param(eqopt.Storage(), marks=pytest.mark.slow), eqopt.Storage(pack=True)]
)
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


@pytest.mark.parametrize(
    "opt",
    [eqopt.SGD(0.1, momentum=0.5), pytest.param(eqopt.LBFGS(), marks=pytest.mark.slow)],
    ids=["sgd", "lbfgs"],
)
def test_optimistix(opt):
    solver = optimistix.OptaxMinimiser(to_optax(opt), rtol=1e-6, atol=1e-6)
    solution = optimistix.minimise(
        lambda y, _: jnp.sum((y["x"] - 2) ** 2), solver, {"x": jnp.zeros(3)}
    )
    assert_close(solution.value, np.full(3, 2.0), 1e-4)


def moves(tx, state, steps=1, **extras):
    """How far each update moves a parameter of 1 whose gradient is 1, and the last state."""
    found = []
    for _ in range(steps):
        updates, state = tx.update(ONE, state, ONE, **extras)
        found.append(-float(updates[0]))
    return pytest.approx(found, abs=1e-6), state


def test_to_optax_takes_complex_gradients_as_optax_does():
    p = jnp.array(1 + 1j)
    for tx in (to_optax(eqopt.SGD(0.1)), optax.sgd(0.1)):
        assert_close(p + tx.update(2 * p, tx.init(p), p)[0], 0.8 + 0.8j, 1e-6)


# The rates, problems, length and tolerance are those of optax's tests of its own rules.
CONVERGING = {
    "adam": lambda: eqopt.Adam(0.1),
    "adabelief": lambda: eqopt.AdaBelief(0.01),
    "adabelief-decay": lambda: eqopt.AdaBelief(0.01, weight_decay=1e-4),
    "adafactor": lambda: eqopt.Adafactor(5e-3),
    "adagrad": lambda: eqopt.Adagrad(1.0),
    "adamax": lambda: eqopt.Adamax(0.1),
    "adamw": lambda: eqopt.AdamW(0.1),
    "amsgrad": lambda: eqopt.AMSGrad(0.1),
    "lamb": lambda: eqopt.LAMB(1e-3),
    "nadam": lambda: eqopt.NAdam(0.01),
    "nadamw": lambda: eqopt.AdamW(0.01, nesterov=True),
    "novograd": lambda: eqopt.NovoGrad(1e-3),
    "optimistic-adam": lambda: eqopt.OptimisticAdam(2e-3),
    "radam": lambda: eqopt.RAdam(5e-3),
    "rmsprop": lambda: eqopt.RMSProp(5e-3),
    "rmsprop-momentum": lambda: eqopt.RMSProp(5e-3, momentum=0.9),
    "sgd": lambda: eqopt.SGD(1e-3, momentum=0.9),
    "yogi": lambda: eqopt.Yogi(0.1),
}


@pytest.mark.parametrize("name", quick_first(CONVERGING, {"adam"}))
def test_to_optax_converges_on_complex_problems(name):
    a, tx = 1 + 1j, to_optax(CONVERGING[name]())
    bottom = np.array([a, -a, a], np.complex64)

    def square(z):
        return jnp.sum((z * z.conj()).real)

    def solve(loss, p):
        def step(_, carry):
            updates, state = tx.update(jax.grad(loss)(carry[0]).conj(), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        p = jnp.array(p, jnp.complex64)
        return jax.lax.fori_loop(0, 10_000, step, (p, tx.init(p)))[0]

    parabola = solve(lambda p: square(p - bottom), [-1, 10, 1])
    valley = solve(lambda p: square(a - p[0]) + 100 * square(p[1] - p[0] ** 2), [0, 0])
    np.testing.assert_allclose([*parabola, *valley], [*bottom, a, a**2], rtol=3e-2, atol=3e-2)


def test_inject_hyperparams():
    def factory(learning_rate, limit):
        rest = eqopt.Groups(rest=eqopt.SGD(lambda step: 2 * learning_rate))
        return to_optax(eqopt.Chain(eqopt.ClipByValue(limit), rest))

    def scanned(tx):
        return -jax.lax.scan(lambda s, _: tx.update(ONE, s, ONE)[::-1], tx.init(ONE), length=3)[1]

    rate = optax.linear_schedule(0.1, 0, 2)
    plain = optax.inject_hyperparams(lambda learning_rate: to_optax(eqopt.SGD(learning_rate)))
    assert moves(plain(rate), plain(rate).init(ONE), 3)[0] == [0.1, 0.05, 0]
    for tx in (plain(rate), optax.inject_hyperparams(factory)(rate, 0.5)):
        assert_close(scanned(tx), np.array([[0.1], [0.05], [0]]), 1e-6)
    state = (tx := plain(0.1)).init(ONE)
    state.hyperparams["learning_rate"] = jnp.float32(0.3)
    assert moves(tx, state)[0] == [0.3]


def test_the_latest_change_wins_between_template_and_replace():
    slow, fast = (to_optax(eqopt.SGD(rate)) for rate in (0.1, 0.5))
    state = slow.init(ONE)
    assert type(state) is eqopt.SGD
    found, state = moves(slow, state.replace(learning_rate=0.2), 2)
    assert found == [0.2, 0.2]
    found, state = moves(fast, state)
    assert found == [0.5] and state.metrics()["learning_rate"] == 0.5
    found, state = moves(fast, state.replace(learning_rate=0.3))
    assert found == [0.3]

    ramp = to_optax(eqopt.SGD(schedules.Linear(1.0, decay_steps=10, end_value=0)))
    found, state = moves(ramp, state, 2)
    assert found == [0.6, 0.5]
    found, state = moves(ramp, state.replace(learning_rate=0.25))
    assert found == [0.25]
    assert moves(slow, state)[0] == [0.1]
    assert moves(slow, eqopt.SGD(0.75).init(ONE))[0] == [0.75]  # it has seen no template


@pytest.mark.parametrize("other", [eqopt.Lion(0.5), eqopt.SGD(0.5, momentum=0.9)], ids=repr)
def test_another_rule_refuses_an_old_state(other):
    with pytest.raises(TypeError, match="This state was made for SGD"):
        moves(to_optax(other), to_optax(eqopt.SGD(0.1)).init(ONE))
    with pytest.raises(TypeError, match="import_optax_state"):
        to_optax(other).update(ONE, optax.adam(0.1).init(ONE), ONE)


@pytest.mark.parametrize(
    "build",
    [
        lambda name: eqopt.AdamW(0.1, no_decay=name),
        lambda name: eqopt.AdamW(0.1, no_decay={key: key == name for key in "ab"}),
        lambda name: eqopt.ScaleRates(eqopt.SGD(0.1), {name: 2}),
        lambda name: eqopt.Groups(first=(name, eqopt.SGD(0.1)), rest=eqopt.SGD(1.0)),
        lambda name: eqopt.DoG(init_step=("distance", ord(name))),
    ],
    ids=["name", "mask", "factors", "groups", "tuple"],
)
def test_another_selector_or_option_refuses_an_old_state(build):
    params = {"a": ONE, "b": ONE}
    state = to_optax(build("a")).init(params)
    jax.eval_shape(to_optax(build("a")).update, params, state, params)
    with pytest.raises(TypeError, match="This state was made for"):
        to_optax(build("b")).update(params, state, params)


def test_an_update_runs_the_functions_of_its_own_transformation():
    state = to_optax(FromOptax(optax.sgd(0.125))).init(ONE)
    updates, new = to_optax(FromOptax(optax.sgd(0.5))).update(ONE, state, ONE)
    assert updates == -0.5
    assert jax.tree.structure(new) == jax.tree.structure(state)


def test_nnx_updates_keep_the_selectors_that_init_saw():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    before = layer.kernel[...]
    for spared in nnx.Param, ("bias", eqopt.Role.MATRIX):
        tx = to_optax(eqopt.AdamW(1.0, weight_decay=0.5, no_decay=spared))
        zeros = jax.tree.map(jnp.zeros_like, nnx.state(layer))
        nnx.Optimizer(layer, tx, wrt=nnx.Param).update(layer, zeros)
        assert layer.kernel[...] == before


def test_a_rate_is_differentiated_once_wherever_it_enters():
    def tx(rate):
        return to_optax(eqopt.SGD(rate))

    def slope(transformation, state):
        return jax.grad(lambda r: transformation(r).update(ONE, state(r), ONE)[0].sum())(0.5)

    old = tx(0.5).init(ONE)
    assert slope(tx, lambda rate: tx(rate).init(ONE)) == -1
    assert slope(tx, lambda _: old) == -1
    assert slope(lambda _: tx(0.5), lambda rate: old.replace(learning_rate=rate)) == -1


def test_a_donated_state_leaves_the_template_whole():
    tx = to_optax(eqopt.SGD(jnp.float32(0.5)))
    donating, state = jax.jit(lambda s: tx.update(ONE, s, ONE)[1], donate_argnums=0), tx.init(ONE)
    state = donating(tx.update(ONE, donating(state), ONE)[1])
    assert moves(tx, state)[0] == [0.5]


def test_states_of_to_optax_trade_files_with_plain_optimizers(tmp_path):
    path, template = tmp_path / "run", eqopt.SGD(0.1)
    tx, later = to_optax(template), to_optax(eqopt.SGD(0.5))
    eqopt.save(path, tx.init(ONE).replace(learning_rate=0.2))
    assert moves(tx, eqopt.load(path, jax.eval_shape(tx.init, ONE)))[0] == [0.2]
    assert moves(later, eqopt.load(path, later.init(ONE), hyperparameters="current"))[0] == [0.5]
    assert moves(tx, eqopt.load(path, tx.init(ONE), hyperparameters="current"))[0] == [0.1]

    eqopt.save(path, eqopt.load(path, template.init(ONE)))
    for like in (tx.init(ONE), jax.eval_shape(tx.init, ONE)):
        assert moves(tx, eqopt.load(path, like))[0] == [0.2]


def test_to_optax_passes_on_declarations_values_and_weights():
    params = {"w": jnp.ones((2, 3, 4)), "e": jnp.ones((5, 2))}
    declared = {"axes": {"w": "stack in out"}, "roles": {"e": eqopt.Role.EMBEDDING}}
    expected = eqopt.SGD(1).init(params, **declared).summary()
    assert to_optax(eqopt.SGD(1), **declared).init(params).summary() == expected
    assert expected != eqopt.SGD(1).init(params).summary()

    tx = to_optax(eqopt.PolyakSGD())
    assert moves(tx, tx.init(ONE), value=0.25)[0] == [0.25]
    with pytest.raises(TypeError, match="value"):
        moves(tx, tx.init(ONE))
    tx = to_optax(eqopt.MultiSteps(eqopt.SGD(1), 2))
    _, state = tx.update(ONE, tx.init(ONE), ONE, weight=1, value=X)
    assert tx.update(5 * ONE, state, ONE, weight=3)[0] == -4


def test_flax_serialises_a_train_state():
    def start():
        tx = to_optax(eqopt.SkipNonFinite(eqopt.Adam(schedules.CosineDecay(0.1, 9))))
        return TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=tx)

    state = start().apply_gradients(grads={"w": jnp.ones(2)})
    state = state.replace(opt_state=state.opt_state.replace(learning_rate=0.5))
    loaded = flax.serialization.from_bytes(start(), flax.serialization.to_bytes(state))
    assert eqx.tree_equal(loaded.opt_state, state.opt_state)
    assert_close(*(x.apply_gradients(grads=x.params).params for x in (loaded, state)), 0)


def test_metrics_and_eval_params_inside_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    net = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    tx = to_optax(eqopt.AverageWeights(eqopt.SGD(0.5), None))
    optimizer = nnx.Optimizer(net, tx, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(net, nnx.grad(lambda net: net.bias[...].sum())(net))
    opt = nnx.as_pure(optimizer.opt_state)
    assert (opt.metrics()["count"], opt.metrics()["learning_rate"]) == (2, 0.5)
    averaged = nnx.clone(net)
    nnx.update(averaged, opt.eval_params(nnx.state(net, nnx.Param)))
    assert (net.bias[...], averaged.bias[...]) == (-1, -0.75)

    nnx.update(optimizer.opt_state, nnx.state(opt.replace(learning_rate=2)))
    optimizer.update(net, nnx.grad(lambda net: net.bias[...].sum())(net))
    assert net.bias[...] == -3


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_to_optax_on_a_mesh_traces_once(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    tx, traces = to_optax(eqopt.SGD(0.5, momentum=0.5)), []

    @jax.jit
    def step(p, state):
        traces.append(None)
        updates, state = tx.update(p, state, p)
        return p + updates, state

    p = jax.device_put(np.ones(4, np.float32), NamedSharding(mesh, PartitionSpec("data")))
    state = tx.update(p, tx.init(p), p)[1]
    step(*step(p, tx.init(p)))
    step(p, state)
    assert len(traces) == 1
