"""What a newcomer from optax, PyTorch or SciPy types first, and what they see."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import eqopt
from eqopt import SGD, AdamW, Chain, Groups, Role

MODEL = {
    "body": eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)),
    "head": eqx.nn.Linear(2, 1, key=jax.random.key(1)),
    "header": jnp.ones(1),
}
TX = optax.clip(1.0)


@pytest.mark.parametrize(
    ("habit", "answer"),
    [
        (lambda: AdamW(lr=1e-3), "learning_rate="),
        (lambda: AdamW(1e-3, betas=(0.9, 0.99)), "b1= and b2="),
        (lambda: AdamW(1e-3, mask=MODEL), "no_decay=.*opposite"),
        (lambda: eqopt.AddDecayedWeights(0.1, mask=MODEL), "no_decay="),
        (lambda: AdamW(1e-3).replace(lr=0.1), "learning_rate="),
        (lambda: Chain(TX, SGD(0.1)), "FromOptax"),
        (lambda: Chain(eqopt.ClipByValue(1), TX), "FromOptax"),
        (lambda: eqopt.MultiSteps(TX, 2), "FromOptax"),
        (lambda: Groups(head=("head", TX)), "FromOptax"),
        (lambda: Groups(rest=TX), "FromOptax"),
    ],
)
def test_another_librarys_argument_is_answered_with_ours(habit, answer):
    with pytest.raises(TypeError, match=answer):
        habit()


@pytest.mark.parametrize(("name", "answer"), [("update", "opt.step"), ("zero_grad", "descend")])
def test_another_librarys_method_is_answered_with_ours(name, answer):
    with pytest.raises(AttributeError, match=answer):
        getattr(eqopt.SkipNonFinite(SGD(0.1)), name)


def test_a_class_may_have_such_a_name_for_itself():
    class Masked(SGD):
        mask: eqopt.Selector = eqopt.selector()

    assert Masked(0.1, mask="head").mask == "head"
    assert "mask" in Groups(mask=("head", SGD(0.1))).inner


def frozen_by(selector):
    opt = SGD(0.1, momentum=0.9).init(MODEL, frozen=selector)
    return {*SGD(0.1, momentum=0.9).init(MODEL).state["trace"]} - {*opt.state["trace"]}


def test_a_name_selects_everything_under_it():
    assert frozen_by("head") == {"head.weight", "head.bias"}
    assert frozen_by("*.layers.1") == {"body.layers.1.weight", "body.layers.1.bias"}
    with pytest.raises(ValueError, match="matches no parameter"):
        frozen_by("hea")


@pytest.mark.parametrize(
    "is_matrix",
    [lambda x: x.ndim > 1, lambda x: eqx.is_array(x) and jnp.ndim(x) == 2 and x.size > 0],
)
def test_a_function_may_return_a_mask(is_matrix):
    weights = {"head.weight", "body.layers.0.weight", "body.layers.1.weight"}
    assert frozen_by(lambda model: jax.tree.map(is_matrix, model)) == weights


def test_print_shows_the_nesting_within_100_columns():
    rate = eqopt.schedules.WarmupCosine(3e-4, 100, 1000)
    groups = Groups(head=("head", SGD(0.5)), rest=AdamW(rate, no_decay=(Role.BIAS, Role.NORM)))
    lines = str(eqopt.MultiSteps(Chain(eqopt.ClipByValue(1.0), groups), 4)).splitlines()
    assert lines[:5] == [
        "MultiSteps(",
        "    Chain(",
        "        ClipByValue(max_delta=1),",
        "        Groups(",
        "            head=('head', SGD(learning_rate=0.5, momentum=None, nesterov=False)),",
    ]
    preset = eqopt.presets.transformer(1000, head="head").init(MODEL)
    assert max(map(len, lines + str(preset).splitlines())) <= 100


def test_print_names_what_a_selector_picked_within_its_own_group():
    rule = AdamW(0.5, no_decay=Role.BIAS)
    text = str(Groups(head=("head", rule), rest=rule).init(MODEL))
    assert re.findall("no_decay=(<.*?>)", text) == ["<head.bias>", "<2 parameters>"]


class Forgetful(eqopt.AbstractTransform):
    elementwise = True

    def update_leaf(self, grad, param, state, leaf):
        return grad / jnp.abs(grad).max(initial=0), state


def test_check_optimizer_takes_a_transform_and_shows_its_progress(capsys):
    eqopt.testing.check_optimizer(eqopt.ClipByValue(1.0), only=["edge_cases", "elementwise"])
    assert "2/2" in capsys.readouterr().err
    with pytest.raises(AssertionError, match="Forgetful fails 2"):
        eqopt.testing.check_optimizer(Forgetful(), only=["edge_cases", "elementwise"])


@pytest.mark.slow
def test_a_transform_with_state_passes_every_check():
    eqopt.testing.check_optimizer(eqopt.Ema(0.5))


def summary_rows(opt, **options):
    header, *rows = (re.split("  +", line) for line in opt.summary(**options).splitlines()[:-2])
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_the_summary_gives_each_parameters_group_learning_rate_and_decay():
    rate = eqopt.schedules.Linear(0.5, decay_steps=4, end_value=0.1)
    rest = AdamW(rate, weight_decay=0.25, no_decay="*.bias")
    template = Groups(last=("head", SGD(0.01)), rest=rest)
    opt = eqopt.ScaleRates(template, {"body.layers.0.bias": [1, 4]}).init(MODEL, frozen="header")
    _, opt = opt.step(eqx.filter(MODEL, eqx.is_array), MODEL)
    found = {
        name: (row["group"], row["learning rate"], row["weight decay"])
        for name, row in summary_rows(opt).items()
    }
    assert found["head.weight"] == ("last", "0.01", "-")
    assert found["body.layers.0.weight"] == ("rest", "0.4", "0.25")
    assert found["body.layers.0.bias"] == ("rest", "0.4 to 1.6", "-")
    assert found["header"] == ("-", "-", "-")


def test_the_summary_folds_repeated_layers():
    block = {"experts": [jnp.ones(2)] * 3, "norm1": jnp.ones(3)}
    opt = SGD(0.1, momentum=0.9).init({"blocks": [block] * 12}, frozen="blocks.4.norm1")
    rows = summary_rows(opt)
    assert list(rows) == ["blocks.0-11.experts.0-2", "blocks.0-3,5-11.norm1", "blocks.4.norm1"]
    assert rows["blocks.0-11.experts.0-2"]["state bytes"] == str(12 * 3 * 2 * 4)
    assert len(summary_rows(opt, fold=False)) == 48


def test_the_summary_gives_the_peak_at_the_start_of_a_warm_up():
    opt = SGD(eqopt.schedules.WarmupCosine(0.5, 10, 100)).init(MODEL)
    assert summary_rows(opt)["header"]["learning rate"] == "0 (peak 0.5)"


X, Y = jnp.arange(4.0), jnp.arange(4.0)


def line(p, x):
    return p[0] * x + p[1]


@pytest.mark.parametrize(
    ("habit", "answer"),
    [
        (lambda: eqopt.fit(line, X, Y, p0=[1, 0]), r"fit\(f, start, x, y\)"),
        (lambda: eqopt.fit(line, X, Y, [1, 0]), r"fit\(f, start, x, y\)"),
        (lambda: eqopt.fit(lambda x, a, b: a * x + b, [1, 0], X, Y), r"f\(params, x\)"),
        (lambda: eqopt.fit(line, [1, 0], X, Y, absolute_sigma=True), "if you give sigma"),
        (lambda: eqopt.fit(line, [1, 0], X, Y, loss="huber"), "robust="),
        (lambda: eqopt.fit(line, [1, 0], X, Y, bounds=([0, 0], [2, 1])), "a dict by name"),
        (lambda: eqopt.minimize(jnp.sum, X, method="BFGS"), "optimizer first"),
        (lambda: eqopt.minimize(SGD(0.1), jnp.sum, X, options={}), "max_steps="),
        (lambda: eqopt.minimize(SGD(0.1), jnp.sum, X, bounds=[(None, 9)] * 4), "a dict by name"),
    ],
)
def test_scipys_calls_are_answered_with_ours(habit, answer):
    with pytest.raises((TypeError, ValueError), match=answer):
        habit()
