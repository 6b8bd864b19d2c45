"""`carry` onto a model or a recipe that has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from eqopt import SGD, Adam, Carry
from tests.support import assert_close, assert_same_bits

ONE = jnp.array(1.0)


def run(opt, params, steps, grad=1.0):
    grads = jax.tree.map(lambda x: jnp.full(x.shape, grad), params)
    return jax.lax.fori_loop(0, steps, lambda _, c: c[1].step(grads, c[0]), (params, opt))


def dropping(template, params, old, message, rows=None, **options):
    """`init` with `carry`, which must be refused without `drop=True`."""
    with pytest.raises(ValueError, match=f"(?s)carry would drop.*{message}.*drop=True"):
        template.init(params, carry=Carry(old, rows=rows), **options)
    return template.init(params, carry=Carry(old, rows=rows, drop=True), **options)


def test_an_average_is_not_dropped_unasked():
    template, params = eqopt.AverageWeights(SGD(0.1), 0.9), {"p": ONE}
    params, old = run(template.init(params), params, 20)
    dropping(template, params, old, "average of the weights.*eval_params", frozen="p")


@pytest.mark.parametrize(
    ("template", "name"), [(eqopt.AdamW(0.1), "old"), (eqopt.FromOptax(optax.adamw(0.1)), "new")]
)
def test_state_that_does_not_fit_is_not_dropped_unasked(template, name):
    _, old = run(template.init({name: ONE}), {name: ONE}, 3)
    opt = dropping(eqopt.AdamW(0.1), {"new": ONE}, old, f"state .{name}.*Carry")
    assert "fresh at 3" in opt.summary()


def test_low_bits_are_not_dropped_unasked_and_can_be_kept():
    half = ONE.astype(jnp.bfloat16)
    half, old = run(Adam(1e-4).init(half), half, 15)
    opt = dropping(Adam(1e-4), half.astype(jnp.float32), old, "master_params")
    assert opt.step(ONE, old.master_params(half))[0] == pytest.approx(0.9984, abs=2e-6)


def test_merged_groups_start_their_shared_state_afresh():
    params = {"a": ONE, "b": ONE}
    groups = eqopt.Groups(a=("a", eqopt.Prodigy(estim_lr0=471)), rest=eqopt.Prodigy())
    params, old = run(groups.init(params), params, 2)
    merged = dropping(eqopt.Prodigy(), params, old, "start afresh")
    assert merged.metrics()["estim_lr"] == np.float32(1e-6)


@pytest.mark.parametrize(("mean_at_first", "expected"), [(True, -3), (False, -1)])
def test_an_accumulation_may_switch_between_mean_and_sum(mean_at_first, expected):
    def template(use_grad_mean):
        return eqopt.MultiSteps(SGD(1.0), 3, use_grad_mean=use_grad_mean)

    p, old = run(template(mean_at_first).init(0 * ONE), 0 * ONE, 2)
    assert template(not mean_at_first).init(p, carry=old).step(ONE, p)[0] == pytest.approx(expected)


def test_a_rename_keeps_the_state():
    params = {"encoder": {"w": ONE}, "head": ONE}
    _, old = run(Adam(0.1).init(params), params, 3)
    carry = Carry(old, rename={"encoder.": "backbone.encoder."})
    opt = Adam(0.1).init({"backbone": {"encoder": {"w": ONE}}, "head": ONE}, carry=carry)
    assert_same_bits(jax.tree.leaves(opt), jax.tree.leaves(old))
    with pytest.raises(ValueError, match="no old name begins with 'decoder'"):
        Adam(0.1).init(params, carry=Carry(old, rename={"decoder": "x"}))


@pytest.mark.parametrize(("storage", "share"), [(None, 1e-4), ("int8", 0.1)])
def test_rows_go_on_and_fresh_rows_start_afresh(storage, share, tmp_path):
    template, storage = eqopt.AverageWeights(Adam(0.01), 0.5), eqopt.Storage(storage)
    table = {"tokens": jnp.zeros((2, 2048))}
    table, old = run(template.init(table, storage=storage), table, 300)
    grown = {"tokens": jnp.concatenate([table["tokens"][::-1], jnp.zeros((1, 2048))])}
    opt = template.init(grown, storage=storage, carry=Carry(old, rows={"tokens": [1, 0, -1]}))
    assert "1 rows fresh" in opt.summary()

    eqopt.save(tmp_path / "run", opt)
    new, opt = run(eqopt.load(tmp_path / "run", template.init(grown, storage=storage)), grown, 1)
    assert_close(new["tokens"] - grown["tokens"], np.full((3, 2048), -0.01), 0.01 * share)
    assert_close(opt.eval_params(new)["tokens"][2], new["tokens"][2], 1e-7)


def test_rows_follow_a_factored_slot_but_have_no_age_of_their_own():
    template, table = eqopt.SM3(0.1), jnp.zeros((2, 3))
    _, old = template.init(table).step(jnp.array([[1.0, 1, 1], [2, 2, 2]]), table)
    pruned = template.init(table[:1], carry=Carry(old, rows={"params": [1]}))
    assert pruned.state["mu_0"]["params"].tolist() == [4]
    dropping(template, table, old, "not elementwise", rows={"params": [1, -1]})
    with pytest.raises(ValueError, match="2 integers, each from -1 to 1"):
        template.init(table, carry=Carry(old, rows={"params": [0, 2]}))


def test_a_restart_begins_the_schedule_again_and_keeps_the_ages():
    p, old = run(Adam(0.1).init(ONE), ONE, 10)
    opt = Adam(eqopt.schedules.CosineDecay(0.5, 5)).init(p, carry=Carry(old, restart=True))
    assert opt.count == 0
    assert p - opt.step(ONE, p)[0] == pytest.approx(0.5, rel=1e-4)


def test_state_is_not_dropped_in_silence_at_a_count_of_zero():
    _, waiting = eqopt.MultiSteps(SGD(0.1), 4).init(ONE).step(ONE, ONE)
    restarted = Adam(0.1).init(
        ONE, carry=Carry(Adam(0.1).init(ONE).step(ONE, ONE)[1], restart=True)
    )
    for old in (waiting, restarted):
        dropping(SGD(0.1), ONE, old, "(accumulated gradients|Adam's state)")
    SGD(0.1).init(ONE, carry=Adam(0.1).init(ONE))


def test_a_prefix_ends_where_a_number_does():
    params = {"layers": [{"w": ONE} for _ in range(30)]}
    grads = {"layers": [{"w": i * ONE} for i in range(30)]}
    _, old = SGD(0.1, momentum=0.9).init(params).step(grads, params)
    carry = Carry(old, rename={"layers.1": "layers.2", "layers.2": "layers.1"})
    trace = SGD(0.1, momentum=0.9).init(params, carry=carry).state["trace"]
    assert [trace[f"layers.{i}.w"] for i in range(30)] == [0, 2, 1, *range(3, 30)]
