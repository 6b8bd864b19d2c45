"""Find each parameter's role and axes from the jaxpr of a function that uses it.

This is an abstract interpreter. It runs no arithmetic, and follows only which arrays are made of
parameters and what their axes stand for. The files come into play in this order.

| File | Job |
|---|---|
| `graph.py` | Inlines calls, loops and branches, which leaves one flat list of steps |
| `lookahead.py` | Searches that list backwards, to find what later happens to each array |
| `interpreter.py` | Goes through it forwards, and applies a rule from `rules/` to each step |
| `values.py`, `spans.py` | Hold what the rules know about an array, and about its axes |
| `evidence.py` | Records each use of a parameter, such as a product with the data |
| `dimensions.py` | Sorts the model's dimensions into widths, experts and so on |
| `meanings.py` | Turns one use into a role and axes |
| `readings.py` | Combines the uses of a parameter, or leaves it undeclared if they disagree |
| `ensembles.py` | Looks for an ensemble's axis. If there is one, the graph is read again |

Three words recur. A *weight* is a parameter, or an array that is computed from parameters without
the batch, such as `W.T` or `W + B @ A`. *Data* is the batch and everything that is computed from
it. A weight *meets* the data at the step that combines the two, and that step shows its role.
"""

import contextlib
import gc
from collections.abc import Iterator

import jax
from jax.extend.core import ClosedJaxpr

from ..._math import show
from ..layout import Layout
from ..paths import Flat
from .ensembles import stacked_parameters
from .graph import Graph
from .interpreter import interpret
from .lookahead import Lookahead
from .readings import Reading, readings_from, without_gradient

__all__ = ["Reading", "read_trace"]


def read_trace(function: object, model: Flat, layout: Layout) -> dict[str, Reading]:
    """What `function(model)` shows about each parameter. Unexplained parameters are left out."""
    if not callable(function):
        raise TypeError(
            "trace must be a function of the model, as in trace=lambda m: loss_fn(m, batch), "
            f"not {show(function)}."
        )
    # Other leaves keep their values, so that the function may branch on them. Abstract ones have
    # no values, and are traced too.
    parameters = layout.pick(layout.read(model))
    abstract = {site.path: x for site, x in model if isinstance(x, jax.ShapeDtypeStruct)}

    def results(arrays: list[jax.Array], others: dict[str, jax.Array]) -> list[jax.Array]:
        named = dict(zip(parameters, arrays, strict=True))
        rebuilt = Flat(model.rebuild(others)) if others else model
        returned = function(layout.write(rebuilt, named))
        return [x for x in jax.tree.leaves(returned) if isinstance(x, jax.Array)]

    try:
        jaxpr = jax.make_jaxpr(results)(list(parameters.values()), abstract)
    except Exception as error:
        error.add_note(
            "init was tracing the function that it was given as trace=, on the model, which is a "
            f"{type(model.tree).__name__}."
        )
        raise
    with _garbage_collection_paused():
        return _read_jaxpr(jaxpr, list(parameters))


def _read_jaxpr(jaxpr: ClosedJaxpr, names: list[str]) -> dict[str, Reading]:
    """`names` are those of the parameters, which are the jaxpr's first inputs."""
    graph = Graph(jaxpr)
    nodes = dict(zip(names, graph.inputs, strict=False))
    lookahead = Lookahead(graph, nodes.values())
    if nodes and lookahead.is_read.isdisjoint(nodes.values()):
        raise ValueError(
            "The function that was given as trace= returns nothing that depends on its argument. "
            "It must use the model that it is given, and return the output or the loss, as in "
            "trace=lambda m: loss_fn(m, batch)."
        )
    evidence = interpret(graph, lookahead, nodes)
    readings = readings_from(evidence)
    if stacked := stacked_parameters(graph, lookahead, evidence, readings):
        readings = readings_from(interpret(graph, lookahead, nodes, stacked))
    for name, node in nodes.items():
        if node in lookahead.is_read and node not in lookahead.has_gradient:
            readings[name] = without_gradient(node.shape)
    return readings


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Reading a jaxpr makes many small objects, which all live until it is done.

    They would set off collections of the whole heap, which find nothing and cost as much time as
    the rest of the work.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
