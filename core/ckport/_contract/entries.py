"""Light records of what plugins offer. Their code is imported on first use."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from importlib import import_module, util
from typing import Any, TypeVar

from .._ir.errors import Error
from .._ir.matching import suggest
from .checking import CheckedFormat

BUILT_IN = "ckport"  # this distribution's name


@dataclass(kw_only=True, eq=False)
class Entry:
    name: str
    target: Any  # "module:attribute", or the thing itself
    origin: str  # the plugin's distribution, module or file
    summary: str = ""
    requires: Sequence[str] = ()  # modules that are optional dependencies
    extra: str | None = None  # the extra that installs them
    yields: bool = False  # to another plugin that has its name or claims its files

    @property
    def is_built_in(self) -> bool:
        return self.origin == BUILT_IN

    @property
    def is_imported(self) -> bool:
        return not isinstance(self.target, str) or self.target.partition(":")[0] in sys.modules

    def missing(self) -> str | None:
        """What is lacking and how to install it, found without importing anything."""
        absent = [name for name in self.requires if name not in sys.modules and util.find_spec(name) is None]
        if not absent:
            return None
        wanted = f"'{self.origin}[{self.extra}]'" if self.extra else " ".join(absent)
        return f"needs {' and '.join(absent)}: pip install {wanted}"

    def load(self) -> Any:
        if not isinstance(self.target, str):
            return self.target
        module, _, attribute = self.target.partition(":")
        try:
            return getattr(import_module(module), attribute)
        except Exception as error:
            raise self._load_error(error) from error

    def _load_error(self, error: Exception) -> Error:
        if lack := self.missing():
            return Error(f"{self} {lack}")
        return Error(f"{self} does not load ({type(error).__name__}: {error})", remedy="Fix or uninstall it.")

    def require(self) -> None:
        if lack := self.missing():
            raise Error(f"{self} {lack}")

    def __str__(self) -> str:
        return f"'{self.name}'" if self.is_built_in else f"'{self.name}' of the plugin {self.origin}"


@dataclass(kw_only=True, eq=False)
class FormatEntry(Entry):
    suffixes: Sequence[str] = ()
    yielding_suffixes: Sequence[str] = ()  # those of `suffixes` that another plugin's writer may have
    magic: tuple[bytes, ...] = ()
    parts: Sequence[str] = ()
    refines: str | None = None
    writes: bool = True
    last_resort: bool = False
    step_name: str = "checkpoint_{}"

    @cached_property
    def plugin(self) -> Any:
        make = self.load()
        try:
            return make()
        except Error:
            raise
        except Exception as error:  # as when it inherits `Format` and lacks `read`
            raise self._load_error(error) from error

    @cached_property
    def checked(self) -> CheckedFormat:
        return CheckedFormat.of(self.plugin)

    def has_suffix(self, name: str) -> bool:
        return name.lower().endswith(tuple(self.suffixes))

    def has_part(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self.parts)


@dataclass(kw_only=True, eq=False)
class FrameworkEntry(Entry):
    modules: Sequence[str] = ()
    boxes: Sequence[str] = ()


@dataclass(kw_only=True, eq=False)
class StoreEntry(Entry):
    has_hosts: bool = True

    def __str__(self) -> str:
        return f"{self.name}://"


@dataclass(kw_only=True, eq=False)
class ArchiveEntry(Entry):
    magic: tuple[bytes, ...] = ()
    offset: int = 0  # of the magic
    suffixes: Sequence[str] = ()

    def fits(self, head: bytes) -> bool:
        return head.startswith(self.magic, self.offset)


@dataclass(kw_only=True, eq=False)
class MapEntry(Entry):
    """Its target is the path of a file."""

    naming: str
    architectures: Sequence[str] = ()


@dataclass(kw_only=True, eq=False)
class PickleType(Entry):
    base: str | None = None  # that of its kind, unless it is built
    fields: tuple[str, ...] = ()


E = TypeVar("E", bound=Entry)


class Table(dict[str, E]):
    """Entries by name. Where two plugins take one name, each is also `NAME@PLUGIN`."""

    def __init__(self, what: str) -> None:
        self.what = what
        self._contested: set[str] = set()

    def add(self, entry: E) -> str | None:
        """Returns a sentence if another plugin has the name too."""
        name = entry.name
        is_taken = name in self or name in self._contested
        rival = next((each for each in self.values() if each.name == name), None) if is_taken else None
        if rival is None:
            self[name] = entry
            return None
        if _is_same_data_type(entry, rival):
            return None
        if name in self and rival.yields != entry.yields:
            weaker, stronger = (rival, entry) if rival.yields else (entry, rival)
            self[name], self[f"{name}@{weaker.origin}"] = stronger, weaker
            return None
        self._contested.add(name)
        if name in self and not rival.is_built_in:  # neither has the better claim
            self[f"{name}@{rival.origin}"] = self.pop(name)
        self[f"{name}@{entry.origin}"] = entry
        return (
            f"the plugins {rival.origin} and {entry.origin} both have a {self.what} '{name}'; "
            f"the latter's is '{name}@{entry.origin}'."
        )

    def __missing__(self, name: str) -> E:
        if rivals := [key for key in self if key.startswith(f"{name}@")]:
            raise Error(f"more than one plugin has a {self.what} '{name}'", remedy=f"Choose {' or '.join(rivals)}.")
        raise Error(f"there is no {self.what} '{name}'", remedy=suggest(name, sorted(self)))


def without_yielding(entries: Sequence[E]) -> list[E]:
    """Of rivals for a file, all but those that yield to another plugin's among them."""
    origins = {entry.origin for entry in entries if not entry.yields}
    return [entry for entry in entries if not entry.yields or origins <= {entry.origin}]


def _is_same_data_type(first: Entry, second: Entry) -> bool:
    """Two plugins may well both know one namedtuple."""
    if not isinstance(first, PickleType) or not isinstance(second, PickleType):
        return False
    return first.base is not None and (first.base, first.fields) == (second.base, second.fields)
