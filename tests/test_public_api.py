"""The public names and signatures, as released. Run this module to record new ones."""

import dataclasses
import enum
import inspect
from pathlib import Path

import eqopt

RECORD = Path(__file__).with_name("public_api.txt")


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
    arguments = set(inspect.signature(cls).parameters)
    names = (
        {*dir(cls), *fields, *(f.name for f in dataclasses.fields(cls) if is_data)}
        if is_data
        else set(dir(cls))
    )
    inherited = {name for base in bases for name in (*dir(base), *base.__dataclass_fields__)}
    return sorted(name for name in names - inherited - arguments if not name.startswith("_"))


def interface():
    for name, value in public_objects():
        if isinstance(value, enum.EnumType):
            yield from (f"{name}.{member.name}" for member in value)
        elif inspect.isclass(value):
            yield name if inspect.isabstract(value) else name + signature(value)
            for member in members(value):
                method = getattr(value, member, None)
                yield f"{name}.{member}" + (signature(method) if inspect.isfunction(method) else "")
        else:
            yield name + (signature(value) if inspect.isfunction(value) else "")


def test_the_interface_is_the_recorded_one():
    assert sorted(interface()) == RECORD.read_text().splitlines()


def test_nothing_is_public_by_accident():
    assert {name for name in vars(eqopt) if not name.startswith("_")} == set(eqopt.__all__)


if __name__ == "__main__":
    # Lines are only added. To extend a signature, edit its line, keeping old calls valid.
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("\n".join(sorted({*recorded, *interface()})) + "\n")
