"""What `init` made of a model, as `summary()` prints it."""

import re

import equinox as eqx

import eqopt


def readings(model, **options):
    """By name: the role with the axes, and their source."""
    template, storage = eqopt.SGD(0.1), eqopt.Storage(fuse=False)
    summaries = []
    eqx.filter_eval_shape(
        lambda model: summaries.append(
            template.init(model, storage=storage, **options).summary(fold=False)
        ),
        model,
    )
    rows = [re.split(r" {2,}", line) for line in summaries[0].splitlines()]
    assert rows[0][:5] == ["name", "shape", "role", "axes", "source"]
    return {row[0]: (f"{row[2]} {row[3]}", row[4]) for row in rows[1:] if len(row) > 4}


def roles_and_axes(model, **options):
    return {name: text for name, (text, _) in readings(model, **options).items()}
