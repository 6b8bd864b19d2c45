"""Four simulated devices, with Auto and with Explicit mesh axes."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import Storage
from tests.catalogue import OPTIMIZERS, build
from tests.support import assert_close, assert_same_bits, quick_first

SPECS = {"both": P("x", "y"), "columns": P(None, "y"), "whole": P()}
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def make_mesh(*kinds):
    return Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"), axis_types=kinds)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param, request.param)


def host_params(shape=(4, 4), dtype=np.float32):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype(dtype) for name in SPECS}


def shard(params, mesh, specs=SPECS):
    return {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in params.items()}


def loss(params):
    return sum(
        jnp.sum(jnp.sin(x.astype(jnp.float32) if x.dtype.itemsize < 4 else x))
        for x in params.values()
    )


def assert_placed(x, mesh, spec):
    assert x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim), x.sharding


def assert_placed_alike(found, expected):
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (path, a.sharding, b.sharding)


def train(params, opt, steps=3, loss=loss):
    """Steps through one executable, which refuses inputs that are placed differently."""
    step = jax.jit(lambda params, opt: opt.descend(loss, params)[:2])
    compiled = step.lower(params, opt).compile()
    new = params, opt
    for _ in range(steps):
        new = compiled(*new)
    assert_placed_alike(new, (params, opt))
    return new


@pytest.mark.parametrize("name", quick_first(OPTIMIZERS, {"AdamW", "Muon", "Prodigy"}))
def test_every_optimizer_gives_its_single_device_result(name, x64):
    # In float64, where sums taken in another order cannot hide a fault.
    template, host = build(name), host_params(dtype=np.float64)
    fit = eqopt.LeastSquares(lambda params: [jnp.sin(x) for x in params.values()])
    objective = fit if "residuals" in getattr(template, "needs", ()) else loss
    params = jax.device_put(host, jax.devices("cpu")[0])
    axes = {name: "... out in" for name, x in host.items() if x.ndim > 1}
    expected, _ = train(params, template.init(params, axes=axes), loss=objective)
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh := make_mesh(kind, kind)):
            params = shard(host, mesh)
            found, _ = train(params, template.init(params, axes=axes), loss=objective)
            assert_close(found, expected, 1e-10)


@pytest.mark.parametrize("in_context", quick_first([True, False], [True]))
@pytest.mark.parametrize("jitted", [True, False])
def test_state_is_sharded_like_its_parameter(mesh, jitted, in_context):
    template = eqopt.Groups(
        a=("both", eqopt.Adafactor(0.1, min_dim_size_to_factor=2)), rest=eqopt.AdamW(0.1)
    )
    template = eqopt.AverageWeights(eqopt.MultiSteps(template, 2), 0.9)
    with jax.set_mesh(mesh if in_context else None):
        params = shard(host_params(dtype=jnp.bfloat16), mesh)
        opt = jax.jit(lambda p: template.init(p))(params) if jitted else template.init(params)
        for _ in range(3):
            for key, x in opt.state_dict().items():
                slot, _, name = key.rpartition("/")
                factored = {"v_row": P("x"), "v_col": P("y")}.get(slot.rpartition("/")[2])
                spec = factored or SPECS.get(name, P())
                assert_placed(x, mesh, P(*spec[:1]) if slot == "weight" else spec)
            params, opt = opt.step(params, params)
        assert_placed_alike((params, opt.eval_params(params)), (shard(params, mesh),) * 2)


@pytest.mark.parametrize("name", ["Shampoo", "SOAP", "SM3"])
def test_matrix_state_follows_the_matching_axis(mesh, name):
    params = shard({"both": np.ones((4, 6), np.float32)}, mesh)
    slots = [
        x["both"] for x in build(name).init(params).state.values() if x["both"].shape != (4, 6)
    ]
    assert slots
    for x in slots:
        assert [axis for axis in x.sharding.spec if axis] == [{4: "x", 6: "y"}[x.shape[-1]]]


def test_mixed_axis_types():
    mesh = make_mesh(AxisType.Explicit, AxisType.Auto)
    with jax.set_mesh(mesh):
        params = shard(host_params(), mesh)
        _, opt = train(params, eqopt.Muon(0.1, outputs_last=False).init(params))
    assert_placed(opt.state["mu"]["both"], mesh, SPECS["both"])


@pytest.mark.parametrize("jitted", [True, False])
def test_a_replicated_bias_beside_a_sharded_weight_compiles_once(jitted):
    mesh = make_mesh(AxisType.Auto, AxisType.Auto)
    params = shard({"w": jnp.ones((8, 4)), "b": jnp.ones(8)}, mesh, {"w": P("x"), "b": P()})
    template = eqopt.Adam(0.1)
    opt = (
        jax.jit(lambda p: template.init(p))(params).shard_like(params)
        if jitted
        else template.init(params)
    )
    step = jax.jit(
        lambda p, opt: opt.descend(lambda p: jnp.sum((p["w"].sum(1) + p["b"]) ** 2), p)[:2]
    )
    new = params, opt
    for rate in (0.1, 0.2, 0.3):
        new = step(new[0], new[1].replace(learning_rate=rate))
    assert_placed_alike(new, (params, opt))
    assert step._cache_size() == 1
    assert jax.tree.structure(pickle.loads(pickle.dumps(opt))) == jax.tree.structure(opt)


def collectives(template, params):
    step = jax.jit(lambda opt, grads, params: opt.step(grads, params))
    return COLLECTIVE.findall(step.lower(template.init(params), params, params).compile().as_text())


def test_adamw_needs_no_collective_and_clipping_only_scalar_ones(mesh):
    params = shard(host_params(), mesh)
    assert collectives(eqopt.AdamW(0.1), params) == []
    found = collectives(eqopt.Chain(eqopt.ClipByGlobalNorm(1), eqopt.AdamW(0.1)), params)
    assert found and all(
        op == "all-reduce" and not re.search(r"\[\d", shapes) for shapes, op in found
    )


def split_if_even(x):
    return jax.device_put(x, P("data")) if x.ndim and len(x) % 4 == 0 else x


@pytest.mark.parametrize("how", ["storage", "by hand"])
def test_state_can_be_sharded_while_parameters_are_replicated(mesh, how):
    mesh = Mesh(jax.devices("cpu"), ("data",), axis_types=mesh.axis_types[:1])
    template = eqopt.MultiSteps(eqopt.AdamW(0.1), 2)
    expected, _ = train(
        single := jax.device_put(host_params(), jax.devices("cpu")[0]), template.init(single)
    )
    with jax.set_mesh(mesh):
        params = shard(host_params(), mesh, dict.fromkeys(SPECS, P()))
        opt = template.init(
            params, storage=Storage(shard_over="data" if how == "storage" else None)
        )
        if how == "by hand":
            opt = jax.tree.map(split_if_even, opt)
        params, opt = train(params, opt)
    assert_close(params, expected, 1e-6)
    for x in jax.tree.leaves((opt.state, opt.inner.state)):
        assert x.addressable_shards[0].data.size == x.size / 4


@pytest.mark.parametrize(
    "storage",
    [
        pytest.param(Storage("int8", "stochastic"), marks=pytest.mark.slow),
        Storage("bfloat16"),
        Storage(pack=True),
    ],
)
def test_every_storage_can_be_sharded(mesh, storage):
    template, host = eqopt.SGD(0.125, momentum=0.5), host_params((64, 256), jnp.bfloat16)
    single = jax.device_put(host, jax.devices("cpu")[0])
    expected, _ = train(single, template.init(single, storage=storage))
    with jax.set_mesh(mesh):
        params = shard(host, mesh)
        assert_same_bits(train(params, template.init(params, storage=storage))[0], expected)


def test_load_and_carry_place_state_like_the_new_run(mesh, tmp_path):
    template, path = eqopt.Adam(0.1), tmp_path / "run"
    single = jax.tree.map(jnp.asarray, host_params())
    eqopt.save(path, saved := template.init(single).step(single, single))
    params = shard(host_params(), mesh)
    like = params, template.init(params)
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like
    )
    carried = shard(saved[0], mesh), template.init(params, carry=saved[1])
    for found in (eqopt.load(path, like), eqopt.load(path, abstract), carried):
        assert_same_bits(found, saved)
        assert_placed_alike(found, like)


def test_state_stays_on_the_parameters_device():
    device = jax.devices("cpu")[2]
    opt = eqopt.Adam(0.1).init(jax.device_put(jnp.ones(2), device)).replace(b1=0.5)
    assert all(x.devices() == {device} for x in jax.tree.leaves(opt))


def test_an_unknown_axis_to_shard_over(mesh):
    with pytest.raises(ValueError, match="'data'"):
        eqopt.Adam(0.1).init(shard(host_params(), mesh), storage=Storage(shard_over="data"))


def test_shard_over_is_never_ignored():
    template, storage = eqopt.Adam(0.1), Storage(shard_over="x")
    with pytest.raises(ValueError, match="on no mesh"):
        template.init(jnp.ones(4), storage=storage)
    params = shard(host_params(), make_mesh(AxisType.Auto, AxisType.Auto))
    opt = jax.jit(lambda p: template.init(p, storage=storage))(params)
    with pytest.raises(TypeError, match="shard_like"):
        opt.step(params, params)
    assert (
        opt.shard_like(params).step(params, params)[1].state["mu"]["whole"].sharding.spec[0] == "x"
    )


def test_a_step_outside_jit_follows_a_model_that_moved():
    mesh = make_mesh(AxisType.Auto, AxisType.Auto)
    opt = eqopt.Adam(0.1).init(shard(host_params(), mesh, dict.fromkeys(SPECS, P())))
    params = shard(host_params(), mesh)
    new, opt = opt.step(params, params)
    assert_placed_alike((new, opt.state["mu"]), (params, params))


def test_packing_keeps_differently_sharded_parameters_apart(mesh):
    params = shard(host_params(), mesh)
    assert set(eqopt.Adam(0.1).init(params, storage=Storage(pack=True)).state["mu"]) == set(params)
