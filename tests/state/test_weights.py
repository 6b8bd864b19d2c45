"""Copies and averages of the weights."""

import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD, AverageWeights
from tests.support import assert_close

ONE = jnp.array(1.0)


def run(opt, p, grad, steps):
    path = []
    for _ in range(steps):
        p, opt = opt.step(jnp.full_like(p, grad), p)
        path.append(opt.eval_params(p))
    return p, opt, path


@pytest.mark.parametrize(
    "template",
    [
        eqopt.ScheduleFreeAdamW(),
        eqopt.Hyperball(SGD(0.1)),
        eqopt.MultiSteps(eqopt.Lookahead(SGD(0.1), 2), 2),
        eqopt.Prodigy(),
    ],
    ids=lambda x: type(x).__name__,
)
def test_the_weights_of_the_first_update_are_the_start(template):
    opt, loaded = template.init(jnp.ones((2, 2))), jnp.full((2, 2), 10.0)
    assert_close(opt.eval_params(loaded), loaded, 0)
    p, _, path = run(opt, loaded, 0.0, 5)
    assert_close((p, path[-1]), (loaded, loaded), 1e-5)


def test_a_late_joiner_starts_from_the_weights_of_its_own_first_update():
    template, params = eqopt.Lookahead(SGD(0.1), 1), {"a": ONE, "b": ONE}
    _, opt = template.init(params, frozen="b").step(params, params)
    zeros, loaded = {"a": 0 * ONE, "b": 0 * ONE}, params | {"b": 10 * ONE}
    assert template.init(params, carry=opt).step(zeros, loaded)[0]["b"] == 10


def test_an_average_under_a_schedule():
    opt = AverageWeights(SGD(1.0), lambda n: n.astype(float) / (n.astype(float) + 1))
    assert run(opt.init(0 * ONE), 0 * ONE, -1.0, 100)[2][-1] == pytest.approx(50.5, rel=1e-5)


def test_an_average_after_replace():
    p, opt, _ = run(AverageWeights(SGD(1.0), 0.5).init(ONE), ONE, -1.0, 2)
    _, _, (average,) = run(opt.replace(decay=0.9), p, -1.0, 1)
    weights = [0.5 * 0.5 * 0.9, 0.5 * 0.9, 0.1]
    assert average == pytest.approx(np.average([2, 3, 4], weights=weights))


def test_a_failed_search_adds_nothing_to_an_average():
    p = jnp.array([6.0, 4.0])
    opt = AverageWeights(eqopt.Backtracking(SGD(100.0)), 0.99).init(p)
    new, opt, _ = opt.descend(lambda p: jnp.sum(p**2), p)
    assert opt.metrics()["search_failed"]
    assert_close(opt.eval_params(new), p, 0)


def test_an_average_of_a_schedule_free_rule_is_of_its_evaluation_weights():
    rule = eqopt.ScheduleFreeSGD(0.1)
    *_, evaluated = run(rule.init(ONE), ONE, 1.0, 4)
    *_, averaged = run(AverageWeights(rule, None).init(ONE), ONE, 1.0, 4)
    assert_close(averaged[-1], np.mean(evaluated), 1e-6)
