"""A format's class as one checked object, so that nothing else has to ask what it has."""

from __future__ import annotations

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
        return cls(getattr(plugin, "holds", None) or Holds(), methods)


def has(plugin: object, name: str) -> bool:
    """Whether a format, or its class, has a method of its own."""
    found = getattr(plugin, name, None)
    return found is not None and getattr(found, "__func__", found) is not getattr(Format, name, None)


def faults(format: type) -> Iterator[str]:
    """What is wrong with a format's class. None of it stops the rest of the format from working."""
    absent = Matcher(name for name in METHODS if not has(format, name))
    for name in dir(format):
        is_extra = name not in METHODS and not name.startswith("_") and callable(getattr(format, name))
        if is_extra and (meant := absent.nearest(name, _NEAR)) is not None:
            yield f"has a method {name}, which is never called. Did you mean {meant}?"
    if not has(format, "read"):
        yield "has no method read."
