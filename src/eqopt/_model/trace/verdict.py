"""Turn the uses of each parameter into a role and axes, or into nothing if they disagree."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from ..axes import Axes, Role
from .evidence import Evidence, Use
from .meanings import Meaning, Meanings
from .spans import Fact
from .values import How


class Reading(NamedTuple):
    """What a trace shows of one parameter.

    Attributes:
        is_tied: It is a table whose rows are looked up, and also a matrix that maps back to them.
        has_gradient: False if it is read only through `stop_gradient`.
    """

    role: Role
    axes: Axes
    is_tied: bool = False
    has_gradient: bool = True


def unlearnt(shape: tuple[int, ...]) -> Reading:
    return Reading(Role.OTHER, Axes(shape, tuple(range(len(shape)))), has_gradient=False)


def readings_from(evidence: Evidence) -> dict[str, Reading]:
    strongest = {}
    for name, uses in evidence.uses.items():
        strength = max(use.strength for use in uses)
        strongest[name] = [use for use in uses if use.strength == strength]

    meanings, readings = Meanings(evidence, strongest), {}
    for name, uses in strongest.items():
        if reading := _agreed(name, _without_scored_rows(uses, evidence), meanings, evidence):
            readings[name] = reading

    # If one factor of a weight is not understood, it may well be a learnt input to the other.
    def is_understood(name: str) -> bool:
        return name in readings and (name not in strongest or bool(readings[name].axes.inputs))

    def has_doubtful_cofactor(name: str) -> bool:
        cofactors = {other for use in strongest[name] for other in use.view.cofactors}
        return not all(map(is_understood, cofactors))

    return {name: x for name, x in readings.items() if not has_doubtful_cofactor(name)}


def _without_scored_rows(uses: list[Use], evidence: Evidence) -> list[Use]:
    """A loss may look up a head's rows for its targets. Those of an embedding go into a layer."""
    if not any(use.product & evidence.heads for use in uses):
        return uses
    return [use for use in uses if use.precedes_layer]


def _agreed(name: str, uses: list[Use], explainer: Meanings, evidence: Evidence) -> Reading | None:
    meanings = [meaning for meaning in map(explainer.of, uses) if meaning is not None]
    if len(meanings) < len(uses):
        return None
    shape = evidence.shapes[name]
    first = next((x for x in meanings if x.role is Role.EMBEDDING), meanings[0])

    def words(meaning: Meaning) -> list[str]:
        return [word for word, size in zip(meaning.words, shape, strict=True) if size > 1]

    is_tied = False
    for meaning in set(meanings) - {first}:
        is_table_as_matrix = (first.role, meaning.role) == (Role.EMBEDDING, Role.MATRIX)
        if is_table_as_matrix and words(meaning) == [_OPPOSITE[word] for word in words(first)]:
            is_tied = True
            continue
        roles_agree = meaning.role is first.role or is_table_as_matrix
        axes_agree = words(meaning) == words(first) or first.role is Role.OTHER
        if not (roles_agree and axes_agree):
            return None

    axes, role = _axes(first, shape), first.role
    if role is Role.MATRIX:
        products = [use for use in uses if use.how is How.CONTRACTED]
        if any(x.product & evidence.heads or explainer.is_router(x, first) for x in products):
            role = Role.HEAD
        elif not axes.inputs:
            role = Role.OTHER  # a vector that the data is projected on
        axes = _with_split(axes, role, name, evidence)
    return Reading(role, axes, is_tied)


_OPPOSITE = {"in": "out", "out": "in", "stack": "stack"}


@functools.lru_cache(maxsize=1024)
def _axes(meaning: Meaning, shape: tuple[int, ...]) -> Axes:
    def where(word: str) -> tuple[int, ...]:
        return tuple(axis for axis, own in enumerate(meaning.words) if own == word)

    sides = where("out"), where("in"), where("stack")
    return Axes(shape, *sides, groups=meaning.groups, is_dense=meaning.is_dense)


def _with_split(axes: Axes, role: Role, name: str, evidence: Evidence) -> Axes:
    """Only the slowest output axis counts: halves of each head are rotary pairs, not matrices."""
    outputs = [axis for axis in axes.outputs if axes.shape[axis] > 1]
    if not outputs or not axes.inputs or axes.groups > 1:
        return axes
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
