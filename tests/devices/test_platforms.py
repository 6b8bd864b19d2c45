"""Each step takes the right form for the platform that it is lowered for, with the same results."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import eqopt
from eqopt import AdamW, Storage
from eqopt._math import run_if
from eqopt._math.platforms import per_platform
from tests.platforms import (
    BFLOAT16,
    TF32,
    as_on_accelerator,
    control_flow,
    lowered_text,
    with_rounded_products,
)
from tests.support import assert_close, assert_same_bits, quick_first, random_problem

PLATFORMS = ["cuda", pytest.param("tpu", marks=pytest.mark.slow)]
CLIPPED = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), AdamW(1e-3))
STORAGES = {
    "plain": Storage(),
    "bfloat16": Storage("bfloat16"),
    "int8": Storage("int8", rounding="stochastic"),
    "packed": Storage(pack=True),
}
STACKS = {
    "AdamW": AdamW(1e-3),
    "guarded": eqopt.SkipNonFinite(AdamW(1e-3)),
    "scaled": eqopt.LossScale(AdamW(1e-3)),
    "monitored": eqopt.Monitor(eqopt.SkipNonFinite(AdamW(1e-3))),
}
MATRIX_RULES = {
    "preset": eqopt.presets.transformer(100, head="head"),
    "SOAP": eqopt.SOAP(1e-2, precondition_frequency=2),
    "Shampoo": eqopt.Shampoo(1e-2, precondition_frequency=2),
    "Kron": eqopt.Kron(1e-2),
    "GaLore": eqopt.GaLore(1e-2, rank=2, update_proj_gap=2),
}


def step(grads, params, opt):
    return opt.step(grads, params)


def counts(template, params, platform, **options):
    opt = jax.eval_shape(lambda params: template.init(params, **options), params)
    return control_flow(lowered_text(step, params, params, opt, platform=platform))


def large_and_small(dtype=jnp.float32):
    shapes = [(512, 512)] * 2 + [(8,)] * 8
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def layers(depth, width):
    def build():
        keys = jax.random.split(jax.random.key(0), depth + 1)
        head, *hidden = (eqx.nn.Linear(width, width, use_bias=False, key=key) for key in keys)
        return {"hidden": hidden, "head": head}

    return build


def run(stepper, template, params, grads, **options):
    """The parameters and the optimizer after the stacked gradients."""
    opt = template.init(params, **options)
    for i in range(len(jax.tree.leaves(grads)[0])):
        params, opt = stepper(jax.tree.map(lambda x, i=i: np.asarray(x)[i], grads), params, opt)
    return params, opt


# The tools of these tests.


def test_the_tools_see_each_platform_s_form():
    @jax.jit
    def branch(x):
        return lax.cond(x > 0, jnp.sin, jnp.cos, x)

    def function(x):
        return per_platform(
            cpu=lambda: lax.while_loop(lambda x: x < 3, lambda x: x + 1, x),
            accelerator=lambda: branch(branch(x)),
        )

    assert control_flow(lowered_text(function, 1.0, platform="cpu")) == {"loops": 1}
    assert control_flow(lowered_text(function, 1.0, platform="cuda")) == {"branches": 2}
    assert jax.jit(function)(1.0) == 3
    assert as_on_accelerator(function)(1.0) == pytest.approx(np.sin(np.sin(1)))


def test_the_tools_round_only_the_products_that_do_not_ask_for_precision():
    def squares(x):
        both = jax.jit(lambda: (x @ x, jnp.matmul(x, x, precision="highest")))
        return lax.cond(x[0, 0] > 0, both, lambda: (x, x))

    rounded, exact = as_on_accelerator(squares, BFLOAT16)(jnp.full((1, 1), 1.001))
    assert (rounded, exact) == (1, np.float32(1.001) ** 2)


# The lowered text.


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("stack", quick_first(STACKS, ["monitored"]))
def test_adamw_has_no_loop_and_no_branch(stack, storage, platform):
    params = large_and_small(jnp.bfloat16 if storage == "int8" else jnp.float32)
    assert counts(STACKS[stack], params, platform, storage=STORAGES[storage]) == {}


def test_the_cpu_keeps_its_loops():
    storage = Storage("int8", fuse=False)
    found = counts(STACKS["monitored"], large_and_small(), "cpu", storage=storage)
    assert found["loops"] == 1 + 2 * 3  # the guard's, and for each matrix a codec's and Monitor's


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_step_that_is_mostly_skipped_is_a_branch(platform):
    found = counts(eqopt.MultiSteps(AdamW(1e-3), 4), large_and_small(), platform)
    assert found == {"branches": 2}  # the update, and emptying the sums


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("rule", MATRIX_RULES)
def test_branches_do_not_grow_with_depth(rule, platform):
    shallow, deep = (jax.eval_shape(layers(depth, 1536)) for depth in (2, 5))
    found = counts(MATRIX_RULES[rule], deep, platform)
    assert found == counts(MATRIX_RULES[rule], shallow, platform)
    assert found["branches"] > 0
    if rule != "preset" and platform == "cuda":  # the preset's are Newton-Schulz iterations
        assert found["loops"] == 0


def test_the_cpu_takes_large_matrices_one_by_one():
    params = jax.eval_shape(layers(3, 1536))
    assert counts(MATRIX_RULES["GaLore"], params, "cpu")["branches"] == 4


# Results.


@pytest.mark.parametrize("storage", quick_first(STORAGES, ["int8"]))
def test_a_guard_gives_the_same_results_in_either_form(storage):
    shapes = {"w": (64, 64)} | {f"b{i}": (3,) for i in range(8)}
    params, grads = random_problem(shapes=shapes, steps=3)
    grads["w"] = grads["w"].at[1, 0, 0].set(jnp.nan)
    arguments = eqopt.SkipNonFinite(CLIPPED), params, grads
    found, opt = run(as_on_accelerator(step), *arguments, storage=STORAGES[storage])
    expected, _ = run(jax.jit(step), *arguments, storage=STORAGES[storage])
    assert (opt.skipped, opt.inner.count) == (1, 2)
    assert_close(found, expected, 1e-6)


def test_a_selected_skip_keeps_every_bit():
    params, grads = random_problem(steps=2)
    grads["vector"] = grads["vector"].at[1, 0].set(jnp.inf)
    stepper, template = as_on_accelerator(step), eqopt.SkipNonFinite(CLIPPED)
    before, old = run(stepper, template, params, jax.tree.map(lambda x: x[:1], grads))
    after, new = run(stepper, template, params, grads)
    assert_same_bits((after, new.inner), (before, old.inner))


def test_accumulation_gives_the_same_results_in_either_form():
    arguments = eqopt.MultiSteps(AdamW(1e-2), 2), *random_problem(steps=5)
    assert_close(run(as_on_accelerator(step), *arguments), run(jax.jit(step), *arguments), 1e-6)


def test_monitor_reads_the_same_in_either_form():
    params, ones = jnp.zeros(2**18), jnp.ones(2**18)
    opt = eqopt.Monitor(eqopt.SkipNonFinite(eqopt.SGD(1.0))).init(params)
    steppers = as_on_accelerator(step), jax.jit(step)
    for grad in (ones, 2.0**-100 * ones, 2.0**100 * ones, ones.at[:3].set(jnp.inf)):
        found, expected = (stepper(grad, params, opt)[1].metrics() for stepper in steppers)
        for key, reading in expected.items():
            np.testing.assert_allclose(found[key], reading, rtol=1e-6, err_msg=key)


@pytest.mark.parametrize(
    "harmful",
    [
        lambda x: jax.debug.print("{}", x) or x,
        lambda x: eqx.error_if(x, jnp.isnan(x), "not a number"),
        lambda x: lax.while_loop(lambda x: ~(x < 1), lambda x: x / 2, x),
    ],
    ids=["prints", "raises", "loops"],
)
def test_a_body_that_could_do_harm_is_really_skipped(harmful, capsys):
    def guarded(x):
        return run_if(jnp.isfinite(x), harmful, x, is_usual=True)

    assert np.isnan(as_on_accelerator(guarded)(jnp.float32(jnp.nan)))
    jax.effects_barrier()
    assert capsys.readouterr().out == ""


def matrix_problem(steps, width=6):
    params = layers(2, width)()
    rng = np.random.default_rng(0)
    return params, jax.tree.map(lambda x: rng.normal(size=(steps, *x.shape)).astype("f"), params)


@pytest.mark.parametrize("rule", quick_first(MATRIX_RULES, ["preset"]))
def test_matrix_rules_give_the_same_results_in_either_form(rule, monkeypatch):
    # As if these matrices were large, so that the CPU takes each alone. jit caches a step by
    # the model's shapes, which no other test has.
    cls = eqopt.WhitenedMuon if rule == "preset" else type(MATRIX_RULES[rule])
    monkeypatch.setattr(cls, "batch_limit", 0)
    params, grads = matrix_problem(steps=4, width=7)
    on_cpu, on_gpu = (counts(MATRIX_RULES[rule], params, x)["branches"] for x in ("cpu", "cuda"))
    assert on_gpu < on_cpu
    found, _ = run(as_on_accelerator(step), MATRIX_RULES[rule], params, grads)
    expected, _ = run(jax.jit(step), MATRIX_RULES[rule], params, grads)
    assert_close(found, expected, 1e-5)


# Precision.


@pytest.mark.parametrize("bits", [BFLOAT16, pytest.param(TF32, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("rule", "slots"),
    [
        ("SOAP", ["left", "right", "left_basis", "right_basis", "nu"]),
        ("Shampoo", ["left", "right", "left_root", "right_root"]),
        pytest.param("Kron", ["left", "right"], marks=pytest.mark.slow),
        pytest.param("GaLore", ["projector"], marks=pytest.mark.slow),
    ],
)
def test_statistics_and_factorisations_keep_full_precision(rule, slots, bits):
    arguments = MATRIX_RULES[rule], *matrix_problem(steps=3)
    rounded, found = run(as_on_accelerator(step, bits), *arguments)
    exact, expected = run(as_on_accelerator(step), *arguments)
    assert_close(*([opt.state[slot] for slot in slots] for opt in (found, expected)), 1e-6)
    # The products that apply them are left at the accelerator's speed.
    assert np.any(rounded["head"].weight != exact["head"].weight)
    assert_close(rounded, exact, 2.0**-bits)


@pytest.mark.parametrize("bits", [TF32, pytest.param(BFLOAT16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rule", [eqopt.Shampoo, eqopt.WhitenedMuon])
def test_rounded_products_cost_about_what_a_rounded_gradient_does(rule, bits):
    # These rules magnify anything in the directions that a gradient of low rank lacks, so even
    # their exact steps are sensitive. Rounding inside the step must not add much to that.
    rng = np.random.default_rng(0)
    left, right = np.linalg.qr(rng.normal(size=(2, 32, 4))).Q
    grads = (left @ rng.normal(size=(12, 4, 4)) @ right.T).astype("f")
    start = rule(1.0, outputs_last=False), jnp.zeros((32, 32))
    exact, _ = run(jax.jit(step), *start, grads)
    of_gradient, _ = run(jax.jit(step), *start, lax.reduce_precision(grads, 8, bits))
    of_products, _ = run(with_rounded_products(step, bits), *start, grads)
    assert 0 < np.linalg.norm(of_products - exact) < 2 * np.linalg.norm(of_gradient - exact)


def test_soap_takes_no_step_on_the_noise_of_rounded_products():
    rng = np.random.default_rng(0)
    columns = np.linalg.qr(rng.normal(size=(6, 2))).Q
    params, grads = matrix_problem(steps=3)
    params = jax.tree.map(jnp.zeros_like, params)
    grads = jax.tree.map(lambda x: (columns @ x[:, :2]).astype("f"), grads)
    moved, _ = run(as_on_accelerator(step, BFLOAT16), MATRIX_RULES["SOAP"], params, grads)
    weight = np.asarray(moved["head"].weight)
    outside = weight - columns @ columns.T @ weight
    assert np.linalg.norm(outside) < 2.0 ** (1 - BFLOAT16) * np.linalg.norm(weight)
