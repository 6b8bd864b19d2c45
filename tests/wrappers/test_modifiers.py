"""Each modifier against its paper's formula, written in NumPy around Adam."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import AdamW, Cautious, CautiousDecay, Hyperball
from tests.support import assert_close, gradient_like, random_problem, trajectory

RATE, DECAY = 0.01, 0.3
norm = np.linalg.norm


def masked(u, g):
    mask = u * g > 0
    return u * mask / max(mask.mean(), 1e-3)


def on_sphere(w, radius):
    return radius * w / norm(w)


FORMULAS = {
    "cautious": (Cautious, lambda w, u, g, r: w - RATE * (masked(u, g) + DECAY * w)),
    "cautious decay": (CautiousDecay, lambda w, u, g, r: w - RATE * (u + DECAY * (u * w >= 0) * w)),
    "both": (
        lambda x: Cautious(CautiousDecay(x)),
        lambda w, u, g, r: w - RATE * (masked(u, g) + DECAY * (u * w >= 0) * w),
    ),
    "hyperball": (Hyperball, lambda w, u, g, r: on_sphere(w - RATE * on_sphere(u, r), r)),
}


@pytest.mark.parametrize(("modify", "formula"), FORMULAS.values(), ids=FORMULAS)
def test_follows_the_paper(modify, formula, x64):
    params, grads = random_problem(np.float64, {"w": (4, 3)})
    w, m, v, expected = np.asarray(params["w"]), 0, 0, []
    for t, g in enumerate(np.asarray(grads["w"]), 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        expected.append(w := formula(w, u, g, norm(params["w"])))
    path, opt = trajectory(modify(AdamW(RATE, weight_decay=DECAY)), params, grads)
    assert_close(path, np.array(expected), 1e-10)
    assert [x for key, x in opt.state_dict().items() if key.endswith("weight_decay")] == [DECAY]


def test_no_decay_holds_under_a_modifier():
    params = {"spared": jnp.ones(2), "decayed": jnp.ones(2)}
    opt = CautiousDecay(AdamW(0.5, weight_decay=0.5, no_decay="spared")).init(params)
    new, _ = opt.step(gradient_like(params, 0), params)
    assert np.all(new["spared"] == 1) and np.all(new["decayed"] == 0.75)


def test_hyperball_holds_each_stacked_matrix_and_leaves_the_rest_to_the_rule():
    layers = eqx.filter_vmap(lambda k: eqx.nn.Linear(3, 4, key=k))(
        jax.random.split(jax.random.key(0), 2)
    )
    model = layers, jnp.zeros((2, 2))
    (new, zero), _ = Hyperball(eqopt.SGD(0.5)).init(model).step(gradient_like(model), model)
    assert_close(norm(new.weight, axis=(1, 2)), norm(layers.weight, axis=(1, 2)), 1e-6)
    assert_close((new.bias, zero), (layers.bias - 0.5, np.full((2, 2), -0.5)), 1e-6)


def test_hyperball_converges_on_its_sphere():
    start, target = jnp.eye(2), jnp.array([[0.0, 1], [-1, 0]])
    opt = Hyperball(eqopt.Adam(eqopt.schedules.Linear(0.05, decay_steps=200, end_value=0))).init(
        start
    )
    end, _ = jax.lax.fori_loop(0, 200, lambda _, c: c[1].step(c[0] - target, c[0]), (start, opt))
    assert_close(end, target, 1e-3)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Cautious(eqopt.ProximalAdagrad(0.1)), "would undo"),
        (lambda: Hyperball(eqopt.Prodigy()), "directly around a rule"),
        (lambda: CautiousDecay(eqopt.Adam(0.1)), "decoupled"),
        (lambda: Cautious(eqopt.MultiSteps(AdamW(0.1), 2)), "directly around a rule"),
        (lambda: Hyperball(eqopt.ScheduleFreeSGD(0.1)), "nothing may move them"),
    ],
)
def test_refusals(build, words):
    with pytest.raises(TypeError, match=words):
        build()


def test_hyperball_sees_a_step_below_the_weights_spacing():
    w, direction = jnp.ones((2, 2)), np.array([[1.0, -1], [-1, 1]], np.float32)
    new, _ = Hyperball(eqopt.SGD(0.01)).init(w).step(1e-9 * direction, w)
    assert_close(new, on_sphere(1 - 0.01 * direction, 2), 1e-6)


def test_a_step_that_depends_on_the_weights_is_left_as_it_is():
    params, grads = random_problem(steps=1)
    lamb = eqopt.LAMB(0.1)
    assert_close(
        trajectory(Cautious(lamb), params, grads)[0], trajectory(lamb, params, grads)[0], 1e-6
    )
