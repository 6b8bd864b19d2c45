"""A user's script, which `make lint` gives to pyright. An unneeded ignore is an error there."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from typing import assert_type

import equinox as eqx
import jax

import eqopt


def train(model: eqx.nn.MLP, grads: eqx.nn.MLP) -> None:
    opt = eqopt.AdamW(eqopt.schedules.WarmupCosine(1e-3, 10, 100), b1=0.9).init(model)
    assert_type(opt, eqopt.AdamW)
    assert_type(opt.step(grads, model), tuple[eqx.nn.MLP, eqopt.AdamW])
    assert_type(opt.replace(learning_rate=0.1), eqopt.AdamW)
    assert_type(opt.b1, jax.Array)

    wrapped = eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(1), eqopt.SGD(0.1)), 4).init(
        model
    )
    new_model, wrapped, _ = wrapped.descend(lambda m: m.layers[0].weight.sum(), model)
    assert_type(new_model, eqx.nn.MLP)
    assert_type(wrapped, eqopt.MultiSteps[eqopt.Chain[eqopt.SGD]])
    assert_type(eqopt.load("run", (model, opt)), tuple[eqx.nn.MLP, eqopt.AdamW])

    eqopt.AdamW(1e-3, weight_decya=0.1)  # pyright: ignore[reportCallIssue]
    eqopt.AdamW("fast")  # pyright: ignore[reportArgumentType]
