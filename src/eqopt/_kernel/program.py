"""Assemble a loop's expressions into instructions for a machine with one accumulator."""

import collections
import functools
from typing import NamedTuple, TypeAlias

from .operations import Expression

# The kinds of stream, as kernel.cc numbers them.
SCALAR, READ_32, READ_16, READ_CODES, WRITE_32, WRITE_16, WRITE_CODES = range(7)
_NOWHERE = -1

# An instruction expects its first operand in the accumulator. These are the instructions to use
# if the accumulator holds its second operand, or its third.
_SWAPPED = {name: (name,) for name in ("add", "mul", "max", "min", "eq", "ne", "and", "or", "xor")}
_SWAPPED |= {"lt": ("gt",), "gt": ("lt",), "le": ("ge",), "ge": ("le",), "sub": ("sub_from",)}
_SWAPPED |= {"div": ("div_into",), "select": ("kept_unless", "kept_if")}

Operand: TypeAlias = tuple[str, int]
"""`"array"`, `"scalar"`, `"step"` or `"result"`, and its number among those."""

Value: TypeAlias = Operand | bytes | int
"""An input or a result, the bits of a constant, or the number of the line that computes it."""

Line: TypeAlias = tuple[str, tuple[Value, ...]]
"""An instruction's name and its operands."""


class Write(NamedTuple):
    kind: int
    value: Operand
    overwrites: int | None  # the number of the array whose memory it takes


class Source(NamedTuple):
    """A loop without its arrays, so that parameters that look alike share one program."""

    reads: tuple[int, ...]  # the kind of each array
    scalars: int
    steps: tuple[tuple[Expression, tuple[Operand, ...]], ...]
    writes: tuple[Write, ...]


class Instruction(NamedTuple):
    """First store the accumulator in one slot and load it from another, then compute."""

    name: str
    store: int
    load: int = _NOWHERE
    a: int = 0
    b: int = 0


class Program(NamedTuple):
    """Its slots are, in order: arrays read, arrays written, scalars, constants and temporaries."""

    kinds: tuple[int, ...]
    slots: int
    code: tuple[Instruction, ...]
    constants: tuple[bytes, ...]


@functools.lru_cache(maxsize=256)
def assemble(source: Source) -> Program:
    return _Assembler(source).program()


class _Assembler:
    """Gives each value a slot, and keeps the latest one in the accumulator where it can."""

    def __init__(self, source: Source):
        self._source = source
        lines, results = _lines(source)
        self._lines = _with_products_folded(lines, results)
        self._unwritten = dict(enumerate(results))  # the line of each result that has no slot yet

        self._uses: dict[Value, list[int]] = collections.defaultdict(list)
        for number, (_, operands) in self._lines.items():
            for x in operands:
                self._uses[x].append(number)
        self._constants = tuple(x for x in self._uses if isinstance(x, bytes))

        streams: list[Value] = [("array", i) for i in range(len(source.reads))]
        streams += [("result", i) for i in range(len(results))]
        streams += [("scalar", i) for i in range(source.scalars)]
        streams += self._constants
        self._slot_of = {x: slot for slot, x in enumerate(streams)}
        self._first_temporary = self._slot_count = len(streams)
        self._free: list[int] = []

    def program(self) -> Program:
        code, numbers = [], list(self._lines)
        latest, store = None, _NOWHERE  # each instruction stores the result of the one before
        for number, following in zip(numbers, [*numbers[1:], None], strict=True):
            code.append(self._instruction(number, latest, store))
            self._free_operands(number)
            self._place(number, following)
            latest, store = number, self._slot_of.get(number, _NOWHERE)
        for i, number in self._unwritten.items():
            code.append(Instruction("copy", store, self._slot_of[number]))
            store = self._slot_of["result", i]
        code.append(Instruction("stop", store))

        source = self._source
        kinds = (*source.reads, *(write.kind for write in source.writes))
        kinds += (SCALAR,) * (source.scalars + len(self._constants))
        return Program(kinds, self._slot_count, tuple(code), self._constants)

    def _instruction(self, number: int, latest: int | None, store: int) -> Instruction:
        name, operands = self._lines[number]
        load = _NOWHERE
        position = _position(latest, self._lines[number])
        if position is None:
            # Prefer to load an array, since the kernel reads a scalar operand only once.
            position = 1 if _is_scalar(operands[0]) and name in _SWAPPED else 0
            load = self._slot_of[operands[position]]
        if position:
            name = _SWAPPED[name][position - 1]
        others = [self._slot_of[x] for i, x in enumerate(operands) if i != position]
        return Instruction(name, store, load, *others)

    def _free_operands(self, number: int) -> None:
        """Free the temporaries that this line is the last to read."""
        _, operands = self._lines[number]
        waiting = self._unwritten.values()
        done = {x for x in operands if self._uses[x][-1] == number and x not in waiting}
        slots = (self._slot_of.get(x, _NOWHERE) for x in done)
        self._free += sorted(slot for slot in slots if slot >= self._first_temporary)

    def _place(self, number: int, following: int | None) -> None:
        """Give a line's value a slot, unless only the next line needs it, in the accumulator."""
        for i, line in self._unwritten.items():
            # A result must wait until the array that it overwrites has been read for the last time.
            overwritten = self._source.writes[i].overwrites
            reads = [] if overwritten is None else self._uses["array", overwritten]
            if line == number and max(reads, default=0) <= number:
                self._slot_of[number] = self._slot_of["result", i]
                del self._unwritten[i]
                return
        is_result = number in self._unwritten.values()
        uses = self._uses[number]
        is_for_next_only = uses == [following] and not is_result
        if is_for_next_only and _position(number, self._lines[uses[0]]) is not None:
            return
        if self._free:
            self._slot_of[number] = self._free.pop()
        else:
            self._slot_of[number] = self._slot_count
            self._slot_count += 1


