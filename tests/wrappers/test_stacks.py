"""Any stack of wrappers is refused with a reason, or keeps the whole contract."""

import itertools

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD
from tests.support import assert_same_bits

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
    "rates": lambda x: eqopt.ScaleRates(x, {"free": 0.5}),
    "sam": eqopt.SAM,
    "guard": eqopt.SkipNonFinite,
}

USE_THE_LOSS = {"backtrack", "sam", "scale"}
# What may not lie anywhere within each wrapper. Every other stack must work.
REFUSED = {
    "accumulate": USE_THE_LOSS,
    "backtrack": {"accumulate", "average", "lookahead"},
    "cautious": WRAPPERS.keys() - {"cautious"},
    "clip": USE_THE_LOSS,
    "groups": USE_THE_LOSS | {"accumulate", "guard"},
    "guard": USE_THE_LOSS,
    "sam": {"backtrack"},
    "scale": {"scale"},
    "trace": USE_THE_LOSS | {"guard"},
}


def stack(names, opt):
    """Outermost first."""
    for name in reversed(names):
        opt = WRAPPERS[name](opt)
    return opt


def is_refused(names):
    return any(inner in REFUSED.get(x, ()) for x, inner in itertools.combinations(names, 2))


@pytest.mark.parametrize("depth", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_just_these_stacks_are_refused_and_with_a_mend(depth):
    rule = SGD(0.1)
    for names in itertools.product(WRAPPERS, repeat=depth):
        if is_refused(names):
            with pytest.raises(TypeError, match=r"cannot go inside .*: .*\. |directly around"):
                stack(names, rule)
        else:
            stack(names, rule)


def sample(size):
    """Stacks that must work, two or three deep, and by turns in float32 and bfloat16."""
    rng, found = np.random.default_rng(0), {}
    while len(found) < size:
        names = tuple(rng.choice(list(WRAPPERS), rng.integers(2, 4)).tolist())
        if not is_refused(names):
            found.setdefault(names, (jnp.float32, jnp.bfloat16)[len(found) % 2])
    return [
        pytest.param(*x, id="-".join(x[0]), marks=() if i < 10 else pytest.mark.slow)
        for i, x in enumerate(found.items())
    ]


@pytest.mark.parametrize(("names", "dtype"), sample(60))
def test_the_other_stacks_work(names, dtype):
    template = stack(names, eqopt.AdamW(0.02))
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


@pytest.mark.parametrize("outer", ["clip", "accumulate", "groups", "guard"])
def test_lbfgs_stands_alone(outer):
    with pytest.raises(TypeError, match="LBFGS cannot go inside"):
        stack([outer], eqopt.LBFGS())
