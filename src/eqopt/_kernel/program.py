"""Assemble a loop's expressions into instructions for a machine with one accumulator."""

import collections
import functools
from typing import NamedTuple, TypeAlias

from .operations import Expression

# The kinds of stream, as kernel.cc numbers them.
SCALAR, READ_32, READ_16, READ_CODES, WRITE_32, WRITE_16, WRITE_CODES = range(7)
_NOWHERE = -1

# The instruction to use if the accumulator holds a later operand than the first.
_TURNED = {name: (name,) for name in ("add", "mul", "max", "min", "eq", "ne", "and", "or", "xor")}
_TURNED |= {"lt": ("gt",), "gt": ("lt",), "le": ("ge",), "ge": ("le",), "sub": ("sub_from",)}
_TURNED |= {"div": ("div_into",), "select": ("kept_unless", "kept_if")}

# A stream that is read, the bits of a constant, or an instruction and its operands.
Value: TypeAlias = "tuple[str, int] | bytes | int"
Line: TypeAlias = tuple[str, tuple[Value, ...]]


class Source(NamedTuple):
    """A loop, but for its arrays. An operand is `("array" | "scalar" | "step", number)`."""

    reads: tuple[int, ...]  # the kind of each array
    scalars: int
    steps: tuple[tuple[Expression, tuple[tuple[str, int], ...]], ...]
    writes: tuple[tuple[int, tuple[str, int], int | None], ...]  # kind, value, array it overwrites


class Program(NamedTuple):
    """Its slots are: arrays read, arrays written, scalars, constants, and temporaries."""

    kinds: tuple[int, ...]
    slots: int
    code: tuple[
        tuple[str, int, int, int, int], ...
    ]  # name, where to store and load first, operands
    constants: tuple[bytes, ...]


@functools.lru_cache(maxsize=256)
def assemble(source: Source) -> Program:
    lines, results = _lines(source)
    live = _with_products_folded(lines, results)
    constants = tuple({x: 0 for _, xs in live.values() for x in xs if isinstance(x, bytes)})
    inputs = [("array", i) for i in range(len(source.reads))]
    inputs += [("result", i) for i in range(len(results))]
    inputs += [*(("scalar", i) for i in range(source.scalars)), *constants]
    home: dict[Value, int] = {x: slot for slot, x in enumerate(inputs)}
    uses = collections.defaultdict(list)
    for number, (_, operands) in live.items():
        for x in operands:
            uses[x].append(number)

    code, slots, free = [], len(inputs), []
    latest, store = None, _NOWHERE  # the next instruction stores the latest result
    unwritten = dict(enumerate(results))
    for number, following in zip(live, [*list(live)[1:], None], strict=True):
        name, operands = live[number]
        load = _NOWHERE
        if (position := _position(latest, live[number])) is None:
            position = int(_is_scalar(operands[0]) and name in _TURNED)
            load = home[operands[position]]
        a, b, *_ = [home[x] for i, x in enumerate(operands) if i != position] + [0, 0]
        code.append((_TURNED[name][position - 1] if position else name, store, load, a, b))
        done = {x for x in operands if uses[x][-1] == number and x not in unwritten.values()}
        free += sorted(home[x] for x in done if home.get(x, 0) >= len(inputs))

        # A result shares memory with the array that it overwrites, so it may have to wait.
        for i, x in unwritten.items():
            if x == number and max(uses["array", source.writes[i][2]], default=0) <= number:
                home[number] = home["result", i]
                del unwritten[i]
                break
        only_next = uses[number] == [following] and number not in unwritten.values()
        is_passed_on = only_next and _position(number, live[uses[number][0]]) is not None
        if number not in home and not is_passed_on:
            home[number], slots = (free.pop(), slots) if free else (slots, slots + 1)
        latest, store = number, home.get(number, _NOWHERE)
    for i, x in unwritten.items():
        code.append(("copy", store, home[x], 0, 0))
        store = home["result", i]

    kinds = (*source.reads, *(kind for kind, _, _ in source.writes))
    kinds += (SCALAR,) * (source.scalars + len(constants))
    return Program(kinds, slots, (*code, ("stop", store, _NOWHERE, 0, 0)), constants)


def _is_scalar(x: Value) -> bool:
    return isinstance(x, bytes) or (isinstance(x, tuple) and x[0] == "scalar")


def _position(latest: "Value | None", line: Line) -> int | None:
    """Which of the line's operands the accumulator can supply, if it holds `latest`."""
    name, operands = line
    usable = operands[: 1 + len(_TURNED.get(name, ()))]
    return usable.index(latest) if latest in usable else None


def _lines(source: Source) -> tuple[list[Line], list[int]]:
    """One instruction a line, none of them twice, and the line of each result."""
    numbers: dict[Line, int] = {}
    steps: dict[Value, Value] = {}

    def value(expression: Expression, operands: list[Value]) -> Value:
        if not isinstance(expression, tuple):
            return operands[expression] if isinstance(expression, int) else expression
        line = expression[0], tuple(value(x, operands) for x in expression[1:])
        return numbers.setdefault(line, len(numbers))

    for i, (expression, operands) in enumerate(source.steps):
        steps["step", i] = value(expression, [steps.get(x, x) for x in operands])
    results = [steps.get(x, x) for _, x, _ in source.writes]
    results = [x if isinstance(x, int) else value(("copy", 0), [x]) for x in results]
    return list(numbers), results  # pyright: ignore[reportReturnType]


def _with_products_folded(lines: list[Line], results: list[int]) -> dict[int, Line]:
    """The lines by number, with a product and the sum that takes it as one where that is free."""
    uses = collections.Counter([*results, *(x for _, operands in lines for x in operands)])
    live = dict(enumerate(lines))
    for number, (name, operands) in enumerate(lines):
        for x, other in (operands, operands[::-1]) if name == "add" else ():
            if not isinstance(x, int) or uses[x] > 1 or lines[x][0] != "mul":
                continue
            factors = sorted(lines[x][1], key=lambda y: -y if isinstance(y, int) else 1)
            if not isinstance(factors[0], int):
                live[number] = "add_product", (other, *sorted(factors, key=_is_scalar)[::-1])
            elif x == number - 1:
                live[number] = "mul_add", (*factors, other)
            else:
                continue
            del live[x]
            break
    return live
