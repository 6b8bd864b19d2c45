"""Evaluate a graph, with calls of the kernel in place of the loops that it takes over."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import eval_jaxpr
from jaxtyping import Array

from .graph import Graph, Node, Step
from .library import Kernel
from .loops import Loop, Stream, batches

_MOST_JOBS = 64  # XLA's compile time grows with the square of a call's operands


class Schedule:
    """How to run a closed jaxpr whose outputs are the new values of its last inputs."""

    def __init__(self, closed: Any):
        graph = self._graph = Graph(closed)
        heirs = dict(zip(reversed(graph.outputs), reversed(graph.inputs), strict=False))
        self._bodies: dict[Step, Schedule] = {}
        for step in reversed(graph.steps):
            if step.name == "while" and _has_one_condition(step):
                pairs = zip(reversed(step.inputs), reversed(step.outputs), strict=False)
                heirs |= {start: heirs[end] for start, end in pairs if end in heirs}
                if body := Schedule(step.equation.params["body_jaxpr"]):
                    self._bodies[step] = body

        self._makers: dict[Node, _Batch] = {}
        earlier: list[Node] = []
        for loops in batches(graph, heirs):
            batch = _Batch(loops, earlier[-1:])
            self._makers |= dict.fromkeys(batch.outputs, batch)
            earlier += batch.gradients

    def __bool__(self) -> bool:
        return bool(self._makers or self._bodies)

    def fused_outputs(self) -> list[bool]:
        """For each output, whether the kernel has a part in it."""
        fused = set(self._makers)
        for step in self._graph.steps:
            if step in self._bodies:
                flags = self._bodies[step].fused_outputs()
                fused.update(x for x, flag in zip(step.outputs, flags, strict=True) if flag)
            elif step.expression is not None and not fused.isdisjoint(step.inputs):
                fused.update(step.outputs)
        return [x in fused for x in self._graph.outputs]

    def run(self, kernel: Kernel, arguments: Sequence[Any], kept: Collection[int] = ()) -> list:
        """`kept` are the positions of the arguments that the caller does not give up."""
        graph = self._graph
        values = dict(zip(graph.inputs, arguments, strict=True))
        untouchable = {graph.inputs[i] for i in kept}
        lanes = functools.cache(lambda nodes: jnp.stack([_as_lane(values[x], x) for x in nodes]))
        pending = graph.outputs[::-1]
        while pending:
            maker = self._makers.get(node := pending[-1], node.step)
            if node in values:
                pending.pop()
            elif maker is None:
                values[node] = node.constant
            elif missing := [x for x in reversed(maker.inputs) if x not in values]:
                pending += missing
            elif isinstance(maker, _Batch):
                values |= maker.run(kernel, values, lanes, untouchable)
            else:
                results = self._by_xla(kernel, maker, [values[x] for x in maker.inputs])
                values |= zip(maker.outputs, results, strict=True)
        return [values[x] for x in graph.outputs]

    def _by_xla(self, kernel: Kernel, step: Step, inputs: list) -> Sequence[Any]:
        primitive, params = step.equation.primitive, step.equation.params
        if body := self._bodies.get(step):
            test, first = params["cond_jaxpr"], params["cond_nconsts"]
            second = first + params["body_nconsts"]
            return lax.while_loop(
                lambda carry: eval_jaxpr(test.jaxpr, test.consts, *inputs[:first], *carry)[0],
                lambda carry: body.run(kernel, inputs[first:second] + carry),
                inputs[second:],
            )
        with step.equation.ctx.manager:
            results = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]


class _Batch:
    """Loops of one program. Each row of each is a job, and a call takes many jobs."""

    def __init__(self, loops: list[Loop], earlier: list[Node]):
        self._loops, self._earlier = loops, earlier
        reads = collections.Counter(x for loop in loops for s in loop.reads for x in s.buffers)
        pairs = (pair for loop in loops for pair in loop.overwrites.items())
        self._overwrites = {new: old for new, old in pairs if reads[old] == 1}
        self.outputs = [x for loop in loops for s in loop.writes for x in s.buffers]
        self.inputs = [*reads, *earlier, *{x: 0 for loop in loops for x in _scalars(loop)}]
        overwritten = set(self._overwrites.values())
        self.gradients = [x for x in reads if x.step is None and x not in overwritten]

    def run(self, kernel: Kernel, values: dict, lanes: Any, kept: set[Node]) -> dict[Node, Array]:
        # Overwriting what the caller keeps would make XLA copy it first.
        targets = {new: old for new, old in self._overwrites.items() if old not in kept}
        jobs = [(loop, row) for loop in self._loops for row in range(loop.rows)]
        made: dict[Node, Array] = {}
        count = -(-len(jobs) // _MOST_JOBS)
        for i in range(count):
            own = jobs[len(jobs) * i // count : len(jobs) * (i + 1) // count]
            # A later call takes up a pack where the one before left it.
            begun = {targets.get(new, new): x for new, x in made.items()}
            made |= self._call(kernel, own, collections.ChainMap(begun, values), lanes, targets)
        return made

    def _call(self, kernel: Kernel, jobs: list, values: Any, lanes: Any, targets: dict) -> dict:
        program = self._loops[0].program
        scalars = {x: 0 for loop, _ in jobs for x in _scalars(loop)}
        scalars = {x: i for i, x in enumerate(scalars)}
        # The first two arguments hold the scalars and the constants.
        arguments: dict[Any, int] = {"scalars": 0, "constants": 1}
        results: dict[Node, int] = {}

        def places(stream: Stream, side: dict, loop: Loop, row: int) -> list[int]:
            buffers = stream.buffers[row : row + 1] if stream.has_rows else stream.buffers
            offset = 0 if stream.has_rows else row * loop.size
            found = [n for x in buffers for n in (side.setdefault(x, len(side)), offset)]
            is_salted = side is results and stream.via and stream.block
            return found + ([0, scalars[stream.via.inputs[1]]] if is_salted else [])  # pyright: ignore

        table = []
        for loop, row in jobs:
            table += loop.size, loop.block
            table += (n for x in loop.reads for n in places(x, arguments, loop, row))
            table += (n for x in loop.writes for n in places(x, results, loop, row))
            table += (n for x in loop.scalars for n in (0, scalars[x]))
            table += (n for i in range(len(program.constants)) for n in (1, i))
        aliases = {
            arguments.setdefault(old, len(arguments)): i
            for new, i in results.items()
            if (old := targets.get(new, new)) in values
        }
        # Waiting for the gradient of the layer before, the call follows the last use of its
        # weights in the backward pass. Otherwise XLA would copy them.
        for x in self._earlier:
            arguments.setdefault(x, len(arguments))

        code = (n for name, *slots in program.code for n in (kernel.opcodes[name], *slots))
        flags = (i in aliases for i in range(len(arguments)))
        table = [len(program.kinds), program.slots, *program.kinds, *code, *flags, *table]
        constants = np.frombuffer(b"".join(program.constants) or bytes(4), np.int32)
        operands = [lanes(tuple(scalars)) if scalars else constants, constants]
        operands += [values[x] for x in list(arguments)[2:]]
        types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in results]
        call = jax.ffi.ffi_call(kernel.target, types, input_output_aliases=aliases)
        return dict(zip(results, call(*operands, table=np.array(table, np.int64)), strict=True))


def _has_one_condition(loop: Step) -> bool:
    """Under `vmap` a loop has a condition for each member of the batch, and is left to XLA."""
    return loop.equation.params["cond_jaxpr"].out_avals[0].shape == ()


def _scalars(loop: Loop) -> list[Node]:
    return loop.scalars + [x.via.inputs[1] for x in loop.writes if x.via and x.block]


def _as_lane(x: Any, node: Node) -> Array:
    """A scalar as the kernel holds it: in the upper of 32 bits, or in all of them for true."""
    x = jnp.asarray(x, node.aval.dtype).reshape(())
    if x.dtype == bool:
        return -x.astype(np.int32)
    bits = 8 * x.dtype.itemsize
    return lax.bitcast_convert_type(x, f"int{bits}").astype(np.int32) << (32 - bits)
