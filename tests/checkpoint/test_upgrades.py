"""Files that commit dd4ff52 wrote open whole, in programs changed as CHANGELOG.md says."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import eqopt
from eqopt import Role
from tests import released_programs as released
from tests.checkpoint.test_old_checkpoints import ROOT, plain, run, weights, with_extras
from tests.support import assert_close, assert_same_bits, quick_first

FOLDER = ROOT / "v2-released"


def arrays(**shapes):
    return {name: weights(shape)["w"] for name, shape in shapes.items()}


def preset(head, role=Role.HEAD):
    """The recipe that bare arrays had is now that of a head."""
    model = arrays(positions=(3, 4), gain=(4,)) | {
        "table": eqx.nn.Embedding(weight=weights((5, 4))["w"]),
        "hidden": eqx.nn.Linear(4, 4, key=jax.random.key(0)),
    }
    if head:
        model["head"] = eqx.nn.Linear(4, 5, key=jax.random.key(1))
    declared = {"roles": {("positions", "gain"): role}, "axes": {"positions": "out in"}}
    return plain(eqopt.presets.transformer(9, head=head), model, **declared)


def by_functions(order):
    pairs = [(lambda m: m["w"], 0.5), (lambda m: m["v"], 2)]
    return plain(eqopt.ScaleRates(eqopt.SGD(0.1), pairs[::order]), arrays(w=(3, 2), v=(2,)))


def spared(selector, model, **declared):
    return plain(eqopt.AdamW(0.1, weight_decay=0.5, no_decay=selector), model, **declared)


def nnx_model():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.LayerNorm(3, rngs=rngs))


def non_trainable():
    paramax = pytest.importorskip("paramax")
    return arrays(w=(2,)) | {"fixed": paramax.NonTrainable(jnp.ones(2))}


def nnx_variables():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    class Net(nnx.Module):
        def __init__(self):
            self.w = self.w_again = nnx.Param(jnp.ones(2))
            self.total = nnx.Variable(jnp.ones(2))

    return Net()


LINEN = {"Dense_0": arrays(kernel=(2, 3), bias=(3,)), "LayerNorm_0": arrays(scale=(3,), bias=(3,))}
AS_BEFORE = {"roles": {"*": Role.OTHER}}
PROGRAMS = {
    "preset-bare-array": lambda: preset("head.*"),
    "preset-tied": lambda: preset(None),
    "muon-bare": lambda: plain(
        eqopt.Muon(0.1), arrays(w=(3, 2), stack=(2, 2, 4)), axes={"*": "... out in"}
    ),
    "muon-outputs-last": lambda: plain(
        eqopt.NorMuon(0.1, outputs_last=True),
        arrays(w=(3, 2), conv=(2, 2, 4)),
        axes={"conv": "in in out"},
    ),
    "function-selectors": lambda: by_functions(1),
    "role-without-match": lambda: spared(Role.NORM, arrays(w=(3, 2), v=(2,)), **AS_BEFORE),
    "flax-nnx": lambda: spared((Role.BIAS, Role.NORM), nnx_model(), **AS_BEFORE),
    "flax-linen": lambda: spared((Role.BIAS, Role.NORM), {"params": LINEN}, **AS_BEFORE),
}


def assert_holds_the_state_in(path, opt, endings=("count", "/w")):
    saved, found = safetensors.numpy.load_file(path), opt.state_dict()
    keys = [key for key in found if key.endswith(endings)]
    assert_same_bits([found[key] for key in keys], [saved[f"opt/{key}"] for key in keys])


@pytest.mark.parametrize("name", quick_first(PROGRAMS, {"muon-bare", "function-selectors"}))
def test_opens_whole_and_goes_on(name, tmp_path):
    path = FOLDER / f"{name}.safetensors"
    loaded = eqopt.load(path, with_extras(*PROGRAMS[name]()))
    eqopt.save(tmp_path / "again", loaded)
    before, after = map(safetensors.numpy.load_file, (path, tmp_path / "again"))
    assert_same_bits([after[key] for key in before], list(before.values()))
    assert_close(run(loaded["params"], loaded["opt"])[0], loaded["later"], 1e-4)


@pytest.mark.parametrize(("name", "head"), [("preset-bare-array", "head.*"), ("preset-tied", None)])
def test_a_bare_array_of_no_role_stays_in_the_presets_group_but_is_not_decayed(name, head):
    path = FOLDER / f"{name}.safetensors"
    opt = eqopt.load(path, with_extras(*preset(head, Role.OTHER)))["opt"]
    assert_holds_the_state_in(path, opt, ("count", "positions", "gain"))
    (row,) = (row for row in opt.summary().splitlines() if row.startswith("positions"))
    assert "QHAdam" in row and "decayed" not in row


@pytest.mark.parametrize(
    ("name", "build"), [("flax-nnx", nnx_model), ("flax-linen", lambda: {"params": LINEN})]
)
def test_a_flax_run_goes_on_with_the_roles_that_are_now_known(name, build):
    path = FOLDER / f"{name}.safetensors"
    loaded = eqopt.load(path, with_extras(*spared((Role.BIAS, Role.NORM), build())))
    assert_holds_the_state_in(path, loaded["opt"], ("count", "kernel", "bias", "scale"))
    assert loaded["opt"].summary().count("decayed") == 1


@pytest.mark.parametrize(
    ("name", "build"), [("non-trainable", non_trainable), ("nnx-variables", nnx_variables)]
)
def test_the_slots_of_what_no_longer_trains_are_dropped(name, build):
    path = FOLDER / f"{name}.safetensors"
    with pytest.warns(UserWarning, match="do not train"):
        loaded = eqopt.load(path, with_extras(*plain(eqopt.Adam(0.1), build())))
    assert list(loaded["opt"].state["mu"]) == ["w"]
    assert_holds_the_state_in(path, loaded["opt"])


def test_what_a_role_picked_is_not_compared():
    like = spared(Role.NORM, arrays(w=(3, 2), v=(2,)), roles={"v": Role.NORM})
    assert (
        eqopt.load(FOLDER / "role-without-match.safetensors", with_extras(*like))["opt"].count == 3
    )


def as_x_times_w(params):
    return jnp.tanh(jnp.ones((5, 2)) @ params["kernel"])


def as_w_times_x(params):
    return jnp.tanh(params["kernel"] @ jnp.ones((2, 5)))


@pytest.mark.parametrize(
    ("outputs_last", "declared", "is_transposed"),
    [
        (False, {}, True),  # the name alone now says that it is a Flax kernel
        (False, {"trace": as_x_times_w}, True),
        (False, {"trace": as_x_times_w, "roles": {"kernel": Role.MATRIX}}, True),
        (False, {"trace": as_w_times_x}, False),
        (False, {"trace": as_x_times_w, "axes": {"kernel": "out in"}}, False),
        (False, {"axes": {"kernel": "in out"}}, False),  # the old run may have declared that too
        (True, {}, False),
        (True, {"trace": as_x_times_w}, False),
        (True, {"trace": as_w_times_x}, True),
    ],
)
def test_a_square_preconditioner_is_not_transposed(outputs_last, declared, is_transposed):
    path = FOLDER / f"shampoo-square{'-outputs-last' * outputs_last}.safetensors"
    template = eqopt.Shampoo(0.1, outputs_last=outputs_last or None)
    like = {"opt": template.init(arrays(kernel=(2, 2)), **declared)}
    if is_transposed:
        with pytest.raises(TypeError, match=r"(?s)kernel: the saved run assumed .*axes="):
            eqopt.load(path, like)
    else:
        assert_holds_the_state_in(path, eqopt.load(path, like)["opt"], ("count", "kernel"))


def test_factors_in_another_order_are_refused():
    with pytest.raises(TypeError, match="another order"):
        eqopt.load(FOLDER / "function-selectors.safetensors", with_extras(*by_functions(-1)))


@pytest.mark.parametrize("conjugated", ["true", "false"])
def test_a_state_of_to_optax_goes_on_in_optaxs_convention(conjugated, lenient):
    tx, params = eqopt.to_optax(eqopt.SGD(0.1, momentum=0.5)), {"w": jnp.array([1 + 1j])}
    path = FOLDER / f"conjugated-{conjugated}.safetensors"
    loaded = eqopt.load(path, with_extras(params, tx.init(params)))
    params, state = loaded["params"], loaded["opt"]
    for _ in range(3):
        updates, state = tx.update({"w": 2 * params["w"]}, state, params)
        params = eqx.apply_updates(params, updates)
    assert_close(params, loaded["later"], 1e-6)


def test_lbfgs_in_a_ball_opens_into_a_box():
    path = FOLDER / "lbfgs-in-a-ball.safetensors"
    like = plain(eqopt.Projected(eqopt.LBFGS(), eqopt.projections.Box(-9, 9)))
    loaded = eqopt.load(path, with_extras(*like), hyperparameters="current")
    assert_holds_the_state_in(path, loaded["opt"])


def test_a_rule_whose_fields_had_to_be_renamed():
    template = eqopt.Chain(
        released.NamesakeTransform(), eqopt.Cautious(released.Namesake(0.1, 0.9))
    )
    (path,) = ROOT.glob("*/namesakes.safetensors")
    loaded = eqopt.load(path, with_extras(*plain(template)), hyperparameters="current")
    assert_holds_the_state_in(path, loaded["opt"])
    assert_close(run(loaded["params"], loaded["opt"])[0], loaded["later"], 1e-4)


def test_the_strings_that_were_not_saved_come_from_like():
    like = {"w": np.zeros(2, np.float32), "run": "mine", "losses": [], "tags": ["b", 0]}
    loaded = eqopt.load(FOLDER / "text-and-lists.safetensors", like)
    assert (loaded["run"], loaded["losses"], loaded["tags"]) == ("mine", [1, 2], ["b", 3])
