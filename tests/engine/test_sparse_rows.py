"""`descend` updates only the rows that a loss looks up, and gives the result of the dense step."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import eqopt
from eqopt import SGD, Adagrad, Chain, LazyAdam, Storage
from tests.support import assert_close, assert_same_bits, quick_first

pytestmark = pytest.mark.usefixtures("lenient")

ROWS, WIDTH = 1031, 4
RNG = np.random.default_rng(0)
PARAMS = {"table": RNG.normal(size=(ROWS, WIDTH)), "head": RNG.normal(size=WIDTH)}
PARAMS = jax.tree.map(np.float32, PARAMS)
IDS = np.array([[3, 3, -1, ROWS + 5, 7, 0], [7, ROWS - 1, -ROWS - 9, 3, 500, 500]], np.int32)


def through_scan(table, ids):
    return lax.scan(lambda h, i: (jnp.tanh(h + table[i]),) * 2, jnp.zeros(WIDTH), ids)[1]


LOOKUPS = {
    "indexing": lambda table, ids: table[ids],
    "scan": through_scan,
    "one by one": lambda table, ids: jax.vmap(lambda i: table[i])(ids),
    "scalar": lambda table, ids: table[ids[2]] * table[ids[3]],
    "slice": lambda table, ids: lax.dynamic_slice_in_dim(table, ids[3], 3),
    "fixed rows too": lambda table, ids: table[:6] * table[ids] + table[3],
    "take": lambda table, ids: jnp.take(table, ids, axis=0, fill_value=0),
    "clip": lambda table, ids: table.at[ids].get(mode="clip"),
    "unsigned": lambda table, ids: table.at[ids.astype(jnp.uint32)].get(mode="clip"),
    "entries": lambda table, ids: table[ids[:, None], jnp.array([0, 2, 2, -1])],
    "twice, in jit": jax.jit(lambda table, ids: table[ids] * table[ids[::-1]]),
    "checkpoint": jax.checkpoint(lambda table, ids: jnp.sin(table[ids])),
    "ids from the table": lambda table, ids: table[jnp.argmax(table[ids], 1)],
    "detached penalty": lambda table, ids: table[ids] * lax.stop_gradient(table[:, 0]).sum(),
}
DENSE_USES = {
    "tied": lambda table, ids: jax.nn.softmax(table[ids] @ table.T)[:, :WIDTH],
    "penalty": lambda table, ids: table[ids] + jnp.mean(table**2),
    "tied in a scan": lambda table, ids: lax.map(lambda i: table[i] * table.mean(0), ids),
    "columns": lambda table, ids: table[:, ids[:WIDTH]],
    "more lookups than rows": lambda table, ids: table[jnp.tile(ids, 200)],
}
STACKS = {
    "LazyAdam": LazyAdam(0.1),
    "guarded": eqopt.SkipNonFinite(Chain(eqopt.ClipByGlobalNorm(0.1), Adagrad(0.1))),
    "row by row": eqopt.ScaleRates(LazyAdam(0.1), {"table": np.arange(ROWS) % 3}),
    "groups": eqopt.Groups(table=("table", LazyAdam(0.1)), rest=eqopt.AdamW(0.1)),
    "loss scale": eqopt.LossScale(eqopt.ReduceOnPlateau(eqopt.SignSGD(0.1))),
    "transforms": Chain(
        eqopt.ZeroNans(),
        eqopt.ClipByValue(0.1),
        eqopt.Scale(2.0),
        eqopt.AddDecayedWeights(0.1, no_decay="table"),
        SGD(0.1),
    ),
}


def loss_of(lookup):
    def loss(params, ids):
        return jnp.sum(jnp.sin(lookup(params["table"], ids) @ params["head"]))

    return loss


def both_steps(loss):
    @jax.jit
    def sparse(params, opt, ids):
        return opt.descend(loss, params, ids)[:2]

    @jax.jit
    def dense(params, opt, ids):
        scale = opt.scale if isinstance(opt, eqopt.LossScale) else lambda value: value
        return opt.step(jax.grad(lambda p: scale(loss(p, ids)))(params), params)

    return sparse, dense


def makes_a_dense_gradient(step, *args):
    zeros = f"-> tensor<{ROWS}x{WIDTH}x"
    lines = step.lower(*args).as_text().splitlines()
    return any("broadcast_in_dim" in line and zeros in line for line in lines)


def assert_agree(opt, lookup, is_sparse=True, params=PARAMS, tolerance=1e-6):
    sparse, dense = both_steps(loss_of(lookup))
    assert makes_a_dense_gradient(sparse, params, opt, IDS[0]) is not is_sparse
    found = expected = params, opt
    for ids in IDS:
        found, expected = sparse(*found, ids), dense(*expected, ids)
    assert np.any(expected[0]["table"] != params["table"])
    assert_close(found[0], expected[0], tolerance)
    states = (jax.tree.map(jnp.nan_to_num, x.state_dict()) for _, x in (found, expected))
    assert_close(*states, tolerance)


@pytest.mark.parametrize("name", quick_first(LOOKUPS, {"scan", "one by one", "fixed rows too"}))
def test_each_way_to_look_up_rows(name):
    assert_agree(SGD(0.01).init(PARAMS), LOOKUPS[name])


@pytest.mark.parametrize("name", quick_first(DENSE_USES, {"penalty"}))
def test_any_other_use_takes_the_dense_path(name):
    assert_agree(SGD(0.01).init(PARAMS), DENSE_USES[name], is_sparse=False)


@pytest.mark.parametrize("name", quick_first(STACKS, {"guarded", "row by row"}))
def test_each_stack(name):
    assert_agree(STACKS[name].init(PARAMS), LOOKUPS["indexing"])


STEPS = both_steps(loss_of(LOOKUPS["indexing"]))


@settings(deadline=None, max_examples=50)
@given(st.lists(st.lists(st.integers(-ROWS - 2, ROWS + 2), min_size=6, max_size=6), max_size=4))
def test_sparse_and_dense_steps_agree_on_any_indices(batches):
    found = expected = PARAMS, LazyAdam(0.1).init(PARAMS)
    for ids in batches:
        ids = np.array(ids, np.int32)
        found, expected = STEPS[0](*found, ids), STEPS[1](*expected, ids)
    assert_close((found[0], found[1].state), (expected[0], expected[1].state), 1e-5)


class Decaying(SGD):
    def step_leaf(self, grad, param, state, leaf):
        return 0.5 * param - grad, state


@pytest.mark.parametrize(
    ("template", "storage"),
    [
        (Decaying(0.1), Storage()),
        (SGD(0.1, momentum=0.9), Storage()),
        (Chain(eqopt.AddDecayedWeights(0.1), SGD(0.1)), Storage()),
        (eqopt.MultiSteps(SGD(0.1), 2), Storage()),
        (eqopt.Monitor(SGD(0.1)), Storage()),
        (LazyAdam(0.1), Storage("bfloat16")),
    ],
)
def test_an_optimizer_that_touches_other_rows_gets_the_whole_gradient(template, storage):
    opt = template.init(PARAMS, storage=storage)
    assert makes_a_dense_gradient(STEPS[0], PARAMS, opt, IDS[0])


def test_rows_that_joined_late_keep_their_own_counts():
    _, old = STEPS[0](PARAMS, LazyAdam(0.1).init(PARAMS), IDS[0])
    rows = np.where(np.arange(ROWS) % 2, np.arange(ROWS), -1)
    opt = LazyAdam(0.1).init(PARAMS, carry=eqopt.Carry(old, rows={"table": rows}))
    assert_agree(opt, LOOKUPS["indexing"])
    # Adam's first step has the size of the learning rate.
    moved = STEPS[0](PARAMS, opt, IDS[1])[0]["table"] - PARAMS["table"]
    assert_close(abs(moved[500]), np.full(WIDTH, 0.1), 1e-5)


@pytest.mark.slow
def test_half_precision_weights_keep_their_low_bits():
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), PARAMS)
    sparse, dense = both_steps(lambda p, ids: p["table"][ids].astype(jnp.float32).sum())
    found, expected = (step(params, SGD(1e-4).init(params), IDS[0]) for step in (sparse, dense))
    assert not makes_a_dense_gradient(sparse, params, found[1], IDS[0])
    assert np.any(found[1].state_dict()["remainder/table"])
    assert_same_bits(found, expected)


@pytest.mark.slow
def test_sweeps_and_derivatives():
    def outcome(step, rate):
        params, _ = step(PARAMS, Adagrad(rate).init(PARAMS), IDS[0])
        return loss_of(LOOKUPS["indexing"])(params, IDS[1])

    found, expected = (
        jax.vmap(jax.grad(outcome, 1), (None, 0))(jax.tree_util.Partial(step), jnp.array([0.1, 1]))
        for step in STEPS
    )
    assert_close(found, expected, 1e-5)


def test_outside_jit_a_loss_may_branch_on_values():
    def loss(params):
        return params["table"][3, 0] if params["head"].sum() < 100 else 0.0

    new, _, _ = SGD(1.0).init(PARAMS).descend(loss, PARAMS)
    assert new["table"][3, 0] == PARAMS["table"][3, 0] - 1


def test_a_step_makes_no_temporary_of_the_tables_size(optimized):
    def step(model, opt, ids):
        def loss(model):
            return jnp.mean(jax.vmap(model)(ids) ** 2), {"name": "aux may be anything"}

        return opt.descend(loss, model, has_aux=True)[:2]

    model = eqx.filter_eval_shape(eqx.nn.Embedding, 10**6, 32, key=jax.random.key(0))
    opt = eqx.filter_eval_shape(eqopt.SkipNonFinite(LazyAdam(0.1)).init, model)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(model, opt, np.arange(100)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**6


def test_another_group_that_evaluates_the_loss_sees_the_whole_table():
    class Probe(eqopt.AbstractTreeRule):
        needs = ("hvp",)

        def apply(self, grads, params, ctx):
            return ctx.hvp({"head": jnp.ones(WIDTH)}), self

    def loss(params):
        return jnp.sum((params["table"][np.array([500, 3])] @ params["head"]) ** 2) / 2

    opt = eqopt.Groups(table=("table", SGD(0.1)), rest=Probe()).init(PARAMS)
    params, _, _ = jax.jit(lambda params, opt: opt.descend(loss, params))(PARAMS, opt)
    rows = PARAMS["table"][[500, 3]]
    assert_close(params["head"], rows.T @ rows @ np.ones(WIDTH, np.float32), 1e-5)


def test_a_frequent_row_of_a_half_precision_table_is_summed_as_precisely_as_the_loss_asks():
    def loss(table):
        return jnp.mean(table.astype(jnp.float32)[jnp.zeros(1024, int)].sum(1))

    table = jnp.zeros((ROWS, WIDTH), jnp.bfloat16)
    step = jax.jit(lambda table, opt: opt.descend(loss, table)[0])
    opt = SGD(1.0).init(table)
    assert not makes_a_dense_gradient(step, table, opt)
    assert step(table, opt)[0].tolist() == [-1] * WIDTH


def test_factors_by_row_beside_a_group_that_moves_its_weights():
    groups = eqopt.Groups(table=("table", SGD(0.1)), rest=eqopt.Lookahead(SGD(0.1)))
    opt = eqopt.ScaleRates(groups, {"table": np.arange(ROWS) % 2}).init(PARAMS)
    assert_agree(opt, LOOKUPS["indexing"], is_sparse=False)
