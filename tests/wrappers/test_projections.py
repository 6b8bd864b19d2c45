import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, Projected, Storage
from eqopt.projections import Box, L1Ball, L2Ball, NonNegative, Simplex
from tests.support import (
    assert_close,
    assert_same_bits,
    default_promotion,
    random_problem,
    trajectory,
)

ORACLES = {
    "box": (
        Box(-0.3, 0.5),
        lambda x: optax.projections.projection_box(x, *(dict.fromkeys(x, b) for b in (-0.3, 0.5))),
    ),
    "non-negative": (NonNegative(), optax.projections.projection_non_negative),
    "l2": (L2Ball(2), lambda x: optax.projections.projection_l2_ball(x, 2)),
    "l1": (L1Ball(2), lambda x: optax.projections.projection_l1_ball(x, 2)),
    "simplex": (Simplex(2), lambda x: optax.projections.projection_simplex(x, 2)),
}


@pytest.mark.parametrize(("projection", "oracle"), ORACLES.values(), ids=ORACLES)
def test_follows_optax(projection, oracle, x64):
    def step(params, grads):
        return (oracle(jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)),) * 2

    params, grads = random_problem(np.float64)
    with default_promotion():
        expected = jax.lax.scan(step, params, grads)[1]
    assert_close(trajectory(Projected(SGD(0.1), projection), params, grads)[0], expected, 1e-10)


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [
        (jnp.bfloat16, "compensated"),
        pytest.param(jnp.bfloat16, "stochastic", marks=pytest.mark.slow),
        pytest.param(jnp.float16, "nearest", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("projection", "holds"),
    [
        (Box(0.1, 0.3), lambda x: (x >= 0.1) & (x <= 0.3)),
        (L2Ball(0.7), lambda x: np.linalg.norm(x, axis=-1) <= 0.7),
        (L1Ball(0.7), lambda x: np.abs(x).sum(-1) <= 0.7),
    ],
    ids=["box", "l2", "l1"],
)
def test_bounds_hold_exactly_in_half_precision_under_other_wrappers(
    projection, holds, dtype, rounding
):
    params, grads = random_problem(dtype, {"w": (6,)})
    opt = eqopt.AverageWeights(eqopt.Lookahead(Projected(SGD(0.5), projection), 2), 0.9)
    path, opt = trajectory(opt, params, grads, storage=Storage(rounding=rounding))
    for x in (path["w"], opt.eval_params({"w": path["w"][-1]})["w"]):
        assert np.all(holds(np.asarray(x, np.float64)))


def test_bounds_round_inward_by_no_more_than_they_must(optimized):
    p = jnp.array([-1, 1], jnp.bfloat16)
    new, _ = Projected(SGD(0), Box(-0.1, 0.1)).init(p).step(p, p)
    assert new.tolist() == [-204 / 2048, 204 / 2048]  # 0.1 is 204.8 / 2048


def test_on_separately_and_array_bounds():
    params = {"a": jnp.array([3.0, 4]), "b": jnp.array([0.0, 2]), "c": jnp.array([3.0, 4])}
    opt = Projected(SGD(0), L2Ball(1), "[ab]", separately=True)
    opt = Projected(opt, Box(-np.inf, np.array([9, 3.5])), on="c")
    new, _ = opt.init(params).step(params, params)
    assert_close(new, [np.array([0.6, 0.8]), np.array([0.0, 1]), np.array([3, 3.5])], 1e-6)


def test_micro_steps_do_not_project():
    p = jnp.full(2, -1.0, jnp.float32)
    assert_same_bits(Projected(eqopt.MultiSteps(SGD(1), 2), NonNegative()).init(p).step(p, p)[0], p)


def test_the_simplex_survives_large_entries():
    p = jnp.array([1e9, 1e9, 0])
    assert Projected(SGD(0), Simplex()).init(p).step(p, p)[0].tolist() == [0.5, 0.5, 0]


def test_bad_input():
    p = jnp.ones(3)
    with pytest.raises(ValueError, match="lower <= upper"):
        Box(1, 0)
    with pytest.raises(TypeError, match="projection"):
        Projected(SGD(1), NonNegative)
    with pytest.raises(TypeError, match="broadcast to params"):
        Projected(SGD(1), Box(0, np.ones((3, 1)))).init(p).step(p, p)
    with pytest.raises(ValueError, match="matches nothing"):
        Projected(SGD(1), NonNegative(), eqopt.Role.BIAS).init(p)


@pytest.mark.parametrize("wide", [False, True])
def test_bounds_hold_exactly_in_float32(wide, optimized):
    with jax.enable_x64(wide):
        p = jnp.array([-1, 1], jnp.float32)
        new, _ = Projected(SGD(0), Box(-0.1, 0.1)).init(p).step(p, p)
    assert all(0.1 - 1e-8 < abs(x) <= 0.1 for x in new.tolist())


def test_replace_reaches_the_radius():
    p = jnp.array([3.0, 4])
    assert_close(
        Projected(SGD(0), L2Ball(1)).init(p).replace(radius=2.5).step(p, p)[0], p / 2, 1e-6
    )


def test_on_cannot_reach_into_another_group():
    opt = eqopt.Groups(first=("a", Projected(SGD(1), NonNegative(), "b")), rest=SGD(1))
    with pytest.raises(ValueError, match="no parameter of its own"):
        opt.init({"a": jnp.ones(2), "b": jnp.ones(2)})


def test_a_tree_of_bounds_is_shown_the_way():
    with pytest.raises(TypeError, match="nest"):
        eqopt.projections.Box({"a": 0.0}, {"a": 1.0})
