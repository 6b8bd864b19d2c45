"""Read what each parameter is from the jaxpr of a function that uses it.

| File | Job |
|---|---|
| `graph.py` | Inlines calls, loops and branches, which leaves one flat list of steps |
| `outlook.py` | Goes backwards, to find where each array is headed |
| `interpreter.py` | Goes forwards, and applies a rule of `rules/` to each step |
| `values.py`, `spans.py` | What the rules know of an array, and of its axes |
| `evidence.py` | What they note where a parameter meets the data |
| `meanings.py`, `verdict.py` | Turn those notes into a role and axes, if they agree |
"""

import jax

from ..._math import show
from ..layout import Layout
from ..paths import Flat
from .ensembles import stacked_parameters
from .graph import Graph
from .interpreter import interpret
from .outlook import Outlook
from .verdict import Reading, readings_from, unlearnt

__all__ = ["Reading", "read_trace"]


def read_trace(function: object, model: Flat, layout: Layout) -> dict[str, Reading]:
    """What `function(model)` shows of each parameter. Those that it cannot explain are left out."""
    if not callable(function):
        raise TypeError(
            "trace must be a function of the model, as in trace=lambda m: loss_fn(m, batch), "
            f"not {show(function)}."
        )
    # Other leaves stay as they are, so the function may branch on them, unless they are abstract.
    parameters = layout.pick(layout.read(model))
    abstract = {site.path: x for site, x in model if isinstance(x, jax.ShapeDtypeStruct)}

    def results(arrays: list[jax.Array], others: dict[str, jax.Array]) -> list[jax.Array]:
        named = dict(zip(parameters, arrays, strict=True))
        returned = function(layout.write(Flat(model.rebuild(others)) if others else model, named))
        return [x for x in jax.tree.leaves(returned) if isinstance(x, jax.Array)]

    try:
        jaxpr = jax.make_jaxpr(results)(list(parameters.values()), abstract)
    except Exception as error:
        error.add_note("init was tracing the function that it was given as trace=.")
        raise

    graph = Graph(jaxpr)
    nodes = dict(zip(parameters, graph.inputs, strict=False))
    outlook = Outlook(graph, nodes.values())
    if nodes and outlook.is_read.isdisjoint(nodes.values()):
        raise ValueError(
            "The function that was given as trace= returns nothing that depends on its argument. "
            "It must use the model that it is given, and return the output or the loss, as in "
            "trace=lambda m: loss_fn(m, batch)."
        )
    evidence = interpret(graph, outlook, nodes)
    readings = readings_from(evidence)
    if stacked := stacked_parameters(graph, outlook, evidence, readings):
        # Its scalars have passed for vectors, and its vectors for matrices.
        readings = readings_from(interpret(graph, outlook, nodes, stacked))
    for name, node in nodes.items():
        if node in outlook.is_read and node not in outlook.has_gradient:
            readings[name] = unlearnt(node.shape)
    return readings
