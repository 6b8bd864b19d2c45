"""For `init(carry=)`: keep count of the updates that each parameter has had.

Bias correction needs a parameter's *age*, which is the optimizer's count minus the count at which
the parameter joined the run. Parameters that joined together form a *cohort*, and share a counter.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._math import Count, is_traced, own_copy
from ..._protocol.component import Component, setup_of
from ..._protocol.hooks import promises
from ..step.sparse import has_independent_rows
from .changes import ModelChanges
from .dropped import DroppedState
from .matching import Source


class Cohorts(NamedTuple):
    numbers: dict[str, int]  # the cohort of each parameter that did not join at count 0
    joined_at: tuple[Count, ...]  # for each cohort


class _Joining(NamedTuple):
    """When one parameter joined."""

    at: Count
    # Equal for parameters that joined at the same count, which may be traced. `None` for 0.
    key: Hashable


class Ages:
    """Keeps the age of each carried parameter, and starts the others at zero.

    Args:
        old: The old components, by prefix.
        changes: How the model has changed.
        dropped: Is told when new rows cannot have a count of their own.
    """

    def __init__(self, old: dict[str, Component], changes: ModelChanges, dropped: DroppedState):
        self._old = old
        self._changes = changes
        self._dropped = dropped

    def cohorts(
        self, component: Component, sources: dict[str, Source], count: Count, restart: bool
    ) -> Cohorts:
        """The cohorts of a new component that continues from `count`, or restarts from 0."""
        number_of_key: dict[Hashable, int] = {}
        numbers, joined_at = {}, []
        for name, specs in setup_of(component).specs.items():
            if not specs and not component._is_per_parameter:
                continue  # it has no slots and no formula that could use an age
            joining = self._joining(component, name, sources.get(name), count)
            if joining.key is None and not restart:
                continue  # it has been there from the start, so its age is the count
            if joining.key not in number_of_key:
                number_of_key[joining.key] = len(joined_at)
                joined_at.append(own_copy(joining.at - count if restart else joining.at))
            numbers[name] = number_of_key[joining.key]
        return Cohorts(numbers, tuple(joined_at))

    def _joining(
        self, component: Component, name: str, source: Source | None, count: Count
    ) -> _Joining:
        if source is None:
            return _Joining(count, key="fresh")
        old = setup_of(self._old[source.prefix])
        joined_at = old.joined_at(source.old_name)
        if joined_at is None:
            joining = _Joining(jnp.zeros_like(count), key=None)
        else:
            joining = _Joining(joined_at, key=(source.prefix, old.plan.cohorts[source.old_name]))
        if name in self._changes.rows and setup_of(component).specs[name]:
            by_row = self._by_row(component, name, joining.at, count)
            return _Joining(by_row, key=(joining.key, name))
        return joining

    def _by_row(self, component: Component, name: str, joined_at: Count, count: Count) -> Count:
        """When each row joined, or one count for all rows if the component can take no more."""
        rows, old_shape = self._changes.rows[name], self._changes.before[name].shape
        if promises(component, "elementwise") or has_independent_rows(component, name):
            ones = (1,) * (len(old_shape) - 1)
            by_old_row = jnp.broadcast_to(joined_at, (old_shape[0], *ones))
            return jnp.where(rows.reshape(-1, *ones) < 0, count, by_old_row[rows])
        if is_traced(rows) or np.any(rows < 0):
            what = f"a separate step count for fresh rows, in {type(component).__name__}"
            fix = (
                "It is not elementwise, so they would share the count of the old rows. That "
                "matters only if it uses bias correction."
            )
            self._dropped.add(what, name, fix=fix)
        return jnp.min(joined_at)
