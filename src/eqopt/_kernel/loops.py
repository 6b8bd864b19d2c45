"""Find the results that one pass over memory can make together, and whether that pays."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._math.control import LANDMARK
from .._math.numerics import LARGEST_SMALL
from . import program
from .graph import Graph, Node, Step
from .operations import BLOCKS, WIDTHS, block_size
from .program import Operand, Program, Source, Write, assemble
from .thresholds import is_worth_a_call

_MOST_SLOTS = 256  # as in kernel.cc
_STACK, _UNSTACK, _QUANTIZED = (LANDMARK + name for name in ("stacked", "unstacked", "quantized"))
# The steps whose results XLA writes to memory in any case.
_STORED = {"while", "cond", "jit", _STACK, _UNSTACK, _QUANTIZED}
_STORED |= {LANDMARK + "dequantized", LANDMARK + "in_turn"}

# By the number of bytes in an entry.
_READ_KINDS = {4: program.READ_32, 2: program.READ_16, 1: program.READ_CODES}
_WRITE_KINDS = {4: program.WRITE_32, 2: program.WRITE_16, 1: program.WRITE_CODES}


class Stream(NamedTuple):
    """An array that a loop reads or writes.

    Attributes:
        node: The array.
        buffers: Where its values are in memory: in itself, in its rows, or in codes and scales.
        via: The step that converts between the array and those buffers, which the kernel takes on.
    """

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
    """One pass over memory: a program, and the arrays that it runs on."""

    program: Program
    reads: list[Stream]
    writes: list[Stream]
    scalars: list[Node]
    overwrites: dict[Node, Node]  # a buffer that is written, and the one that it may replace

    def __post_init__(self) -> None:
        streams = self.reads + self.writes
        self.rows = max(len(x.buffers) if x.has_rows else 1 for x in streams)
        self.size = self.writes[0].node.aval.size // self.rows  # of a row
        self.block = max(x.block or BLOCKS.start for x in streams)


class _Group(NamedTuple):
    """Writes that have an array in common, with the steps and the arrays behind them."""

    writes: list[Stream]
    steps: list[Step]
    nodes: list[Node]


def batches(graph: Graph, replaces: dict[Node, Node]) -> list[list[Loop]]:
    """The loops that beat XLA, in lists that share a program and do not wait for one another.

    `replaces` maps an output to the input whose memory it should take.
    """
    found, made = [], set()
    for _, writes in sorted(_writes_by_stage(graph).items()):
        alike = collections.defaultdict(list)
        for group in _sharing_inputs(writes, made):
            if loop := _loop(group, replaces):
                # Large arrays go one by one, so that each gradient can be freed at once.
                alike[loop.program if loop.size <= LARGEST_SMALL else loop].append(loop)
        for loops in filter(_pays, alike.values()):
            found.append(loops)
            made.update(x.node for loop in loops for x in loop.writes if x.via is None)
    return found


def _pays(loops: list[Loop]) -> bool:
    """XLA makes a loop for each result, so the kernel gains nothing on a single result."""
    results = sum(loop.rows * len(loop.writes) for loop in loops)
    return results > 1 and is_worth_a_call(x.size for x in loops for _ in range(x.rows))


def _is_computable(node: Node) -> bool:
    """Whether the kernel can run the step that makes this array."""
    return node.step is not None and node.step.expression is not None


def _writes_by_stage(graph: Graph) -> dict[int, list[Stream]]:
    """The arrays that must reach memory in any case. A stage waits only for earlier stages."""
    writes: dict[Node | Step, Any] = {x: Stream(x, [x]) for x in graph.outputs}
    for step in graph.steps:
        if step.name == _UNSTACK or (step.name == _QUANTIZED and block_size(step.equation)):
            writes[step] = Stream(step.inputs[0], step.outputs, step)
        elif step.name in ("while", _STACK):
            writes |= {x: Stream(x, [x]) for x in step.inputs}
    streams = [x for x in writes.values() if _is_computable(x.node)]

    # A new stage begins wherever XLA runs a step on something that the kernel has to make first.
    stages, from_kernel = {}, {x.node for x in streams}
    for step in graph.steps:
        stage = max((stages.get(x.step, 0) for x in step.inputs), default=0)
        if not from_kernel.isdisjoint(step.inputs):
            if step.expression is None:
                stage += 1
            else:
                from_kernel.update(step.outputs)
        stages[step] = stage

    by_stage = collections.defaultdict(list)
    for stream in sorted(streams, key=lambda x: x.node.step.number):
        stage = stages[stream.via] - 1 if stream.via else stages[stream.node.step]
        by_stage[stage].append(stream)
    return by_stage


def _sharing_inputs(writes: list[Stream], made: set[Node]) -> list[_Group]:
    """Group the writes that have an array in common. Earlier loops have computed `made`."""
    owners: dict[Node, int] = {}
    groups: dict[int, _Group] = {}
    for number, write in enumerate(writes):
        group = groups[number] = _Group([write], [], [])
        pending = [write.node]
        while pending:
            node = pending.pop()
            if node not in owners:
                owners[node] = number
                group.nodes.append(node)
                if node.step and _is_computable(node) and node not in made:
                    group.steps.append(node.step)
                    pending += [x for x in node.step.inputs if not x.is_scalar]
            elif owners[node] != number:
                earlier = groups.pop(owners[node])
                owners |= dict.fromkeys(earlier.nodes, number)
                group.writes[:0] = earlier.writes
                group.steps.extend(earlier.steps)
                group.nodes.extend(earlier.nodes)
    return list(groups.values())


def _loop(group: _Group, replaces: dict[Node, Node]) -> Loop | None:
    """The loop that computes a group, or `None` if the group is better left to XLA."""
    writes = group.writes
    steps: list[Any] = sorted(group.steps, key=lambda step: step.number)
    operands: dict[Node, Operand] = {step.outputs[0]: ("step", i) for i, step in enumerate(steps)}
    arrays, scalars = [], []
    for node in (*(x for step in steps for x in step.inputs), *(x.node for x in writes)):
        if node not in operands:
            kind, own = ("scalar", scalars) if node.is_scalar else ("array", arrays)
            operands[node] = kind, len(own)
            own.append(node)
    # What XLA would compute on the fly would have to be stored for the kernel.
    if any(x.step and not _is_computable(x) and x.step.name not in _STORED for x in arrays):
        return None
    reads = list(map(_read, arrays))
    if not _can_share_a_loop(reads + writes):
        return None

    read_numbers: dict[tuple, int] = {tuple(x.buffers): i for i, x in enumerate(reads)}
    results, overwrites = [], {}
    for write in writes:
        overwritten = read_numbers.pop(tuple(map(replaces.get, write.buffers)), None)
        results.append(Write(_kind(write, _WRITE_KINDS), operands[write.node], overwritten))
        if overwritten is not None:
            overwrites |= {buffer: replaces[buffer] for buffer in write.buffers}
    source = Source(
        reads=tuple(_kind(x, _READ_KINDS) for x in reads),
        scalars=len(scalars),
        steps=tuple((step.expression, tuple(operands[x] for x in step.inputs)) for step in steps),
        writes=tuple(results),
    )
    assembled = assemble(source)
    if assembled.slots > _MOST_SLOTS:
        return None
    return Loop(assembled, reads, writes, scalars, overwrites)


def _can_share_a_loop(streams: list[Stream]) -> bool:
    """The kernel streams no booleans, takes one block size, and cannot mix blocks with rows."""
    blocks = {x.block for x in streams} - {None}
    if len(blocks) > 1 or any(x.node.aval.dtype == bool for x in streams):
        return False
    return not (blocks and any(x.has_rows for x in streams))


def _read(node: Node) -> Stream:
    if (step := node.step) and (step.name == _STACK or block_size(step.equation)):
        return Stream(node, step.inputs, step)
    return Stream(node, [node])


def _kind(stream: Stream, kinds_by_width: dict[int, int]) -> int:
    width = 1 if stream.block else WIDTHS[stream.node.aval.dtype.name]
    return kinds_by_width[width]
