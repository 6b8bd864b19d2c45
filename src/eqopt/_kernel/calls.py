"""Evaluate a graph, with calls of the kernel in place of the loops that it takes over."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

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
_SCALARS, _CONSTANTS = 0, 1  # the positions of the two arguments that every call starts with


class CallPlan:
    """How to run a closed jaxpr whose outputs are the new values of its last inputs."""

    def __init__(self, closed: Any):
        graph = self._graph = Graph(closed)
        # For each output, the input whose memory it should take.
        replaces = dict(zip(reversed(graph.outputs), reversed(graph.inputs), strict=False))
        self._bodies: dict[Step, CallPlan] = {}  # of the loops in which the kernel has work
        for step in reversed(graph.steps):
            if step.name == "while" and _has_one_condition(step):
                pairs = zip(reversed(step.inputs), reversed(step.outputs), strict=False)
                replaces |= {start: replaces[end] for start, end in pairs if end in replaces}
                if body := CallPlan(step.equation.params["body_jaxpr"]):
                    self._bodies[step] = body

        self._makers: dict[Node, _Batch] = {}  # for each array that the kernel computes
        earlier: list[Node] = []
        for loops in batches(graph, replaces):
            batch = _Batch(loops, earlier[-1:])
            self._makers |= dict.fromkeys(batch.outputs, batch)
            earlier += batch.gradients

    def __bool__(self) -> bool:
        return bool(self._makers or self._bodies)

    def fused_outputs(self) -> list[bool]:
        """For each output, whether the kernel helps to compute it."""
        fused = set(self._makers)
        for step in self._graph.steps:
            if step in self._bodies:
                flags = self._bodies[step].fused_outputs()
                fused.update(x for x, flag in zip(step.outputs, flags, strict=True) if flag)
            elif step.expression is not None and not fused.isdisjoint(step.inputs):
                fused.update(step.outputs)
        return [x in fused for x in self._graph.outputs]

    def run(self, kernel: Kernel, arguments: Sequence[Any], kept: Collection[int] = ()) -> list:
        """The outputs. `kept` has the positions of the arguments that are not donated."""
        graph = self._graph
        values = dict(zip(graph.inputs, arguments, strict=True))
        kept_nodes = {graph.inputs[i] for i in kept}

        @functools.cache
        def packed(scalars: tuple[Node, ...]) -> Array:
            return jnp.stack([_as_lane(values[x], x) for x in scalars])

        # Work back from the outputs, so that nothing is computed that the kernel has taken over.
        pending = graph.outputs[::-1]
        while pending:
            node = pending[-1]
            maker = self._makers.get(node, node.step)
            if node in values:
                pending.pop()
            elif maker is None:
                values[node] = node.constant
            elif missing := [x for x in reversed(maker.inputs) if x not in values]:
                pending += missing
            elif isinstance(maker, _Batch):
                values |= maker.run(kernel, values, packed, kept_nodes)
            else:
                results = self._by_xla(kernel, maker, [values[x] for x in maker.inputs])
                values |= zip(maker.outputs, results, strict=True)
        return [values[x] for x in graph.outputs]

    def _by_xla(self, kernel: Kernel, step: Step, inputs: list) -> Sequence[Any]:
        primitive, params = step.equation.primitive, step.equation.params
        if body := self._bodies.get(step):
            test, test_end = params["cond_jaxpr"], params["cond_nconsts"]
            body_end = test_end + params["body_nconsts"]
            test_constants, body_constants = inputs[:test_end], inputs[test_end:body_end]
            return lax.while_loop(
                lambda carry: eval_jaxpr(test.jaxpr, test.consts, *test_constants, *carry)[0],
                lambda carry: body.run(kernel, body_constants + carry),
                inputs[body_end:],
            )
        with step.equation.ctx.manager:
            results = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]


class _Job(NamedTuple):
    """One row of a loop."""

    loop: Loop
    row: int


class _Batch:
    """Loops that share one program. A call of the kernel takes many of their jobs."""

    def __init__(self, loops: list[Loop], earlier: list[Node]):
        """`earlier` holds a gradient of the batch before, which this batch waits for."""
        self._loops, self._earlier = loops, earlier
        reads = collections.Counter(x for loop in loops for s in loop.reads for x in s.buffers)
        pairs = (pair for loop in loops for pair in loop.overwrites.items())
        self._overwrites = {new: old for new, old in pairs if reads[old] == 1}
        self.outputs = [x for loop in loops for s in loop.writes for x in s.buffers]
        self.inputs = [*reads, *earlier, *_scalars(loops)]
        overwritten = set(self._overwrites.values())
        self.gradients = [x for x in reads if x.step is None and x not in overwritten]

    def run(
        self, kernel: Kernel, values: dict, packed: Callable[[tuple], Array], kept: set[Node]
    ) -> dict[Node, Array]:
        # Overwriting what the caller keeps would make XLA copy it first.
        targets = {new: old for new, old in self._overwrites.items() if old not in kept}
        jobs = [_Job(loop, row) for loop in self._loops for row in range(loop.rows)]
        made: dict[Node, Array] = {}
        count = math.ceil(len(jobs) / _MOST_JOBS)
        for i in range(count):
            own = jobs[len(jobs) * i // count : len(jobs) * (i + 1) // count]
            # The rows of one packed buffer may span calls. Each continues from the one before.
            begun = {targets.get(new, new): x for new, x in made.items()}
            current = collections.ChainMap(begun, values)
            made |= _Call(own).run(kernel, current, packed, targets, self._earlier)
        return made


class _Call:
    """One call of the kernel, with the table of numbers that describes it to kernel.cc."""

    def __init__(self, jobs: list[_Job]):
        self._program = jobs[0].loop.program
        # The position of each scalar in the first argument, of each argument, and of each result.
        self._scalars = {x: i for i, x in enumerate(_scalars([job.loop for job in jobs]))}
        self._arguments: dict[Any, int] = {"scalars": _SCALARS, "constants": _CONSTANTS}
        self._results: dict[Node, int] = {}
        self._jobs_table = [number for job in jobs for number in self._described(job)]

    def run(
        self,
        kernel: Kernel,
        values: Mapping[Node, Any],
        packed: Callable[[tuple], Array],
        targets: dict[Node, Node],
        earlier: list[Node],
    ) -> dict[Node, Array]:
        """The results. Each overwrites the buffer that `targets` gives for it, if there is one."""
        arguments, aliases = self._arguments, {}
        for new, position in self._results.items():
            old = targets.get(new, new)
            if old in values:
                aliases[arguments.setdefault(old, len(arguments))] = position
        # By waiting for the gradient of the layer before, the call comes after the last use of its
        # weights in the backward pass. Otherwise XLA would copy those weights.
        for x in earlier:
            arguments.setdefault(x, len(arguments))

        program = self._program
        table = [len(program.kinds), program.slots, *program.kinds]
        for name, *slots in program.code:
            table += [kernel.opcodes[name], *slots]
        table += [position in aliases for position in range(len(arguments))]
        table += self._jobs_table

        constants = np.frombuffer(b"".join(program.constants) or bytes(4), np.int32)
        scalars = packed(tuple(self._scalars)) if self._scalars else constants  # any placeholder
        operands = [scalars, constants, *(values[x] for x in list(arguments)[2:])]
        types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in self._results]
        call = jax.ffi.ffi_call(kernel.target, types, input_output_aliases=aliases)
        results = call(*operands, table=np.array(table, np.int64))
        return dict(zip(self._results, results, strict=True))

    def _described(self, job: _Job) -> list[int]:
        """A job's size and block size, and then a position and an offset for each of its slots."""
        loop = job.loop
        numbers = [loop.size, loop.block]
        for stream in loop.reads:
            numbers += _places(stream, job, self._arguments)
        for stream in loop.writes:
            numbers += _places(stream, job, self._results)
            if stream.via and stream.block:  # compressing takes a seed for its rounding
                numbers += [_SCALARS, self._scalars[stream.via.inputs[1]]]
        for x in loop.scalars:
            numbers += [_SCALARS, self._scalars[x]]
        for offset in range(len(self._program.constants)):
            numbers += [_CONSTANTS, offset]
        return numbers


