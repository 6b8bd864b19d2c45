"""The rules of optax and optax.contrib beyond the classics, and MARS, Scion and Kron."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import eqopt
from tests.catalogue import build
from tests.support import (
    assert_close,
    assert_same_bits,
    default_promotion,
    random_problem,
    trajectory,
)

slow = pytest.mark.slow

SHAPES = {"tall": (4, 3), "wide": (2, 5), "vector": (5,)}
MATRICES = {"tall": True, "wide": True, "vector": False}


def falling(step):
    return 1 / (1 + jnp.asarray(step, float) / 50)


def loss(params, batch):
    """Noisy, not quadratic, and with a diagonal Hessian, which random signs find exactly."""
    return sum(jnp.sum(jnp.cosh(x / 2 - batch[name] / 8) - 1) for name, x in params.items())


def descent(opt, params, batches, loss=loss):
    def step(carry, batch):
        params, opt, _ = carry[1].descend(loss, carry[0], batch)
        return (params, opt), params

    (_, opt), path = jax.lax.scan(step, (params, opt.init(params)), batches)
    return path, opt


def optax_descent(tx, params, batches):
    def step(carry, batch):
        params, objective = carry[0], functools.partial(loss, batch=batch)
        value, grads = jax.value_and_grad(objective)(params)
        updates, state = tx.update(grads, carry[1], params, value=value, obj_fn=objective)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    tx = optax.with_extra_args_support(tx)
    with default_promotion():
        return jax.lax.scan(step, (params, tx.init(params)), batches)[1]


def alike(ours, theirs, *args, **options):
    return ours(*args, **options), theirs(*args, **options)


def madgrad(*args, **options):
    """optax's, with a count whose root is not taken in float32."""
    tx = contrib.madgrad(*args, **options)
    return tx._replace(init=lambda params: optax.tree.cast(tx.init(params), float))


DEFAULTS = {
    "PolyakSGD": alike(eqopt.PolyakSGD, optax.polyak_sgd),
    "MoMo": alike(eqopt.MoMo, contrib.momo),
    "MoMoAdam": alike(eqopt.MoMoAdam, contrib.momo_adam),
    "DoG": alike(eqopt.DoG, contrib.dog),
    "DoWG": alike(eqopt.DoWG, contrib.dowg),
    "DAdaptAdamW": alike(eqopt.DAdaptAdamW, contrib.dadapt_adamw),
    "MADGRAD": alike(eqopt.MADGRAD, madgrad, 0.01),
    "Fromage": alike(eqopt.Fromage, optax.fromage, 0.01),
    "SignSGD": alike(eqopt.SignSGD, optax.sign_sgd, 0.01),
    "OptimisticAdam": alike(eqopt.OptimisticAdam, optax.optimistic_adam_v2, 0.01),
    "GaLore": (eqopt.GaLore(0.01, rank=1, outputs_last=False), contrib.galore(0.01, rank=1)),
    "Sophia": alike(eqopt.Sophia, contrib.sophia, 0.01),
    "Mechanic": (eqopt.Mechanic(eqopt.Adam(1.0)), contrib.mechanize(optax.adam(1.0))),
}

MOMO = {"lower_bound": 0.05, "weight_decay": 0.02, "adapt_lower_bound": True}
ADAM = {"b1": 0.8, "b2": 0.9, "eps": 1e-3}
MECHANIC = {"weight_decay": 0.5, "eps": 1e-6, "s_init": 1e-3, "num_betas": 3}
SOPHIA = {"gamma": 20.0, "clip_threshold": 0.7, "update_interval": 3, "weight_decay": 0.1, **ADAM}
GALORE = {"rank": 1, "update_proj_gap": 30, "scale": 0.5, "weight_decay": 0.1}
OPTIONS = {
    "PolyakSGD": alike(eqopt.PolyakSGD, optax.polyak_sgd, 2.5, f_min=0.2, eps=0.01, variant="sps+"),
    "MoMo": alike(eqopt.MoMo, contrib.momo, lambda t: 9 * falling(t), beta=0.7, **MOMO),
    "MoMoAdam": alike(eqopt.MoMoAdam, contrib.momo_adam, falling, **ADAM, **MOMO),
    "DoG": (
        eqopt.DoG(falling, init_step=("distance", 0.01), weight_decay=0.1, no_decay="vector"),
        contrib.dog(falling, ("distance", 0.01), weight_decay=0.1, mask=MATRICES),
    ),
    "DoG-rate": alike(eqopt.DoG, contrib.dog, init_step=("learning_rate", 0.01), eps=0.1),
    "DoWG": alike(eqopt.DoWG, contrib.dowg, 0.5, init_estim_sq_dist=0.01, weight_decay=0.1),
    "DAdaptAdamW": (
        eqopt.DAdaptAdamW(falling, **ADAM, estim_lr0=1e-3, weight_decay=0.1, no_decay="vector"),
        contrib.dadapt_adamw(falling, (0.8, 0.9), 1e-3, 1e-3, 0.1, MATRICES),
    ),
    "MADGRAD": alike(eqopt.MADGRAD, madgrad, falling, momentum=0.5, weight_decay=0.1),
    "Fromage": alike(eqopt.Fromage, optax.fromage, 0.1, min_norm=0.5),
    "OptimisticAdam": alike(
        eqopt.OptimisticAdam, optax.optimistic_adam_v2, 0.1, alpha=0.5, beta=2, nesterov=False
    ),
    "GaLore": (
        eqopt.GaLore(0.01, outputs_last=False, **GALORE, **ADAM),
        contrib.galore(0.01, **GALORE, base_optimizer=optax.scale_by_adam(**ADAM)),
    ),
    "Sophia": alike(eqopt.Sophia, contrib.sophia, 0.05, **SOPHIA),
    "Mechanic": (
        eqopt.Mechanic(eqopt.SGD(falling, momentum=0.5), **MECHANIC),
        contrib.mechanize(optax.sgd(falling, momentum=0.5), **MECHANIC),
    ),
}


