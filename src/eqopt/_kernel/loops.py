"""Find the results that one pass over memory can make together, and whether that pays."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from .._math.control import LANDMARK
from .._math.numerics import LARGEST_SMALL
from . import program
from .graph import Graph, Node, Step
from .operations import WIDTHS, block_size
from .program import Program, Source, assemble
from .thresholds import is_worth_a_call

_MOST_SLOTS = 256
_STACK, _UNSTACK, _QUANTIZED = (LANDMARK + name for name in ("stacked", "unstacked", "quantized"))
_STORED = {"while", "cond", "jit", _STACK, _UNSTACK, _QUANTIZED}
_STORED |= {LANDMARK + "dequantized", LANDMARK + "in_turn"}


class Stream(NamedTuple):
    """Where the values of `node` lie in memory: in itself, in its rows, or in codes and scales."""

    node: Node
    buffers: Sequence[Node]
    via: Step | None = None

    @property
    def block(self) -> int | None:
        return self.via and block_size(self.via.equation)

    @property
    def has_rows(self) -> bool:
        return self.via is not None and self.via.name in (_STACK, _UNSTACK)


@dataclasses.dataclass(eq=False)
class Loop:
    program: Program
    reads: list[Stream]
    writes: list[Stream]
    scalars: list[Node]
    overwrites: dict[Node, Node]  # a buffer that is written, and the one that it may replace

    def __post_init__(self) -> None:
        streams = self.reads + self.writes
        self.rows = max(len(x.buffers) if x.has_rows else 1 for x in streams)
        self.size = self.writes[0].node.aval.size // self.rows  # of a row
        self.block = max(x.block or 16 for x in streams)


def batches(graph: Graph, heirs: dict[Node, Node]) -> list[list[Loop]]:
    """The loops that beat XLA, in lists that share a program and do not wait for one another.

    `heirs` maps an output to the input whose memory it should take.
    """
    found, made = [], set()
    for _, writes in sorted(_writes_by_stage(graph).items()):
        alike = collections.defaultdict(list)
        for group in _sharing_inputs(writes, made):
            if loop := _loop(*group, heirs):
                # Large arrays go one by one, so that each gradient can be freed at once.
                alike[loop.program if loop.size <= LARGEST_SMALL else loop].append(loop)
        for loops in filter(_pays, alike.values()):
            found.append(loops)
            made.update(x.node for loop in loops for x in loop.writes if x.via is None)
    return found


def _pays(loops: list[Loop]) -> bool:
    """XLA makes a loop for each result, so a single one is as well off there."""
    results = sum(loop.rows * len(loop.writes) for loop in loops)
    return results > 1 and is_worth_a_call(x.size for x in loops for _ in range(x.rows))


def _expression_of(node: Node) -> object:
    return node.step and node.step.expression


def _writes_by_stage(graph: Graph) -> dict[int, list[Stream]]:
    """What must reach memory in any case. A stage waits only for the stages before it."""
    writes = {x: Stream(x, [x]) for x in graph.outputs}
    for step in graph.steps:
        if step.name == _UNSTACK or (step.name == _QUANTIZED and block_size(step.equation)):
            writes[step] = Stream(step.inputs[0], step.outputs, step)  # pyright: ignore
        elif step.name in ("while", _STACK):
            writes |= {x: Stream(x, [x]) for x in step.inputs}
    streams = [x for x in writes.values() if _expression_of(x.node) is not None]

    stages, waits = {}, {x.node for x in streams}
    for step in graph.steps:
        stage = max((stages.get(x.step, 0) for x in step.inputs), default=0)
        if not waits.isdisjoint(step.inputs):
            if step.expression is None:
                stage += 1
            else:
                waits.update(step.outputs)
        stages[step] = stage
    by_stage = collections.defaultdict(list)
    for x in sorted(streams, key=lambda x: x.node.step.number):  # pyright: ignore
        by_stage[stages[x.via] - 1 if x.via else stages[x.node.step]].append(x)
    return by_stage


def _sharing_inputs(writes: list[Stream], made: set[Node]) -> list[tuple[list[Stream], list[Step]]]:
    """Group the writes that have an array in common, each with the steps that it takes."""
    owners: dict[Node, int] = {}
    groups: dict[int, tuple[list[Stream], list[Step], list[Node]]] = {}
    for number, write in enumerate(writes):
        group = groups[number] = [write], [], []
        pending = [write.node]
        while pending:
            node = pending.pop()
            if (owner := owners.get(node)) is None:
                owners[node] = number
                group[2].append(node)
                if (step := node.step) and step.expression is not None and node not in made:
                    group[1].append(step)
                    pending += [x for x in step.inputs if not x.is_scalar]
            elif owner != number:
                other = groups.pop(owner)
                owners |= dict.fromkeys(other[2], number)
                for own, others in zip(group, other, strict=True):
                    own[:0] = others  # pyright: ignore
    return [(writes, steps) for writes, steps, _ in groups.values()]


def _loop(writes: list[Stream], steps: list[Step], heirs: dict[Node, Node]) -> Loop | None:
    steps.sort(key=lambda step: step.number)
    names = {step.outputs[0]: ("step", i) for i, step in enumerate(steps)}
    arrays, scalars = [], []
    for node in (*(x for step in steps for x in step.inputs), *(x.node for x in writes)):
        if node not in names:
            kind, own = ("scalar", scalars) if node.is_scalar else ("array", arrays)
            names[node] = kind, len(own)
            own.append(node)
    # What XLA would compute on the fly would have to be stored for the kernel.
    if any(x.step and x.step.expression is None and x.step.name not in _STORED for x in arrays):
        return None
    reads = list(map(_read, arrays))
    streams = reads + writes
    if (
        any(x.node.aval.dtype == bool for x in streams)
        or len({x.block for x in streams} - {None}) > 1
    ):
        return None
    if any(x.block for x in streams) and any(x.has_rows for x in streams):
        return None

    by_buffers = {tuple(x.buffers): i for i, x in enumerate(reads)}
    replaced = [by_buffers.pop(tuple(map(heirs.get, x.buffers)), None) for x in writes]  # pyright: ignore
    assembled = assemble(
        Source(
            tuple(_kind(x, program.READ_32) for x in reads),
            len(scalars),
            tuple((x.expression, tuple(map(names.__getitem__, x.inputs))) for x in steps),  # pyright: ignore
            tuple(
                (_kind(x, program.WRITE_32), names[x.node], i)
                for x, i in zip(writes, replaced, strict=True)
            ),
        )
    )
    heirs = {
        y: heirs[y]
        for x, i in zip(writes, replaced, strict=True)
        if i is not None
        for y in x.buffers
    }
    return (
        Loop(assembled, reads, writes, scalars, heirs) if assembled.slots <= _MOST_SLOTS else None
    )


def _read(node: Node) -> Stream:
    if (step := node.step) and (step.name == _STACK or block_size(step.equation)):
        return Stream(node, step.inputs, step)
    return Stream(node, [node])


def _kind(stream: Stream, widest: int) -> int:
    return widest + (2 if stream.block else WIDTHS[stream.node.aval.dtype.name] == 2)
