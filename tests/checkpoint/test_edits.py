"""`load` after the script has changed, and values that are no arrays."""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD, Adam, ScaleRates, schedules

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(2)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def rate(opt):
    return pytest.approx(float(opt.metrics()["learning_rate"]))


@pytest.mark.parametrize(
    "edited",
    [1e-5, schedules.Constant(1e-5), lambda count: 1e-5],
    ids=["number", "module", "function"],
)
def test_an_edited_learning_rate_is_an_error_until_one_is_chosen(edited, path):
    eqopt.save(path, Adam(1e-3).init(PARAMS))
    like = Adam(edited).init(PARAMS)
    with pytest.raises(
        TypeError, match=r'(?s)learning_rate: the file has 0.001.*"saved".*"current"'
    ):
        eqopt.load(path, like)
    assert rate(eqopt.load(path, like, hyperparameters="saved")) == 1e-3
    assert rate(eqopt.load(path, like, hyperparameters="current")) == 1e-5


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (lambda x: Adam(schedules.CosineDecay(0.1, int(100 * x))), "learning_rate"),
        (lambda x: eqopt.Groups(a=("a", Adam(0.1, b1=x)), rest=SGD(0.1)), "inner.a/b1"),
        (lambda x: eqopt.Chain(eqopt.ClipByValue(x), SGD(0.1)), "transforms.0/max_delta"),
        (lambda x: eqopt.Projected(SGD(0.1), eqopt.projections.Box(0, [1, x])), "projection"),
        (lambda x: ScaleRates(SGD(0.1), {"a": [1, x]}), "factors"),
    ],
)
def test_the_error_lists_what_was_edited_and_nothing_else(build, key, path):
    eqopt.save(path, build(0.5).init(PARAMS))
    eqopt.load(path, build(0.5).init(PARAMS))
    with pytest.raises(TypeError, match=f":\n  {key}: [^\n]*\nPass"):
        eqopt.load(path, build(0.25).init(PARAMS))


def test_what_the_run_changed_is_no_edit(path):
    template = Adam(schedules.CosineDecay(1e-3, 100))
    eqopt.save(path, template.init(PARAMS).replace(learning_rate=0.5))
    for _ in range(2):
        eqopt.save(path, opt := eqopt.load(path, template.init(PARAMS)))
        assert rate(opt) == 0.5
    with pytest.raises(TypeError, match=r":\n  b1: [^\n]*\nPass"):
        eqopt.load(path, template.replace(b1=0.5).init(PARAMS))
    assert rate(eqopt.load(path, Adam(0.5).init(PARAMS))) == 0.5  # both want the same


def test_the_fingerprint_survives_jit_abstract_resumes_and_64_bits(path):
    eqopt.save(path, jax.jit(lambda x: Adam(x).init(PARAMS))(1e-3))
    eqopt.save(path, eqopt.load(path, eqx.filter_eval_shape(Adam(7.0).init, PARAMS)))
    with jax.enable_x64():
        eqopt.load(path, Adam(1e-3).init(PARAMS))
    with pytest.raises(TypeError, match="other hyperparameters"):
        eqopt.load(path, Adam(1e-5).init(PARAMS))


def test_each_member_of_a_sweep_is_compared(path):
    sweep = jax.vmap(lambda x: Adam(x).init(PARAMS))
    eqopt.save(path, sweep(jnp.array([0.1, 0.2])))
    eqopt.load(path, sweep(jnp.array([0.1, 0.2])))
    with pytest.raises(TypeError, match="learning_rate"):
        eqopt.load(path, sweep(jnp.array([0.2, 0.1])))


@pytest.mark.parametrize("hyperparameters", [None, "saved"])
def test_factors_with_function_selectors_do_not_swap(hyperparameters, path):
    pairs = [(lambda m: m["a"], 0), (lambda m: m["b"], 1)]
    eqopt.save(path, ScaleRates(SGD(0.1), pairs).init(PARAMS))
    with pytest.raises(TypeError, match="selectors"):
        like = ScaleRates(SGD(0.1), pairs[::-1]).init(PARAMS)
        eqopt.load(path, like, hyperparameters=hyperparameters)


def test_strings_and_lists_come_back_at_their_saved_length(path):
    saved = {"w": 1.0, "run": "añb\0", "losses": [1.0, 2.5, np.inf], "tags": ["a", 2**70, True]}
    eqopt.save(path, saved | {"none": []})
    like = {"w": 0.0, "run": "", "losses": [], "tags": ["x"] * 9, "none": [1.0]}
    assert eqopt.load(path, like) == saved | {"none": []}
    assert eqopt.load(path, dict.fromkeys(like, ...) | {"losses": []})["losses"] == saved["losses"]