def assert_follows(name, ours, theirs):
    params, batches = random_problem(np.float64, SHAPES)
    expected = optax_descent(theirs, params, batches)
    assert all(np.max(abs(x[-1] - x[0])) > 1e-3 for x in expected.values())
    # optax takes GaLore's singular vectors in float32.
    assert_close(descent(ours, params, batches)[0], expected, 1e-5 if name == "GaLore" else 1e-9)


@pytest.mark.parametrize("name", DEFAULTS)
def test_follows_optax(name, x64):
    assert_follows(name, *DEFAULTS[name])


@slow
@pytest.mark.parametrize("name", DEFAULTS)
def test_follows_optax_in_float32(name):
    ours, theirs = DEFAULTS[name]
    params, batches = random_problem(np.float32, SHAPES)
    # In float32, optax strays from its own float64 run on these two, by 6e-5 and 3e-3.
    with jax.enable_x64(name in ("DAdaptAdamW", "Mechanic")):
        expected = optax_descent(theirs, *optax.tree.cast((params, batches), float))
    assert_close(descent(ours, params, batches)[0], expected, 1e-5)


@slow
@pytest.mark.parametrize("name", OPTIONS)
def test_follows_optax_with_other_options(name, x64):
    assert_follows(name, *OPTIONS[name])


def steady(opt, params, grads, steps):
    many = jax.tree.map(lambda x: jnp.broadcast_to(x, (steps, *x.shape)), grads)
    path, opt = trajectory(opt, params, many)
    return jax.tree.map(lambda x: x[-1], path), opt


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({}, 0.4),
        ({"scaling": 0.5}, 0.2),
        ({"max_learning_rate": 0.1, "scaling": 0.5}, 0.05),
        ({"f_min": 15}, -0.2),
        ({"f_min": 15, "variant": "sps+"}, 0),
    ],
)
def test_polyaks_step(options, rate):
    params, grad = jnp.zeros(2), jnp.array([3.0, 4.0])
    params, opt = eqopt.PolyakSGD(**options).init(params).step(grad, params, value=10.0)
    assert_close((params, opt.metrics()["estim_lr"]), (-rate * grad, rate), 1e-6)


def test_momo_spares_no_decay():
    params = {"a": jnp.ones(1), "b": jnp.ones(1)}
    opt = eqopt.MoMo(1.0, weight_decay=1.0, no_decay="b").init(params)
    # The decay alone brings the linear model from 1 down to 0.5, so tau = 2 * 0.5 / 2.
    assert_close(opt.step(params, params, value=1.0)[0], [np.zeros(1), np.full(1, 0.5)], 1e-6)


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.DoG(init_step=("distance", 1e-9)),
        pytest.param(eqopt.DoG(init_step=("learning_rate", 1e-9)), marks=slow),
        pytest.param(eqopt.DoWG(init_estim_sq_dist=1e-16), marks=slow),
        pytest.param(eqopt.DAdaptAdamW(), marks=slow),
        eqopt.Mechanic(eqopt.Adam(1.0)),
    ],
    ids=lambda opt: type(opt).__name__,
)
def test_a_first_step_too_small_to_register_is_no_reason_to_stall(opt):
    path, _ = descent(opt, jnp.array(50.0), jnp.full(500, 52.0), lambda p, to: (p - to) ** 2)
    assert np.min(abs(path - 52)) < 1e-3


