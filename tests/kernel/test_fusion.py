"""Optimizers with the kernel against the same without it, and all that must still work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import AdamW, Storage
from eqopt._kernel import library
from tests.support import assert_close, assert_same_bits

pytestmark = pytest.mark.skipif(isinstance(library.best(), str), reason="needs the kernel")
slow = pytest.mark.slow

SHAPES = [(40, 128), (130, 160), (0,), (), (3,)]
CLIPPED = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), AdamW(0.01))


def arrays(seed, shapes=SHAPES[:1], dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.normal(size=shape).astype(dtype)) for shape in shapes]


def step(grads, params, opt):
    return opt.step(grads, params)


def calls(lowered):
    return lowered.as_text().count("custom_call @eqopt")


def both(template=None, **storage):
    template = template or AdamW(0.01)
    return [template.init(arrays(0), storage=Storage(**storage, fuse=x)) for x in (True, False)]


def trained(template, shapes, dtype=jnp.float32, **storage):
    params = arrays(0, shapes, dtype)
    opt = template.init(params, storage=Storage(**storage))
    lowered = jax.jit(step, donate_argnums=(1, 2)).lower(params, params, opt)
    compiled = lowered.compile()
    for seed in range(1, 5):
        params, opt = compiled(arrays(seed, shapes, dtype), params, opt)
    return opt.master_params(params), calls(lowered)


@pytest.mark.parametrize(
    ("template", "shapes", "storage"),
    [
        (AdamW(0.01), SHAPES, {}),
        (AdamW(0.01), [(9, 5)] * 70 + [(5,)] * 2, {"pack": True}),
        (eqopt.SkipNonFinite(eqopt.MultiSteps(CLIPPED, 2)), SHAPES[:2], {}),
        pytest.param(eqopt.MultiSteps(CLIPPED, 2), [(9, 5)] * 70, {"pack": True}, marks=slow),
        pytest.param(eqopt.Lookahead(AdamW(0.01), 2), [(9, 5)] * 70, {"pack": True}, marks=slow),
        pytest.param(eqopt.Chain(eqopt.Trace(0.9), eqopt.Adan(0.01)), SHAPES, {}, marks=slow),
        pytest.param(eqopt.ScaleRates(AdamW(0.01), {"0": 0, "1": 2}), SHAPES, {}, marks=slow),
        pytest.param(eqopt.Monitor(eqopt.Prodigy()), SHAPES, {}, marks=slow),
        pytest.param(eqopt.LossScale(AdamW(0.01)), SHAPES, {"dtype": jnp.float16}, marks=slow),
        pytest.param(AdamW(0.01), SHAPES, {"dtype": jnp.bfloat16}, marks=slow),
    ],
)
def test_the_result_is_xlas(template, shapes, storage):
    (found, fused), (expected, unfused) = (
        trained(template, shapes, **storage, fuse=fuse) for fuse in (True, False)
    )
    assert fused > unfused == 0
    assert_close(found, expected, 2e-6)


@pytest.mark.parametrize("state_dtype", ["bfloat16", pytest.param("int8", marks=slow)])
def test_compressed_state_rounds_as_in_xla(state_dtype):
    (found, fused), (expected, _) = (
        trained(AdamW(0.01), SHAPES[:1], state_dtype=state_dtype, fuse=x) for x in (True, False)
    )
    # A last bit seldom tips a rounding. With other noise, nearly every entry would differ.
    assert fused == 1 and np.mean(abs(found[0] - expected[0]) > 1e-6) < 0.01


def test_a_clipped_update_of_half_weights_is_one_call_in_place():
    params = arrays(0, dtype=jnp.bfloat16)
    opt = CLIPPED.init(params, storage=Storage("int8"))
    for donated, aliases in [((1, 2), 6), ((), 0)]:
        lowered = jax.jit(step, donate_argnums=donated).lower(params, params, opt)
        assert (calls(lowered), lowered.as_text().count("output_operand_alias<")) == (1, aliases)


def test_resuming_is_exact(tmp_path):
    opt, _ = both(state_dtype="bfloat16")
    params, opt = opt.step(arrays(1), arrays(0))
    eqopt.save(tmp_path / "run", (params, opt))
    for like in both(state_dtype="bfloat16"):
        assert_same_bits(eqopt.load(tmp_path / "run", (params, like))[1].state, opt.state)
    resumed = eqopt.load(tmp_path / "run", (params, opt))
    assert_same_bits(step(arrays(2), *resumed), step(arrays(2), params, opt))


def test_derivatives_vmap_and_scan():
    def moved(rate, opt):
        def body(carry, _):
            return step(arrays(1), *carry), None

        start = arrays(0), opt.replace(learning_rate=rate)
        return jnp.mean(jax.lax.scan(body, start, length=2)[0][0][0] * arrays(1)[0])

    fused, plain = both()
    assert calls(jax.jit(moved).lower(0.1, fused)) == 1
    swept = jax.jit(jax.vmap(jax.value_and_grad(moved), (0, None)))
    rates = jnp.array([0.1, 0.2])
    assert_same_bits(found := swept(rates, fused), swept(rates, plain))
    assert_close(jax.jit(moved)(0.1, fused), found[0][0], 1e-6)


def test_an_exported_program_needs_no_kernel():
    fused, plain = both()
    function = jax.jit(lambda grads, params: fused.step(grads, params)[0])
    exported = jax.export.export(function, platforms=["cpu", "cuda"])(arrays(1), arrays(0))
    assert "custom_call @eqopt" not in exported.mlir_module()
    assert_close(exported.call(arrays(1), arrays(0)), plain.step(arrays(1), arrays(0))[0], 1e-6)
    traced = function.trace(arrays(1), arrays(0))
    assert (calls(traced.lower()), calls(traced.lower(lowering_platforms=("cuda",)))) == (1, 0)
    assert (
        "custom_call @eqopt" not in jax.export.export(function)(arrays(1), arrays(0)).mlir_module()
    )


def test_shards_are_not_gathered():
    rows = NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), P("x"))
    opt = both()[0]
    assert (
        calls(jax.jit(step, in_shardings=(rows, rows, None)).lower(arrays(1), arrays(0), opt)) == 0
    )
    params = jax.device_put(arrays(0), rows)
    opt = AdamW(0.01).init(params)
    assert calls(jax.jit(step).lower(params, params, opt)) == 0
    assert opt.summary().endswith("fused: no, the arrays are on a mesh")


class Squashed(eqopt.AbstractRule):
    learning_rate: eqopt.Hyper = eqopt.hyper(0.1, at_least=0)

    def init_leaf(self, param, leaf):
        return {"sum": jnp.zeros_like(param)}

    def step_leaf(self, grad, param, state, leaf):
        direction = jnp.cumsum(grad) if grad.ndim == 1 else grad
        return param - self.learning_rate * direction, {"sum": state["sum"] + direction}


def test_summary_says_what_is_fused():
    fused, plain = both()
    assert fused.summary().endswith("fused: yes")
    assert plain.summary().endswith("fused: no, fuse=False")
    params = arrays(0, [(40, 128), (5000,)])
    header, matrix, vector, _ = Squashed().init(params).summary().splitlines()
    assert "fused" in header and " yes " in matrix and "no, its formula" in vector
    assert calls(jax.jit(step).lower(params, params, Squashed().init(params))) == 1


@pytest.mark.parametrize(("contents", "reason"), [(None, "built without"), (b"?", "did not load")])
def test_without_a_kernel_xla_does_the_work(tmp_path, monkeypatch, contents, reason):
    if contents:
        (tmp_path / "kernel-sse2.so").write_bytes(contents)
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    monkeypatch.setattr(library, "best", library.best.__wrapped__)
    opt = both()[0]
    assert reason in opt.summary()
    assert calls(jax.jit(lambda *xs: step(*xs)).lower(arrays(1), arrays(0), opt)) == 0
