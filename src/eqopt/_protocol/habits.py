"""Error messages that give eqopt's spelling to a user who wrote that of another library."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

KEYWORDS = {
    "lr": "Write learning_rate= in place of lr=.",
    "betas": "Write b1= and b2= in place of betas=.",
    "mask": (
        "Write no_decay= in place of mask=. It has the opposite sense, since it picks the "
        "parameters that do not decay, as in no_decay=(Role.BIAS, Role.NORM)."
    ),
    "weight_decay_mask": "Write no_decay=, which picks the parameters that do not decay.",
    "mu_dtype": 'Write init(model, storage=eqopt.Storage(state_dtype="bfloat16")).',
    "amsgrad": "Use eqopt.AMSGrad.",
    "params": "The constructor takes only hyperparameters. Then call opt = opt.init(model).",
}

_STEP = "model, opt = opt.step(grads, model)"
ATTRIBUTES = {
    "update": (
        f"Write {_STEP}, which also applies the update. Where an optax transformation is needed, "
        "pass eqopt.to_optax(opt)."
    ),
    "zero_grad": (
        f"Nothing accumulates gradients, so delete that call. A step is {_STEP}, or "
        "model, opt, loss = opt.descend(loss_fn, model, batch)."
    ),
    "param_groups": (
        "Change a hyperparameter with opt = opt.replace(learning_rate=...), and read the learning "
        "rate from opt.metrics(). eqopt.Groups gives parameters different optimizers."
    ),
    "add_param_group": "Write opt = template.init(model, carry=opt).",
    "lr": "Read opt.metrics(), or the field learning_rate.",
}


def check_keywords(cls: type, keywords: Iterable[str]) -> None:
    """Raise a `TypeError` if a constructor is given another library's name for an argument."""
    for keyword in KEYWORDS.keys() & keywords:
        taken = inspect.signature(cls.__init__).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in taken.values())
        if keyword not in taken and not takes_any:
            raise TypeError(f"{cls.__name__} has no argument {keyword}. {KEYWORDS[keyword]}")


def answering(hints: Mapping[str, str]) -> Callable[[Function], Function]:
    """Decorate a function, so that each of these keywords raises a `TypeError` with its hint."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if foreign := hints.keys() & kwargs:
                keyword = min(foreign)
                raise TypeError(f"{function.__name__} has no argument {keyword}. {hints[keyword]}")
            return function(*args, **kwargs)

        return cast(Function, checked)

    return decorate