def _places(stream: Stream, job: _Job, positions: dict[Any, int]) -> list[int]:
    """The position and the offset of each buffer of a stream. New buffers join `positions`."""
    if stream.has_rows:
        buffers, offset = stream.buffers[job.row : job.row + 1], 0
    else:
        buffers, offset = stream.buffers, job.row * job.loop.size
    numbers = []
    for buffer in buffers:
        numbers += [positions.setdefault(buffer, len(positions)), offset]
    return numbers


def _has_one_condition(loop: Step) -> bool:
    """Under `vmap` a loop has a condition for each member of the batch, and is left to XLA."""
    return loop.equation.params["cond_jaxpr"].out_avals[0].shape == ()


def _scalars(loops: list[Loop]) -> list[Node]:
    """The distinct scalars that these loops take, with the seeds for compressing their results."""
    found = []
    for loop in loops:
        found += loop.scalars
        found += [x.via.inputs[1] for x in loop.writes if x.via and x.block]
    return list(dict.fromkeys(found))


def _as_lane(x: Any, node: Node) -> Array:
    """A scalar as the kernel holds it: in the upper bits of an int32. True has all bits set."""
    x = jnp.asarray(x, node.aval.dtype).reshape(())
    if x.dtype == bool:
        return -x.astype(np.int32)
    bits = 8 * x.dtype.itemsize
    return lax.bitcast_convert_type(x, f"int{bits}").astype(np.int32) << (32 - bits)
