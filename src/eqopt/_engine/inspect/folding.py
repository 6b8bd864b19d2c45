"""Merge the rows of a table that differ only in the number of their layer."""

import collections
import re
from collections.abc import Hashable, Mapping

_NUMBER = re.compile(r"(\d+)")


def folded(rows: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """For each label, such as `blocks.0-11.weight`, the names whose equal rows it stands for."""
    groups = {name: [name] for name in rows}
    most_numbers = max((len(_NUMBER.findall(name)) for name in rows), default=0)
    # From the last number in a name to the first, so that experts merge before their layers do.
    for index in reversed(range(most_numbers)):
        groups = _merged(groups, rows, index)
    return groups


def _merged(
    groups: dict[str, list[str]], rows: Mapping[str, Hashable], index: int
) -> dict[str, list[str]]:
    """Merge the groups whose labels differ only in the number with this index."""
    alike = collections.defaultdict(dict)
    for label, names in groups.items():
        pieces, position = _NUMBER.split(label), 2 * index + 1
        before, after = "".join(pieces[:position]), "".join(pieces[position + 1 :])
        number = pieces[position] if position < len(pieces) else ""
        alike[before, after, bool(number), rows[names[0]]][number] = names

    merged = {}
    for (before, after, _, _), by_number in alike.items():
        numbers = _ranges(list(by_number))
        merged[before + numbers + after] = [name for names in by_number.values() for name in names]
    return merged


def _ranges(numbers: list[str]) -> str:
    """As in `0-3,5`."""
    if len(numbers) == 1:
        return numbers[0]
    runs: list[list[int]] = []
    for number in sorted(map(int, numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