def _is_scalar(x: Value) -> bool:
    return isinstance(x, bytes) or (isinstance(x, tuple) and x[0] == "scalar")


def _position(latest: Value | None, line: Line) -> int | None:
    """Which of the line's operands the accumulator can supply, if it holds `latest`."""
    name, operands = line
    usable = operands[: 1 + len(_SWAPPED.get(name, ()))]
    return usable.index(latest) if latest in usable else None


def _lines(source: Source) -> tuple[list[Line], list[int]]:
    """One instruction a line, none of them twice, and the line of each result."""
    numbers: dict[Line, int] = {}
    steps: dict[Value, Value] = {}

    def value(expression: Expression, operands: list[Value]) -> Value:
        if isinstance(expression, int):
            return operands[expression]
        if isinstance(expression, bytes):
            return expression
        name, *arguments = expression
        line = name, tuple(value(x, operands) for x in arguments)
        return numbers.setdefault(line, len(numbers))

    for i, (expression, operands) in enumerate(source.steps):
        steps["step", i] = value(expression, [steps.get(x, x) for x in operands])
    results = [steps.get(x, x) for _, x, _ in source.writes]
    results = [x if isinstance(x, int) else value(("copy", 0), [x]) for x in results]
    return list(numbers), results  # pyright: ignore[reportReturnType]


def _with_products_folded(lines: list[Line], results: list[int]) -> dict[int, Line]:
    """The lines by number. A sum takes in a product that nothing else uses, to save a dispatch."""
    uses = collections.Counter([*results, *(x for _, operands in lines for x in operands)])
    live = dict(enumerate(lines))
    for number, (name, operands) in enumerate(lines):
        if name != "add":
            continue
        for x, other in (operands, operands[::-1]):
            if not isinstance(x, int) or uses[x] > 1 or lines[x][0] != "mul":
                continue
            # Computed factors come first, and the latest of them before any other.
            factors = sorted(lines[x][1], key=lambda y: -y if isinstance(y, int) else 1)
            if not isinstance(factors[0], int):  # both factors are inputs
                live[number] = "add_product", (other, *sorted(factors, key=_is_scalar)[::-1])
            elif x == number - 1:  # the accumulator can supply the first factor
                live[number] = "mul_add", (*factors, other)
            else:
                continue
            del live[x]
            break
    return live
