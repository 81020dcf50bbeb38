"""A format's class as one checked object, so that nothing else has to ask what it has."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .._ir.matching import Matcher
from .formats import Format, Holds
from .specs import Option, parameters

#: The methods that a format may have, and how many arguments each takes by position.
METHODS = {
    **dict.fromkeys(("read", "sniff", "locate", "files", "steps"), 1),
    **dict.fromkeys(("is_finished", "prepare", "write", "read_back"), 2),
}
_NEAR = 0.75  # "snif" and "raed" are this near, and "read_header" is not


@dataclass(frozen=True)
class Method:
    function: Callable[..., Any]
    positional: int

    @property
    def parameters(self) -> Mapping[str, Option]:
        """Those that are given by name."""
        return parameters(self.function, self.positional)


@dataclass(frozen=True)
class CheckedFormat:
    holds: Holds
    methods: Mapping[str, Method]  # its own, without those that it only inherits from `Format`

    @classmethod
    def of(cls, plugin: object) -> CheckedFormat:
        methods = {name: Method(getattr(plugin, name), count) for name, count in METHODS.items() if has(plugin, name)}
        if "is_finished" in methods and not _takes(methods["is_finished"].function, METHODS["is_finished"]):
            del methods["is_finished"]  # under contract 1, the name was free for a helper
        return cls(getattr(plugin, "holds", None) or Holds(), methods)


def has(plugin: object, name: str) -> bool:
    """Whether a format, or its class, has a method of its own."""
    found = getattr(plugin, name, None)
    return found is not None and getattr(found, "__func__", found) is not getattr(Format, name, None)


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind_partial(*range(count))
    except TypeError:
        return False
    return True


def faults(format: object) -> Iterator[str]:
    """What is wrong with a format's class. None of it stops the rest of the format from working."""
    if not isinstance(format, type):  # a function that makes the format
        return
    absent = Matcher(name for name in METHODS if not has(format, name))
    known = {*METHODS, "holds", *_names_used_in(format)}
    for name in dir(format):
        if name in known or name.startswith("_"):
            continue
        member = getattr(format, name, None)
        if callable(member) and (meant := absent.nearest(name, _NEAR)) is not None:
            yield f"has a method {name}, which ckport never calls. Did you mean {meant}?"
        if isinstance(member, Holds) and not has(format, "holds"):
            yield f"has an attribute {name}, which ckport never reads. Did you mean holds?"
    if not has(format, "read"):
        yield "has no method read."


def _names_used_in(format: type) -> set[str]:
    """The attributes that a class's own methods use. Those are helpers, whatever their names are near to."""
    members = (member for base in format.__mro__ for member in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if callable(member) or isinstance(member, classmethod))
    pending, names = [function.__code__ for function in functions if inspect.isfunction(function)], set[str]()
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += filter(inspect.iscode, code.co_consts)  # of lambdas, comprehensions and inner functions
    return names
