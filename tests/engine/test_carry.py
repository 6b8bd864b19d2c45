"""Unfreezing, new heads and grown models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import Storage
from tests.support import assert_close, assert_same_bits

PARAMS = {"body": np.ones(3, np.float32), "head": np.ones(2, np.float32)}


def run(opt, params, steps):
    def step(i, carry):
        return carry[1].step(jax.tree.map(jnp.sin, carry[0]), carry[0])

    return jax.lax.fori_loop(0, steps, step, (params, opt))


def test_a_parameter_that_joins_late_steps_at_the_rate():
    template = eqopt.Adam(1e-5)
    _, old = run(template.init(PARAMS, frozen="body"), PARAMS, 10_000)
    opt = template.init(PARAMS, carry=old)
    assert opt.count == 10_000
    params = jax.tree.map(np.zeros_like, PARAMS)
    for steps in (1, 2, 3):
        params, opt = opt.step(PARAMS, params)
        np.testing.assert_allclose(params["body"], -1e-5 * steps, rtol=1e-4)


@pytest.mark.parametrize("storage", [Storage(), Storage(pack=True)])
@pytest.mark.parametrize(
    "template",
    [
        eqopt.Adam(0.1),
        eqopt.Groups(head=("head", eqopt.AdamW(0.1, weight_decay=0)), rest=eqopt.SGD(0.1)),
        eqopt.SkipNonFinite(eqopt.MultiSteps(eqopt.AverageWeights(eqopt.Adam(0.1), 0.9), 1)),
    ],
    ids=["same", "regrouped", "wrapped"],
)
def test_a_carried_parameter_goes_on_as_if_nothing_happened(template, storage):
    params, old = run(eqopt.Adam(0.1).init(PARAMS, frozen="body"), PARAMS, 3)
    grown = params | {"new": jnp.ones(2)}
    new = template.init(grown, carry=old, storage=storage)
    assert_close(run(new, grown, 4)[0]["head"], run(old, params, 4)[0]["head"], 1e-6)


def test_other_shapes_and_slots_start_fresh():
    _, old = run(eqopt.Adam(0.1).init(PARAMS), PARAMS, 3)
    old_or_nothing = eqopt.Carry(old, drop=True)
    resized = eqopt.Adam(0.1).init(PARAMS | {"head": jnp.ones(5)}, carry=old_or_nothing)
    assert_same_bits(
        resized.state["mu"], {"body": old.state["mu"]["body"], "head": np.zeros(5, np.float32)}
    )
    for other in (
        eqopt.Lion,
        eqopt.Adamax,
    ):  # Adamax's slots have Adam's names, but not their meaning
        assert not np.any(other(0.1).init(PARAMS, carry=old_or_nothing).state["mu"]["body"])


def test_cohorts_survive_more_carries_and_a_state_dict():
    template, params = (
        eqopt.Chain(eqopt.Ema(0.9), eqopt.Adam(0.1)),
        {name: jnp.ones(2) for name in "abc"},
    )
    opt = None
    for trainable in ("a", "[ab]", "*"):
        params, opt = run(template.init(params, trainable=trainable, carry=opt), params, 2)
    opt = template.init(params, storage=Storage(pack=True)).load_state_dict(opt.state_dict())
    params, _ = run(jax.jit(lambda p, old: template.init(p, carry=old))(params, opt), params, 2)
    alone = [run(template.init(jnp.ones(2)), jnp.ones(2), steps)[0] for steps in (8, 6, 4)]
    assert_close(list(params.values()), alone, 1e-6)


def test_an_added_average_starts_now():
    params, old = run(eqopt.SGD(0.1).init(PARAMS), PARAMS, 5)
    opt = eqopt.AverageWeights(eqopt.SGD(0.1), None).init(params, carry=old)
    assert_same_bits(opt.eval_params(params), params)
    params, opt = run(opt, params, 1)
    assert_same_bits(opt.eval_params(params), params)


def test_wrapper_state_and_remainders_are_carried():
    template = eqopt.ReduceOnPlateau(
        eqopt.LossScale(eqopt.MultiSteps(eqopt.Adam(1e-3), 2)), patience=0
    )
    params = jnp.ones(4096, jnp.bfloat16)
    params, old = run(
        template.init(params, storage=Storage("int8")).observe(1).observe(2), params, 3
    )
    assert eqx.tree_equal(template.init(params, carry=old, storage=Storage("int8")), old)


def test_the_new_hyperparameters_win():
    _, old = run(eqopt.Adam(0.1).init(PARAMS), PARAMS, 3)
    assert eqopt.Adam(lambda step: step).init(PARAMS, carry=old).metrics()["learning_rate"] == 3
