"""`ScaleRates`, against the same rule at the product of the rates."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, AdamW, ScaleRates
from tests.catalogue import build
from tests.support import (
    assert_close,
    assert_follows_optax,
    assert_same_bits,
    random_problem,
    trajectory,
)

# One of each kind: a norm for each layer, factors, a matrix, and a rate that is in the state.
RULES = ["LAMB", "NovoGrad", "Adafactor", "SM3", "Muon", "Shampoo", "FTRL", "MADGRAD", "Rprop"]
ONES = {"a": np.ones((3, 3), np.float32), "b": np.ones(3, np.float32)}


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def test_it_scales_the_step_and_the_decay_as_optax_does_at_that_rate():
    opt = ScaleRates(AdamW(0.1, weight_decay=0.5), {"matrix": 0.25})
    rules = {"matrix": optax.adamw(0.025, weight_decay=0.5)}
    rules["vector"] = optax.adamw(0.1, weight_decay=0.5)
    assert_follows_optax(opt, optax.partition(rules, {x: x for x in rules}), np.float64)


def test_arrays_line_up_with_leading_axes_and_matches_multiply():
    pairs = [("a", [1, 2, 3]), ("*", 2), ({"a": False, "b": True}, np.array([True, False, True]))]
    opt = ScaleRates(ScaleRates(SGD(0.01), pairs), [("a", 5), ("a", [[1, 1, 2]])])
    new, _ = opt.init(ONES).step(ONES, ONES)
    expected = {"a": 1 - 0.1 * np.outer([1, 2, 3], [1, 1, 2]), "b": np.array([0.98, 1, 0.98])}
    assert_close(new, expected, 1e-6)


@pytest.mark.parametrize(
    "inner",
    [
        eqopt.Adafactor(0.1, momentum=0.9, weight_decay_rate=0.1),
        slow(eqopt.Hyperball(AdamW(0.1))),
        slow(eqopt.Lookahead(eqopt.Cautious(AdamW(0.1)), 2)),
        slow(eqopt.Projected(SGD(0.1), eqopt.projections.Box(-0.1, 0.1))),
        slow(eqopt.SkipNonFinite(eqopt.MultiSteps(eqopt.Muon(0.1), 1))),
    ],
    ids=lambda opt: type(opt).__name__,
)
def test_a_factor_set_to_zero_stops_those_entries_at_once(inner):
    params, grads = random_problem(shapes={"w": (2, 4, 4)}, steps=1)
    grad = {"w": grads["w"][0]}
    opt = ScaleRates(inner, {"w": [1, 1]}).init(params, axes={"w": "stack in out"})
    start, opt = opt.step(grad, params)
    params, opt = start, eqx.tree_at(lambda opt: opt.factors["w"], opt, jnp.array([0.0, 1]))
    for sign in (-1, 1, -1):
        params, opt = opt.step({"w": sign * grad["w"]}, params)
    assert_same_bits(params["w"][0], start["w"][0])
    assert jnp.any(params["w"][1] != start["w"][1])


@pytest.mark.parametrize("rounding", ["compensated", slow("stochastic")])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(jnp.float16)])
def test_zero_keeps_half_precision_weights_and_their_remainders(dtype, rounding):
    master = jnp.array([1.001, -0.0, 0.9999, -3.14159, 1e-6, 1.0])
    half, storage = master.astype(dtype), eqopt.Storage(rounding=rounding)
    opt = ScaleRates(AdamW(0.1), {"*": [0, 0, 0, 0, 0, 1]})
    opt = opt.init(half, storage=storage, master=master if rounding == "compensated" else None)
    new, stepped = opt.step(jnp.ones_like(half).at[0].set(jnp.nan), half)
    assert_same_bits(new[:5], half[:5])
    assert_same_bits(stepped.master_params(new)[:5], opt.master_params(half)[:5])
    assert new[5] < 1


@pytest.mark.parametrize("name", [x if x == "LAMB" else slow(x) for x in RULES])
def test_each_layer_moves_as_if_alone_at_its_own_rate(name):
    params, grads = random_problem(shapes={"w": (3, 4, 4)}, steps=3)
    rule, factors = build(name), jnp.array([0, 0.5, 2])
    opt = ScaleRates(rule, {"w": factors})
    path, opt = trajectory(opt, params, grads, axes={"w": "stack in out"})
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(opt.inner.state))

    def alone(factor, params, grads):
        own = rule.replace(learning_rate=factor * jnp.float32(rule.learning_rate))
        return trajectory(own, params, grads, axes={"w": "in out"})[0]

    expected = jax.vmap(alone, (0, 0, 1), 1)(factors, params, grads)
    assert_close(path["w"][:, 1:], expected["w"][:, 1:], 1e-5)
    assert_same_bits(path["w"][-1, 0], params["w"][0])


def test_a_factor_has_a_derivative_even_at_zero():
    def moved(factor):
        opt = ScaleRates(SGD(0.1), {"b": [factor, 1, 1]}).init(ONES)
        return opt.step(ONES, ONES)[0]["b"].sum()

    assert_close(jax.jit(jax.vmap(jax.grad(moved)))(jnp.array([0.0, 2])), np.full(2, -0.1), 1e-7)


def test_checkpoints_hold_factors_by_their_glob(tmp_path):
    eqopt.save(tmp_path / "opt", ScaleRates(SGD(0.1), {"a": 2, "b": [1, 2, 3]}).init(ONES))
    like = ScaleRates(SGD(0.1), {"b": np.ones(3), "a": 1}).init(ONES)
    new, _ = eqopt.load(tmp_path / "opt", like, hyperparameters="saved").step(ONES, ONES)
    assert_close(new, {"a": np.full((3, 3), 0.8), "b": np.array([0.9, 0.8, 0.7])}, 1e-6)


def test_packed_grouped_and_frozen_parameters():
    params = dict.fromkeys("abcde", ONES["b"])
    inner = eqopt.Groups(last=("d", SGD(0.2)), rest=eqopt.Adam(0.1))
    opt = ScaleRates(inner, {"a": [0, 1, 2], ("b", "d", "e"): 3})
    new, _ = opt.init(params, frozen="e", storage=eqopt.Storage(pack=True)).step(params, params)
    expected = [[1, 0.9, 0.8], [0.7] * 3, [0.9] * 3, [0.4] * 3, [1] * 3]
    assert_close(np.stack(list(new.values())), np.array(expected), 1e-5)


@pytest.mark.parametrize(
    ("inner", "factors", "error", "message"),
    [
        (SGD(0.1), {"c": 2}, ValueError, "ScaleRates: 'c' matches no parameter"),
        (SGD(0.1), {"a": [1, 2]}, ValueError, r"shape \(2,\).*leading axes of a"),
        (SGD(0.1), {"b": np.ones((3, 1))}, ValueError, "leading axes of b"),
        (SGD(0.1), {"a": -1}, ValueError, "at least 0"),
        (SGD(0.1), {"a": [1, np.nan, 1]}, ValueError, "finite"),
        (SGD(0.1), {"a": "2"}, TypeError, "real number or an array"),
        (SGD(0.1), {"a": eqopt.schedules.Constant(1)}, TypeError, "real number or an array"),
        (SGD(0.1), 0.5, TypeError, "dict with selectors for keys"),
        (eqopt.Prodigy(), {"a": 2}, TypeError, "Prodigy cannot go inside ScaleRates"),
        (eqopt.LAMB(0.1), {"a": [1, 2, 3]}, TypeError, "rate of a may vary only along stack axes"),
    ],
)
def test_mistakes(inner, factors, error, message):
    with pytest.raises(error, match=message):
        ScaleRates(inner, factors).init(ONES).step(ONES, ONES)


def test_layers_that_share_a_slot_cannot_differ_in_rate():
    params = {"w": np.ones((2, 3, 3), np.float32)}
    opt = ScaleRates(eqopt.ScheduleFreeSGD(), {"w": [1, 2]})
    with pytest.raises(TypeError, match="each slot must have"):
        opt.init(params, axes={"w": "stack in out"}).step(params, params)


def test_a_factor_for_another_group_is_a_mistake():
    with pytest.raises(ValueError, match="no parameter of its own group"):
        eqopt.Groups(first=("a", ScaleRates(SGD(0.1), {"b": 2})), rest=SGD(0.1)).init(ONES)
