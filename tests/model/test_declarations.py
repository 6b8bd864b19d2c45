"""Where nothing says what an array is, eqopt asks, and does not guess."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD, AdamW, Role
from tests import matrix_references as references
from tests.support import assert_close

KEY = jax.random.key(0)
MATRIX_RULES = ["Muon", "NorMuon", "WhitenedMuon", "SOAP", "Shampoo", "Kron", "GaLore", "Scion"]
NEED_AXES = {name: getattr(eqopt, name)(0.1) for name in MATRIX_RULES} | {
    "AdaptiveClip": eqopt.Chain(eqopt.AdaptiveClip(0.1), SGD(0.1)),
    "Centralize": eqopt.Chain(eqopt.Centralize(), SGD(0.1)),
    "ScaleRatesByWidth": eqopt.ScaleRatesByWidth(SGD(0.1), 4),
}


def column(opt, heading):
    """One column of the summary, by name."""
    header, *rows = (line.split("  ") for line in opt.summary().splitlines()[:-2])
    cells = [[cell.strip() for cell in row if cell.strip()] for row in (header, *rows)]
    return {row[0]: row[cells[0].index(heading)] for row in cells[1:]}


@pytest.mark.parametrize("name", NEED_AXES)
def test_what_depends_on_the_axes_refuses_an_undeclared_array(name):
    params = {"w": jnp.zeros((2, 3))}
    for roles in (None, {"w": Role.MATRIX}):
        with pytest.raises(TypeError, match=f"{name} has to know which axes.*trace=.*axes="):
            NEED_AXES[name].init(params, roles=roles)
    NEED_AXES[name].init(params, axes={"w": "in out"})


@pytest.mark.parametrize(
    "template",
    [AdamW(0.1), eqopt.LAMB(0.1), eqopt.LARS(0.1), eqopt.Adafactor(0.1), eqopt.Hyperball(SGD(0.1))],
    ids=lambda x: type(x).__name__,
)
def test_all_else_takes_arrays_of_any_rank_undeclared(template):
    params = {str(rank): jnp.ones((2,) * rank) for rank in range(5)}
    new, _ = template.init(params).step(jax.tree.map(jnp.cos, params), params)
    assert all(np.isfinite(x).all() for x in new.values())


@pytest.mark.parametrize(
    ("outputs_last", "declared"),
    [(True, {}), (None, {"axes": {"*": "in out"}}), (True, {"roles": {"*.kernel": Role.MATRIX}})],
)
def test_a_weight_used_as_x_times_w_takes_the_step_of_its_256_outputs(outputs_last, declared):
    grad = np.random.default_rng(0).normal(size=(16, 256)).astype(np.float32)
    params = {"dense": {"kernel": jnp.zeros((16, 256))}}
    opt = eqopt.Muon(1.0, outputs_last=outputs_last).init(params, **declared)
    new, _ = opt.step({"dense": {"kernel": grad}}, params)
    assert_close(
        -new["dense"]["kernel"].T, 4 * references.orthogonalised(grad.T.astype(float)), 1e-4
    )


def test_outputs_last_does_not_settle_a_stack_or_a_convolution():
    params = jnp.zeros((12, 4, 4))
    with pytest.raises(TypeError, match="axes="):
        eqopt.Muon(1.0, outputs_last=True).init(params)
    eqopt.Muon(1.0, outputs_last=False).init(params)


def test_dots_stand_for_any_number_of_stack_axes():
    params = {"a": jnp.zeros((2, 3)), "b": jnp.zeros((5, 4, 2, 3))}
    opt = SGD(0.1).init(params, axes={"*": "... out in"})
    assert column(opt, "axes") == {"a": "out in", "b": "stack stack out in"}
    with pytest.raises(ValueError, match="does not describe"):
        SGD(0.1).init(jnp.zeros(2), axes={"*": "... out in"})


def test_only_inputs_and_outputs_make_a_matrix():
    params = {"gain": jnp.ones((3, 4)), "w": jnp.ones((3, 4))}
    opt = SGD(0.1).init(params, axes={"gain": "stack out", "w": "in out"})
    assert column(opt, "role") == {"gain": "OTHER", "w": "MATRIX"}


def test_axes_takes_whatever_the_summary_prints():
    model = {
        "grouped": eqx.nn.Conv1d(4, 6, 3, groups=2, key=KEY),
        "stacked": eqx.filter_vmap(lambda key: eqx.nn.Linear(2, 3, key=key))(jax.random.split(KEY)),
        "table": eqx.nn.Embedding(5, 2, key=KEY),
        "scalar": jnp.ones(()),
        "bare": jnp.ones((2, 2, 2)),
    }
    printed = column(SGD(0.1).init(model), "axes")
    assert printed["grouped.weight"] == "2*out in in" and printed["stacked.bias"] == "stack out"
    assert column(SGD(0.1).init(model, axes=printed), "axes") == printed


def frozen_names(model, **options):
    statuses = column(SGD(0.1).init(model, **options), "status")
    return {name for name, status in statuses.items() if status == "frozen"}


def test_where_picks_by_what_init_found_out():
    model = {"stacked": jnp.ones((3, 4)), "w": jnp.ones((3, 4)), "b": jnp.ones(4)}
    stacked = eqopt.Where(lambda parameter: bool(parameter.axes.stack))
    assert frozen_names(model, axes={"stacked": "stack out"}, frozen=stacked) == {"stacked"}
    assert frozen_names(model, frozen=("b", eqopt.IfAny(stacked))) == {"b"}
    with pytest.raises(ValueError, match="matches no parameter"):
        frozen_names(model, frozen=("b", stacked))
    with pytest.raises(TypeError, match="function of a Parameter"):
        eqopt.Where("w")


def test_if_any_lets_a_name_or_a_group_pick_nothing():
    model = {"layer": eqx.nn.Linear(3, 3, key=KEY)}
    assert frozen_names(model, frozen=eqopt.IfAny(["head", "*.bias"])) == {"layer.bias"}
    assert frozen_names(model, frozen=(eqopt.IfAny("head"), "*.bias")) == {"layer.bias"}
    assert frozen_names(model, frozen="*.bias", roles={eqopt.IfAny("head"): Role.HEAD})

    def groups(selector):
        return eqopt.Groups(tables=(selector, SGD(0.1)), rest=AdamW(0.1))

    assert set(column(groups(eqopt.IfAny(Role.EMBEDDING)).init(model), "rule").values()) == {
        "AdamW"
    }
    with pytest.raises(ValueError, match="matches no parameter"):
        groups(Role.EMBEDDING).init(model)
    with pytest.raises(ValueError, match="could have that role"):
        groups(eqopt.IfAny(Role.EMBEDDING)).init(model | {"bare": jnp.ones((2, 2))})


class OwnNorm(eqx.Module):
    scale: jax.Array


def test_a_role_that_an_undeclared_array_could_have_is_an_error():
    model = {"norm": OwnNorm(jnp.ones(3)), "layer": eqx.nn.Linear(3, 3, key=KEY)}
    template = AdamW(1.0, weight_decay=0.5, no_decay=Role.NORM)
    with pytest.raises(ValueError, match=r"Role.NORM matches nothing, but norm\.scale.*roles="):
        template.init(model)
    zeros = jax.tree.map(jnp.zeros_like, model)
    for role, expected in ((Role.NORM, 1.0), (Role.OTHER, 0.5)):
        new, _ = template.init(model, roles={"norm.scale": role}).step(zeros, model)
        assert new["norm"].scale.tolist() == [expected] * 3


@pytest.mark.parametrize(
    ("selector", "bare_shape", "is_allowed"),
    [
        (Role.NORM, (2, 2), True),
        (Role.NORM, (), True),
        (Role.EMBEDDING, (2,), True),
        (Role.EMBEDDING, (2, 2), False),
        ((Role.BIAS, Role.NORM), (2,), True),  # the layer has a bias
        ((Role.EMBEDDING, Role.NORM), (2,), False),
    ],
)
def test_which_roles_may_match_nothing(selector, bare_shape, is_allowed):
    model = {"bare": jnp.ones(bare_shape), "layer": eqx.nn.Linear(3, 3, key=KEY)}
    if is_allowed:
        SGD(0.1).init(model, frozen=selector)
    else:
        with pytest.raises(ValueError, match="matches nothing, but bare"):
            SGD(0.1).init(model, frozen=selector)


def test_if_any_may_pick_nothing_wherever_it_stands():
    params = {"a": jnp.ones(()), "b": jnp.ones(())}
    absent, in_other_group = eqopt.IfAny("c"), eqopt.IfAny("b")
    projected = eqopt.Projected(SGD(2.0), eqopt.projections.NonNegative(), on=absent)
    opt = eqopt.Groups(
        empty=((absent, eqopt.IfAny("d")), SGD(1.0)),
        first=("a", eqopt.ScaleRates(projected, {in_other_group: 0})),
        rest=SGD(1.0),
    )
    assert opt.init(params).step(params, params)[0] == {"a": -1, "b": 0}
