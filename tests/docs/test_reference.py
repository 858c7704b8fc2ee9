"""Every public name is in the API reference, and describes its arguments, result and fields."""

import inspect
import re
from functools import cached_property
from pathlib import Path

import vpsde_jax as vp

REFERENCE = Path(__file__).parents[2] / "docs" / "api.md"


def members(module):
    return {name: getattr(module, name) for name in module.__all__}


MODULES = [vp, *filter(inspect.ismodule, members(vp).values())]
PUBLIC = [value for module in MODULES for value in members(module).values()]


def described(docstring, heading):
    """The names in one section of a Google-style docstring."""
    section = re.search(rf"^{heading}:\n((?:    .*\n?)+)", inspect.cleandoc(docstring), re.M)
    return set(re.findall(r"^    \**(\w+): +\S", section[1], re.M)) if section else set()


def argument_faults(label, function, docstring):
    taken = set(inspect.signature(function).parameters) - {"self", "cls"}
    given = described(docstring, "Args")
    yield from (f"{label} does not describe {name}" for name in sorted(taken - given))
    yield from (f"{label} describes {name}, but takes none" for name in sorted(given - taken))


def function_faults(label, function):
    if not function.__doc__:
        yield f"{label} has no docstring"
        return
    yield from argument_faults(label, function, function.__doc__)
    returns = inspect.signature(function).return_annotation is not None
    if returns and "Returns:" not in function.__doc__:
        yield f"{label} does not describe its result"


def class_faults(label, cls):
    if not cls.__doc__:
        yield f"{label} has no docstring"
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("vpsde_jax")]
    shown = [base for base in ours if base in PUBLIC]
    # A generated constructor takes the fields, which are checked below.
    constructor = inspect.unwrap(cls.__init__)
    if hasattr(constructor, "__code__") and "vpsde_jax" in constructor.__code__.co_filename:
        yield from argument_faults(label, constructor, cls.__doc__)

    listed = names_in(base for base in cls.__mro__ if base not in ours)
    for base in shown:
        listed |= described(base.__doc__, "Args") | described(base.__doc__, "Attributes")
    for name in sorted(names_in(ours) - listed):
        owners = [base for base in ours if is_documented(base, name)]
        if any(":meta private:" in getattr(base, name).__doc__ for base in owners):
            continue
        if not set(owners) & set(shown):
            yield f"{label}.{name} is missing from the reference"
        elif cls in owners and inspect.isroutine(method := getattr(cls, name)):
            yield from function_faults(f"{label}.{name}", method)


def names_in(classes):
    names = (name for cls in classes for name in (*vars(cls), *inspect.get_annotations(cls)))
    return {name for name in names if not name.startswith("_")}


def is_documented(cls, name):
    """Whether the class itself has a method or a property of that name, with a docstring."""
    member = vars(cls).get(name)
    is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
    return (is_method or isinstance(member, property | cached_property)) and bool(member.__doc__)


def test_the_reference_has_every_public_module():
    listed = re.findall(r"automodule:: (\S+)", REFERENCE.read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(module.__name__ for module in MODULES)


def test_the_tables_list_every_public_name_once():
    tables = REFERENCE.read_text(encoding="utf-8").partition("## Signatures")[0]
    listed = re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\|[^|]*", tables, re.M)))
    public = [
        f"{module.__name__}.{name}".removeprefix("vpsde_jax.")
        for module in MODULES
        for name, value in members(module).items()
        if not inspect.ismodule(value)
    ]
    assert sorted(listed) == sorted(public)


def test_every_public_name_is_described():
    faults = []
    for module in MODULES:
        for name, value in members(module).items():
            if not inspect.ismodule(value):
                check = class_faults if inspect.isclass(value) else function_faults
                faults += check(f"{module.__name__}.{name}", value)
    assert not faults, "\n".join(faults)