def test_a_list_of_numbers_and_one_of_scalar_arrays_stand_for_each_other(path):
    eqopt.save(path, {"losses": [jnp.float32(1), np.float64(2)]})
    assert eqopt.load(path, {"losses": []}) == {"losses": [1, 2]}
    eqopt.save(path, {"keys": [jax.random.key(3)]})
    assert eqopt.load(path, {"keys": []})["keys"] == [jax.random.key(3)]
    eqopt.save(path, [1.0, 2.0])
    assert [x.dtype for x in eqopt.load(path, [jnp.zeros(())] * 2)] == [jnp.float32] * 2


@pytest.mark.parametrize(
    ("saved", "like"), [({"x": "a"}, {}), ({}, {"x": "a"}), ({"x": [1]}, {}), ({}, {"x": [1]})]
)
def test_a_string_or_a_list_without_a_counterpart_is_an_error(saved, like, path):
    eqopt.save(path, saved)
    with pytest.raises(TypeError, match="x"):
        eqopt.load(path, like)


def test_an_overwritten_file_keeps_its_group(path):
    eqopt.save(path, 1.0)
    others = set(os.getgroups() if os.geteuid() else [12345]) - {path.stat().st_gid}
    if not others:
        pytest.skip("this user is in one group only")
    os.chown(path, -1, group := min(others))
    eqopt.save(path, 2.0)
    assert path.stat().st_gid == group


def test_orbax_takes_a_state_dict_with_an_empty_parameter(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    params = {"empty": jnp.zeros((0, 3)), "w": jnp.ones(2)}
    fresh = Adam(0.1).init(params)
    _, opt = fresh.step(params, params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "opt", opt.state_dict())
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "opt", fresh.state_dict())
    assert eqx.tree_equal(fresh.load_state_dict(restored), opt)


def test_a_preconditioner_is_not_resumed_under_other_axes(tmp_path):
    params = {"w": jnp.eye(2)}

    def start(rule, axes, **options):
        return rule(0.1).init(params, axes={"w": axes}, **options)

    old = eqx.tree_at(lambda opt: opt.count, start(eqopt.Shampoo, "out in"), jnp.int32(1))
    eqopt.save(tmp_path / "run", old)
    with pytest.raises(TypeError, match="the file has out in, `like` has in out"):
        eqopt.load(tmp_path / "run", start(eqopt.Shampoo, "in out"))
    with pytest.raises(ValueError, match="name, shape, axes"):
        start(eqopt.Shampoo, "in out", carry=old)

    # A plain momentum means the same under either reading.
    eqopt.save(tmp_path / "run", start(eqopt.Muon, "out in"))
    assert eqopt.load(tmp_path / "run", start(eqopt.Muon, "in out")).count == 0


def test_a_state_of_to_optax_goes_on_with_the_hyperparameters_that_were_chosen(path):
    eqopt.save(path, eqopt.to_optax(SGD(1.0)).init(PARAMS))
    edited = eqopt.to_optax(SGD(2.0))
    for choice, move in (("saved", -1), ("current", -2)):
        state = eqopt.load(path, edited.init(PARAMS), hyperparameters=choice)
        for _ in range(2):
            updates, state = edited.update(PARAMS, state, PARAMS)
            assert updates["a"].tolist() == [move] * 2


def test_an_edit_of_an_injected_optax_hyperparameter_is_noticed(path, lenient):
    import optax

    def build(learning_rate):
        tx = optax.inject_hyperparams(optax.sgd)(learning_rate, lambda count: 0.5 * (count < 1))
        return eqopt.FromOptax(tx).init(PARAMS)

    opt = build(1.0)
    for _ in range(2):
        _, opt = opt.step(PARAMS, PARAMS)
    eqopt.save(path, opt)
    assert eqopt.load(path, build(1.0)).count == 2
    with pytest.raises(TypeError, match=r"learning_rate: the file has 1.*`like` has 2"):
        eqopt.load(path, build(2.0))
    for choice, expected in (("saved", 0), ("current", -1)):
        opt = eqopt.load(path, build(2.0), hyperparameters=choice)
        assert opt.step(PARAMS, PARAMS)[0]["a"].tolist() == [expected] * 2
