"""Any stack of wrappers is refused with a reason, or keeps the whole contract."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eqopt
from eqopt import SGD

from .support import assert_same_bits

WRAPPERS = {
    "average": lambda x: eqopt.AverageWeights(x, 0.5),
    "backtrack": eqopt.Backtracking,
    "cautious": eqopt.Cautious,
    "clip": lambda x: eqopt.Chain(eqopt.ClipByGlobalNorm(1), x),
    "trace": lambda x: eqopt.Chain(eqopt.Trace(0.1), x),
    "groups": lambda x: eqopt.Groups(rest=x),
    "lookahead": lambda x: eqopt.Lookahead(x, 2),
    "scale": lambda x: eqopt.LossScale(x, init_scale=4),
    "accumulate": lambda x: eqopt.MultiSteps(x, 2),
    "project": lambda x: eqopt.Projected(x, eqopt.projections.Box(-1, 0.9)),
    "plateau": eqopt.ReduceOnPlateau,
    "sam": eqopt.SAM,
    "guard": eqopt.SkipNonFinite,
}


def stack(names, opt):
    """Outermost first."""
    for name in reversed(names):
        opt = WRAPPERS[name](opt)
    return opt


@settings(max_examples=70)
@given(
    st.lists(st.sampled_from(list(WRAPPERS)), min_size=2, max_size=3),
    st.sampled_from([jnp.float32, jnp.bfloat16]),
)
def test_random_stacks(names, dtype):
    try:
        template = stack(names, eqopt.AdamW(0.02))
    except TypeError as refusal:
        assert "cannot go inside" in str(refusal) or "directly around a rule" in str(refusal)
        return
    traces = []

    def loss(params, factor):
        return factor * sum(jnp.sum(x.astype(jnp.float32) ** 2) for x in params.values())

    @eqx.filter_jit(donate="all-except-first")
    def step(factor, params, opt):
        traces.append(None)
        params, opt, _ = opt.descend(loss, params, factor)
        return params, opt, opt.metrics(), opt.eval_params(params)

    def start():
        return {"free": jnp.ones(3, dtype), "frozen": jnp.full(2, 5, dtype)}

    params, opt = start(), template.init(start(), frozen="frozen")
    period = 2 ** names.count("accumulate")
    for i in range(1, 9):
        params, opt, metrics, evaluated = step(jnp.float32(1), params, opt)
        assert metrics["count"] == opt.count == i // period
    for result in (params, evaluated):
        assert_same_bits(result["frozen"], start()["frozen"])
        assert result["free"].dtype == dtype and np.all(result["free"] < 1)
        assert "project" not in names or np.all(np.asarray(result["free"], float) <= 0.9)

    opt = opt.replace(learning_rate=0.01)
    assert [x for key, x in opt.metrics().items() if key.endswith("learning_rate")] == [0.01]
    if {"guard", "scale"} & set(names):
        before, count = np.array(params["free"]), int(opt.count)
        for _ in range(period):
            params, opt, *_ = step(jnp.float32(jnp.nan), params, opt)
        assert_same_bits(params["free"], before)
        assert opt.count == count
    for _ in range(period):
        params, opt, _, evaluated = step(jnp.float32(1), params, opt)
    assert np.all(np.isfinite(np.array([params["free"], evaluated["free"]], float)))
    assert len(traces) == 1


@pytest.mark.parametrize(
    "names",
    [
        *(
            (outer, inner)
            for outer in ("clip", "accumulate", "groups", "guard")
            for inner in ("sam", "backtrack", "scale")
        ),
        ("backtrack", "accumulate"),
        ("groups", "accumulate"),
        ("groups", "guard"),
        ("groups", "plateau", "guard"),
        ("trace", "guard"),
        ("trace", "accumulate", "guard"),
    ],
    ids="-".join,
)
def test_known_refusals_name_an_order(names):
    with pytest.raises(TypeError, match=r"cannot go inside .*: .*\. "):
        stack(names, SGD(0.1))


@pytest.mark.parametrize("outer", ["clip", "accumulate", "groups", "guard"])
def test_lbfgs_stands_alone(outer):
    with pytest.raises(TypeError, match="LBFGS cannot go inside"):
        stack([outer], eqopt.LBFGS())
