"""Combine all the uses of each parameter into one role and axes, if they agree."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from ..axes import Axes, Role
from .evidence import Evidence, Usage
from .meanings import Meaning, Meanings
from .spans import Fact
from .values import How, Side

_OPPOSITE = {"in": "out", "out": "in", "stack": "stack"}


class Reading(NamedTuple):
    """What a trace shows about one parameter.

    Attributes:
        is_tied: Whether it is an embedding table that also serves as the output layer.
        has_gradient: False if it is read only through `stop_gradient`.
    """

    role: Role
    axes: Axes
    is_tied: bool = False
    has_gradient: bool = True


def without_gradient(shape: tuple[int, ...]) -> Reading:
    """The reading of a parameter that is read only through `stop_gradient`."""
    return Reading(Role.OTHER, Axes(shape, tuple(range(len(shape)))), has_gradient=False)


def readings_from(evidence: Evidence) -> dict[str, Reading]:
    """The readings of the parameters whose uses can be explained, and agree."""
    strongest = {name: _strongest(uses) for name, uses in evidence.uses.items()}
    meanings = Meanings(evidence, itertools.chain.from_iterable(strongest.values()))
    readings = {}
    for name, uses in strongest.items():
        if reading := _reading(name, _without_target_lookups(uses, evidence), meanings, evidence):
            readings[name] = reading

    # If one factor of `A @ B` is not understood as a matrix, it may be a learnt input to the other.
    doubtful = set()
    for name in readings:
        for use in strongest[name]:
            if any(x not in readings or not readings[x].axes.inputs for x in use.view.cofactors):
                doubtful.add(name)
    return {name: reading for name, reading in readings.items() if name not in doubtful}


def _strongest(uses: list[Usage]) -> list[Usage]:
    strength = max([use.strength for use in uses])
    return [use for use in uses if use.strength == strength]


def _without_target_lookups(uses: list[Usage], evidence: Evidence) -> list[Usage]:
    """A loss may look up the head's rows for its targets, which does not make it an embedding."""
    if not any(use.product & evidence.heads for use in uses):
        return uses
    return [use for use in uses if use.precedes_layer]


def _reading(
    name: str, uses: list[Usage], meanings: Meanings, evidence: Evidence
) -> Reading | None:
    """The one reading that fits all these uses, if there is one."""
    found = []
    for use in uses:
        meaning = meanings.of(use)
        if meaning is None:
            return None
        found.append(meaning)

    shape = evidence.shapes[name]
    main = next((x for x in found if x.role is Role.EMBEDDING), found[0])
    is_tied = False
    for other in found:
        if other is main:
            continue
        if _is_tied(main, other, shape):
            is_tied = True
        elif not _agree(main, other, shape):
            return None

    axes, role = _axes(main, shape), main.role
    if role is Role.MATRIX:
        if any(use.how is How.CONTRACTED and meanings.is_head(use, main) for use in uses):
            role = Role.HEAD
        elif not axes.inputs:
            role = Role.OTHER  # it is a vector that the data is projected on
        axes = _with_split(axes, role, name, evidence)
    return Reading(role, axes, is_tied)


def _is_tied(table: Meaning, matrix: Meaning, shape: tuple[int, ...]) -> bool:
    """Whether an embedding table is also used as a matrix that maps back to its rows."""
    if table.role is not Role.EMBEDDING or matrix.role is not Role.MATRIX:
        return False
    return _long_sides(matrix, shape) == [_OPPOSITE[side] for side in _long_sides(table, shape)]


def _agree(main: Meaning, other: Meaning, shape: tuple[int, ...]) -> bool:
    is_table_as_matrix = main.role is Role.EMBEDDING and other.role is Role.MATRIX
    if other.role is not main.role and not is_table_as_matrix:
        return False
    return main.role is Role.OTHER or _long_sides(main, shape) == _long_sides(other, shape)


def _long_sides(meaning: Meaning, shape: tuple[int, ...]) -> list[Side]:
    """The sides of the axes with more than one entry. Two uses may differ on the others."""
    return [side for side, size in zip(meaning.sides, shape, strict=True) if size > 1]


@functools.lru_cache(maxsize=1024)
def _axes(meaning: Meaning, shape: tuple[int, ...]) -> Axes:
    def on(side: Side) -> tuple[int, ...]:
        return tuple(axis for axis, own in enumerate(meaning.sides) if own == side)

    return Axes(shape, on("out"), on("in"), on("stack"), meaning.groups, is_dense=meaning.is_dense)


def _with_split(axes: Axes, role: Role, name: str, evidence: Evidence) -> Axes:
    """Add a split such as `3*out`, if the matrix or its output is sliced into equal parts."""
    outputs = [axis for axis in axes.outputs if axes.shape[axis] > 1]
    if not outputs or not axes.inputs or axes.groups > 1:
        return axes
    # Only the first output axis counts. The halves of each head are rotary pairs, not matrices.
    first = outputs[0]
    if (name, first) not in evidence.cuts or (name, first) in evidence.rejoined:
        return axes
    if role is Role.HEAD and Fact.SOFTMAX in evidence.dims[name][first].root.facts:
        return axes  # a loss may take the logits in chunks, to save memory
    parts = _equal_parts(evidence.cuts[name, first])
    is_single_rows = len(outputs) == 1 and parts == axes.shape[first]
    if parts == 1 or is_single_rows or axes.shape[first] % parts:
        return axes
    splits = tuple(parts if axis == first else 1 for axis in range(len(axes.shape)))
    return dataclasses.replace(axes, splits=splits)


def _equal_parts(cuts: Iterable[tuple[Fraction, Fraction]]) -> int:
    """How many equal parts these ranges cut an axis into, or 1 if they do anything else."""
    cuts = sorted(cuts)
    edges = (Fraction(index, len(cuts)) for index in range(len(cuts) + 1))
    return len(cuts) if cuts == list(itertools.pairwise(edges)) else 1
