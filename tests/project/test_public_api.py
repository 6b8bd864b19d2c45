"""The public names and signatures, as released. Run this module to record new ones.

A line may leave the record only if CHANGELOG.md gives the upgrade step.
"""

import ast
import dataclasses
import enum
import inspect
from pathlib import Path

import eqopt

RECORD = Path(__file__).parents[1] / "public_api.txt"
HOOKS = {"apply", "init_leaf"}
# Their fields are public, and their constructors are not.
MADE_BY_EQOPT = eqopt.Context, eqopt.Result, eqopt.Fit, eqopt.Uncertainty


def public_objects():
    for name in eqopt.__all__:
        value = getattr(eqopt, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        else:
            yield name, value


def signature(function):
    def default(value):
        if value is dataclasses.MISSING:
            return "MISSING"
        return value.__name__ if inspect.isfunction(value) else repr(value)

    text = []
    for p in inspect.signature(function).parameters.values():
        marker = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        if p.kind is p.KEYWORD_ONLY and not any(x.startswith("*") for x in text):
            text.append("*")
        text.append(marker + p.name + ("" if p.default is p.empty else f"={default(p.default)}"))
    return f"({', '.join(text)})"


def members(cls):
    """What a class offers, less what a public base class already lists."""
    bases = [base for base in cls.__mro__[1:] if base.__name__ in eqopt.__all__]
    is_data = dataclasses.is_dataclass(cls)
    fields = {f.name for f in dataclasses.fields(cls) if not f.init} if is_data else set()
    arguments = set() if cls in MADE_BY_EQOPT else set(inspect.signature(cls).parameters)
    names = (
        {*dir(cls), *fields, *(f.name for f in dataclasses.fields(cls) if is_data)}
        if is_data
        else set(dir(cls))
    )
    inherited = {name for base in bases for name in (*dir(base), *base.__dataclass_fields__)}
    if bases:  # a built-in's hooks are those of the protocol
        inherited |= set() if cls.__name__.startswith("Abstract") else HOOKS
    inherited -= {"init_leaf"} if cls.__name__.startswith("Abstract") else set()
    inherited -= set() if "inner" in arguments or cls.__name__.startswith("Abstract") else {"inner"}
    if issubclass(cls, tuple):
        inherited |= set(dir(tuple))  # `count` and `index` come with any named tuple
    return sorted(name for name in names - inherited - arguments if not name.startswith("_"))


def interface():
    for name, value in public_objects():
        if isinstance(value, enum.EnumType):
            yield from (f"{name}.{member.name}" for member in value)
        elif inspect.isclass(value):
            is_made = not (inspect.isabstract(value) or value in MADE_BY_EQOPT)
            yield name + signature(value) if is_made else name
            for member in members(value):
                method = getattr(value, member, None)
                yield f"{name}.{member}" + (signature(method) if inspect.isfunction(method) else "")
        else:
            yield name + (signature(value) if inspect.isfunction(value) else "")


def parameters(line):
    """Positional names, and every parameter's default. A `Storage()` may gain fields."""
    args = ast.parse(f"def f({line.partition('(')[2] or ')'}: ...").body[0].args
    padded = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    pairs = zip(args.args + args.kwonlyargs, padded + args.kw_defaults, strict=True)
    defaults = {arg.arg: x and ast.unparse(getattr(x, "func", x)) for arg, x in pairs}
    stars = {"*": args.vararg, "**": args.kwarg}
    return [arg.arg for arg in args.args], defaults | {k: "..." for k, x in stars.items() if x}


def takes_every_call_of(new, old):
    (new_order, new_defaults), (old_order, old_defaults) = parameters(new), parameters(old)
    kept = all(n in new_defaults and x in (None, new_defaults[n]) for n, x in old_defaults.items())
    optional = all(x is not None for n, x in new_defaults.items() if n not in old_defaults)
    return new_order[: len(old_order)] == old_order and kept and optional


def test_the_interface_is_recorded():
    assert set(interface()) <= set(RECORD.read_text().splitlines())


def current_form(name, lines):
    """Today's line for a recorded name. A member may have moved to a public base class."""
    if name in lines:
        return lines[name]
    owner, _, member = name.partition(".")
    inherited = (f"{base.__name__}.{member}" for base in getattr(eqopt, owner).__mro__)
    return next((lines[name] for name in inherited if name in lines), None)


def test_every_recorded_call_still_works():
    lines = {line.partition("(")[0]: line for line in interface()}
    for old in set(RECORD.read_text().splitlines()) - set(lines.values()):
        new = current_form(old.partition("(")[0], lines)
        assert new is not None, f"{old} is gone"
        assert takes_every_call_of(new, old), old


def test_a_broken_signature_is_noticed():
    assert takes_every_call_of("f(a, b=1, *, c=2)", "f(a, b)")
    for new in ("f(b, a=1)", "f(a)", "f(a, b=2)", "f(a, b=1, *, c)", "f(a, *, b=1)"):
        assert not takes_every_call_of(new, "f(a, b=1)")


def test_nothing_is_public_by_accident():
    assert {name for name in vars(eqopt) if not name.startswith("_")} == set(eqopt.__all__)


if __name__ == "__main__":
    # Lines are only added, so a signature that has grown stands there in each of its forms.
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("\n".join(sorted({*recorded, *interface()})) + "\n")