@slow
@pytest.mark.parametrize("name", ["DoG", "DoWG", "MADGRAD", "Mechanic"])
def test_the_start_is_the_weights_of_the_first_update(name):
    @jax.jit
    def run(seen):
        params, opt = jnp.full(2, 10.0), build(name).init(seen)
        for _ in range(2):
            params, opt = opt.step(jnp.ones(2), params)
        return params, opt.state_dict()

    assert_same_bits(run(jnp.ones(2)), run(jnp.full(2, 10.0)))


@slow
@pytest.mark.parametrize(
    "template", [eqopt.DoG(init_step=("distance", 0.1)), eqopt.DoWG(eps=0.01)], ids=["DoG", "DoWG"]
)
def test_a_frozen_parameter_leaves_the_distance_and_the_sum(template):
    params, grads = {"a": jnp.ones(2), "b": jnp.ones(2)}, {"a": jnp.full(2, 9.0), "b": jnp.zeros(2)}
    params, old = steady(template, params, grads, 20)
    grads = {"a": None, "b": jnp.ones(2)}
    carried, fresh = (template.init(params, frozen="a", carry=x) for x in (old, None))
    assert_close(carried.step(grads, params)[0], fresh.step(grads, params)[0], 1e-6)


@slow
@pytest.mark.parametrize("name", ["MoMo", "MoMoAdam"])
def test_momos_model_survives_freezing_and_a_restart(name):
    """With weights that never move, the model's height is the loss: tau = 1 / <d, d / D>."""
    params = {"a": jnp.full(1, 7.0), "b": jnp.ones(1)}
    grads, template = {"a": jnp.ones(1), "b": jnp.full(1, 2.0)}, getattr(eqopt, name)(100.0)
    old = template.init(params)
    for _ in range(2):
        _, old = old.step(grads, params, value=1.0)
    opt = template.init(params, frozen="a", carry=eqopt.Carry(old, restart=True))
    assert_close(opt.step(grads | {"a": None}, params, value=1.0)[0]["b"], np.full(1, 0.5), 1e-4)


BY_LAYER = {
    "Fromage": eqopt.Fromage(0.1),
    "MARS": eqopt.MARS(0.1),
    "GaLore": eqopt.GaLore(0.1, rank=1),
    "Scion": eqopt.Scion(0.1),
    "Kron": eqopt.Kron(0.1),
}


@slow
@pytest.mark.parametrize("name", BY_LAYER)
def test_a_stacked_layer_does_not_see_its_neighbour(name):
    keys = jax.random.split(jax.random.key(0), 2)
    model = eqx.filter_vmap(lambda key: eqx.nn.Linear(3, 4, key=key))(keys)
    _, drawn = random_problem(shapes={"w": (2, 4, 3), "b": (2, 4)}, steps=5)
    grads = eqx.tree_at(lambda x: (x.weight, x.bias), model, (drawn["w"], drawn["b"]))
    louder = jax.tree.map(lambda x: x.at[:, 1].set(100 * x[::-1, 1]), grads)
    run = jax.jit(lambda grads: trajectory(BY_LAYER[name], model, grads)[0])
    first = (jax.tree.map(lambda x: x[:, 0], run(x)) for x in (grads, louder))
    assert_close(*first, 1e-6)


@slow
@pytest.mark.parametrize(
    "name", ["DoG", "DAdaptAdamW", "MADGRAD", "GaLore", "MARS", "Scion", "Kron", "Mechanic"]
)
def test_a_huge_gradient_leaves_all_finite(name):
    params, grads = random_problem(shapes={"w": (3, 2)}, steps=8)
    path, opt = trajectory(build(name), params, {"w": grads["w"].at[4, 0, 0].set(1e30)})
    assert all(np.all(np.isfinite(x)) for x in jax.tree.leaves((path, opt.state_dict())))


def test_sophia_finds_the_diagonal_of_a_dense_hessian():
    hessian = jnp.array([[2.0, 1.0], [1.0, 5.0]])
    opt = eqopt.Sophia(0.0, b2=0.998, update_interval=1)
    _, opt = descent(
        opt, {"x": jnp.ones(2)}, jnp.ones(4000), lambda p, _: p["x"] @ hessian @ p["x"]
    )
    # Each draw is off by 2, and the average is worth 1,000 draws: 0.06.
    assert_close(opt.state["nu"]["x"], 2 * jnp.diag(hessian), 0.25)


def test_galore_holds_small_moments():
    params = {"w": jnp.zeros((20, 30))}
    opt = eqopt.GaLore(1, rank=2).init(params, axes={"w": "out in"})
    shapes = {slot: x["w"].shape for slot, x in opt.state.items()}
    assert shapes == {"mu": (1, 2, 20), "nu": (1, 2, 20), "projector": (1, 30, 2)}


