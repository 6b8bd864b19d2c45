"""The tags by which the optimizers of one stack tell each other what they do."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias, get_args

Need: TypeAlias = Literal["value", "loss", "hvp", "residuals"]
"""What an optimizer reads from its context, besides the gradient."""

Trait: TypeAlias = Literal[
    "accumulates",  # accumulates several gradients into one update, and takes `weight=`
    "guards",  # skips steps
    "keeps_weights",  # stores a copy of the weights, which a shortened step would make wrong
    "no_gradient",  # uses no gradient, so `descend` takes none
    "owns_weights",  # has state that describes the weights it returns, so nothing may move them
    "solves",  # takes a step that wrappers such as `Cautious` must not change
    "spans_shards",  # gives correct results under `Distributed(shards=)`
    "squares",  # squares the gradient, which the engine first clips to a safe size
    "takes_bounds",  # stays within `ctx.bounds`, and can keep no other constraint
    "whitens",  # would magnify rounding noise, so transforms before it are not compressed
]
"""What an optimizer declares about itself."""

Consequence: TypeAlias = Literal[
    "averages",  # overrides `evaluate` or `eval_leaf`
    "constrains",  # overrides `constrain`
    "couples",  # combines entries, and so would be wrong on one shard
    "distributes",  # overrides `replica_axes`
    "listens",  # overrides `listen`
    "moves_weights",  # is a wrapper that returns other weights than `inner` did
    "penalises",  # overrides `proximal`
    "scales_loss",  # overrides `loss_factor`
    "searches",  # evaluates the loss in order to choose its step
    "uses_loss",  # works with the loss itself, so it must get that loss's own gradient
    "whole_tree",  # is a rule that sees all parameters at once
]
"""What follows from an optimizer's class, needs and hooks. It is never declared."""

Tag: TypeAlias = Need | Trait | Consequence
Refusals: TypeAlias = Mapping[Tag, str | tuple[str, str]]
"""For each tag that a wrapper refuses within it, the reason, or `(reason, fix)`."""

NEEDS: tuple[Need, ...] = get_args(Need)
TRAITS: tuple[Trait, ...] = get_args(Trait)
TAGS: tuple[Tag, ...] = (*NEEDS, *TRAITS, *get_args(Consequence))


def check_tags(label: str, given: object, known: tuple[str, ...]) -> None:
    """Raise a `TypeError` unless `given` is a collection of names out of `known`."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{label} must be a tuple of names, as in ({known[0]!r},), not {given!r}.")
    for name in given:
        if name not in known:
            guesses = difflib.get_close_matches(str(name), known, n=1)
            hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
            raise TypeError(f"{label} has {name!r}, which is none of: {', '.join(known)}.{hint}")