def test_scions_step_has_the_radius_in_each_norm():
    params, grad = jnp.zeros((2, 2)), jnp.array([[3.0, -4.0], [4.0, 0.0]])
    expected = {
        "sign": np.array([[1, -1], [1, 0]]) / 2,
        "column": np.array([[0.6, -1], [0.8, 0]]) * 2**0.5,
        "row": np.array([[0.6, -0.8], [1, 0]]) / 2**0.5,
    }
    for norm, unit in expected.items():
        opt = eqopt.Scion(0.5, scale=4, norm=norm).init(params, axes={"params": "out in"})
        assert_close(opt.step(grad, params)[0], -2 * unit, 1e-6)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (2, 3, 1, 0), (2, 3, 0, 1)])
def test_scion_finds_a_convolutions_positions_in_each_layout(order):
    # One entry has the singular value 1, and one Newton-Schulz step maps that to a + b + c.
    grad = np.zeros((2, 5, 3, 3), np.float32)
    grad[0, 0, 0, 0] = 1
    grad, axes = grad.transpose(order), " ".join("in" if axis else "out" for axis in order)
    opt = eqopt.Scion(1.0, ns_steps=1).init(grad, axes={"params": axes})
    expected = (3.4445 - 4.7750 + 2.0315) * (2 / 5) ** 0.5 / 9
    assert_close(opt.step(grad, 0 * grad)[0], -expected * grad, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.complex64, marks=slow)])
def test_kron_whitens_correlated_gradients(dtype, lenient):
    rng = np.random.default_rng(0)

    def normal(*shape):
        real, imaginary = rng.normal(size=(2, *shape))
        return (real + 1j * imaginary if dtype == np.complex64 else real).astype(dtype)

    grads = (normal(3, 3) + 2 * np.eye(3, dtype=dtype)) @ normal(4000, 3, 2) @ normal(2, 2)
    opt = eqopt.Kron(1.0, b1=0, preconditioner_lr=0.01, preconditioner_update_probability=1)
    path, _ = trajectory(opt, jnp.zeros((3, 2), dtype), grads, axes={"params": "out in"})
    steps = np.diff(path, axis=0)[2000:]
    steps = steps.reshape(-1, 6)
    covariance = steps.conj().T @ steps / len(steps)
    assert_close(covariance / np.mean(np.diag(covariance)), np.eye(6), 0.15)


@slow
def test_kron_trains_on_after_a_long_idle_spell():
    grads = jnp.zeros((2000, 2, 2)).at[-1].set(1e3)
    opt = eqopt.Kron(preconditioner_update_probability=1, outputs_last=False)
    path, _ = trajectory(opt, jnp.ones((2, 2)), grads)
    assert_close(jnp.sqrt(jnp.mean((path[-1] - 1) ** 2)), 1.1e-3, 1e-6)


@slow
def test_krons_derivative_goes_through_its_factors(x64):
    params, grads = random_problem(np.float64, {"w": (3, 2)}, steps=4)

    @jax.jit
    def outcome(scale):
        opt = eqopt.Kron(1.0, outputs_last=False)
        return trajectory(opt, params, {"w": scale * grads["w"]})[0]["w"].sum()

    assert_close(jax.grad(outcome)(1.0), (outcome(1 + 1e-6) - outcome(1 - 1e-6)) / 2e-6, 1e-6)


@slow
def test_mechanic_sits_out_a_step_that_a_guard_skips():
    params, grads = random_problem(shapes={"w": (3,)}, steps=6)
    opt = eqopt.Mechanic(eqopt.SkipNonFinite(eqopt.Adam(1.0)), s_init=0.01)
    spoilt = {"w": jnp.insert(grads["w"], 3, jnp.nan, axis=0)}
    found, expected = (trajectory(opt, params, x)[0]["w"][-1] for x in (spoilt, grads))
    assert_close(found, expected, 1e-7)


@pytest.mark.parametrize(
    "make",
    [
        lambda: eqopt.Mechanic(eqopt.MultiSteps(eqopt.Adam(1.0), 2)),
        lambda: eqopt.Mechanic(eqopt.Lookahead(eqopt.Adam(1.0))),
        lambda: eqopt.Mechanic(eqopt.DoG()),
        lambda: eqopt.Mechanic(eqopt.LBFGS()),
        lambda: eqopt.Lookahead(eqopt.Mechanic(eqopt.Adam(1.0))),
        lambda: eqopt.Cautious(eqopt.MADGRAD(0.1)),
        lambda: eqopt.MultiSteps(eqopt.Sophia(0.1), 2),
    ],
)
def test_stacks_that_cannot_be_right_are_refused(make):
    with pytest.raises(TypeError, match="cannot go inside"):
        make()


@pytest.mark.parametrize("init_step", [1e-6, ("rate", 1), ("distance", 0), ("distance", "1")])
def test_dog_explains_init_step(init_step):
    with pytest.raises(ValueError, match="pair of 'heuristic'"):
        eqopt.DoG(init_step=init_step)
