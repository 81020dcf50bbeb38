"""The registry: light records of what plugins offer. Their code is imported on first use."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib import import_module, metadata, util
from typing import Any, Literal, TypeVar

import pluggy

from .._errors import Error, suggest
from .contract import CONTRACT

_NAME = "ckport"  # of the hooks, the entry-point group and this distribution
hookimpl = pluggy.HookimplMarker(_NAME)


class _Hooks:
    @pluggy.HookspecMarker(_NAME)
    def ckport_register(self, registry: Registry) -> None:
        """Add formats, transforms, frameworks, file systems and pickled types to `registry`."""


@dataclass(kw_only=True, eq=False)
class Entry:
    name: str
    target: Any  # "module:attribute", or the thing itself
    origin: str
    summary: str = ""
    requires: Sequence[str] = ()  # modules that are optional dependencies
    extra: str | None = None  # the extra that installs them

    @property
    def is_built_in(self) -> bool:
        return self.origin == _NAME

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
            cause = self.missing() or f"does not load ({type(error).__name__}: {error}). Mend or uninstall it."
            raise Error(f"{self} {cause}") from error

    def require(self) -> None:
        if lack := self.missing():
            raise Error(f"{self} {lack}")

    def __str__(self) -> str:
        return f"'{self.name}'" if self.origin == _NAME else f"'{self.name}' of the plugin {self.origin}"


@dataclass(kw_only=True, eq=False)
class FormatEntry(Entry):
    suffixes: Sequence[str] = ()
    magic: tuple[bytes, ...] = ()
    parts: Sequence[str] = ()
    refines: str | None = None
    writes: bool = True
    step_name: str = "checkpoint_{}"

    @cached_property
    def plugin(self) -> Any:
        return self.load()()


@dataclass(kw_only=True, eq=False)
class FrameworkEntry(Entry):
    modules: Sequence[str] = ()


@dataclass(kw_only=True, eq=False)
class PickleType(Entry):
    base: str | None = None  # that of its kind, unless it is built
    fields: tuple[str, ...] = ()


E = TypeVar("E", bound=Entry)


class Table(dict[str, E]):
    """Entries by name. Where two plugins take one name, each is also `NAME@PLUGIN`."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.contested: set[str] = set()

    def __missing__(self, name: str) -> E:
        if rivals := [key for key in self if key.startswith(f"{name}@")]:
            raise Error(f"more than one plugin has a {self.what} '{name}'. Choose {' or '.join(rivals)}.")
        raise Error(f"there is no {self.what} '{name}'. {suggest(name, sorted(self))}")


@dataclass
class _Registering:
    origin: str = "your program"
    added: list[tuple[Table[Any], Entry]] | None = field(default=None)


class Registry:
    """The installed plugins, and further `plugins`: modules, objects with hooks, or paths of Python files.

    An installed plugin that is broken is left out and described in `problems`; one given here raises `Error`.
    """

    def __init__(self, plugins: Iterable[object] = (), *, installed: bool = True) -> None:
        self.formats: Table[FormatEntry] = Table("format")
        self.transforms: Table[Entry] = Table("transform")
        self.frameworks: Table[FrameworkEntry] = Table("framework")
        self.filesystems: Table[Entry] = Table("file system")
        self.pickle_types: Table[PickleType] = Table("pickled type")
        self.problems: list[str] = []
        self._now = _Registering()
        points = metadata.entry_points(group=_NAME) if installed else ()
        found = [(point.dist.name if point.dist else point.name, point) for point in points]
        for origin, point in sorted(found, key=lambda each: (each[0] != _NAME, each[0], each[1].name)):
            try:
                self._register(origin, point.load)
            except Error as error:
                self.problems.append(str(error))
        for plugin in plugins:
            if isinstance(plugin, str | os.PathLike):
                self._register(os.fspath(plugin), partial(_import_file, os.fspath(plugin)))
            else:
                self._register(getattr(plugin, "__name__", type(plugin).__name__), partial(lambda it: it, plugin))

    def add_format(
        self,
        name: str,
        target: str | type,
        *,
        summary: str = "",
        suffixes: Sequence[str] = (),
        magic: bytes | Sequence[bytes] = (),
        parts: Sequence[str] = (),
        refines: str | None = None,
        writes: bool = True,
        step_name: str | None = None,
        requires: Sequence[str] = (),
        extra: str | None = None,
    ) -> None:
        """Offer a format: a class, or "module:Class".

        `magic` is how its files may start; other files are then ruled out without importing it. `parts` are globs
        for names that its `locate` method leads back to their checkpoint. A format that `refines` another judges the
        tree that the other has parsed. `step_name` names a step of a new run, such as "checkpoint_{}".
        """
        entry = FormatEntry(name=name, target=target, origin=self._now.origin, summary=summary)
        entry.requires, entry.extra, entry.refines, entry.parts = _texts(requires), extra, refines, _texts(parts)
        entry.suffixes = [suffix.lower() for suffix in _texts(suffixes)]
        entry.magic = (magic,) if isinstance(magic, bytes) else tuple(magic)
        entry.writes = writes and (isinstance(target, str) or hasattr(target, "write"))
        entry.step_name = step_name or entry.step_name + "".join(entry.suffixes[:1])
        if not all(isinstance(each, bytes) for each in entry.magic):
            raise Error(f"the magic of '{name}' must be bytes")
        self._add(self.formats, entry)

    def add_transform(
        self,
        name: str,
        target: str | Callable[..., Any],
        *,
        summary: str = "",
        requires: Sequence[str] = (),
        extra: str | None = None,
    ) -> None:
        """Offer a transform: a factory, or "module:factory", whose typed signature is its options."""
        origin = self._now.origin
        entry = Entry(name=name, target=target, origin=origin, summary=summary, requires=_texts(requires), extra=extra)
        self._add(self.transforms, entry)

    def add_framework(
        self, name: str, target: str | type, *, modules: Sequence[str], summary: str = "", extra: str | None = None
    ) -> None:
        """Offer a bridge to live objects. It is consulted only once one of `modules` has been imported."""
        entry = FrameworkEntry(name=name, target=target, origin=self._now.origin, summary=summary, extra=extra)
        entry.modules, entry.requires = _texts(modules), _texts(modules)[:1]
        self._add(self.frameworks, entry)

    def add_filesystem(
        self,
        name: str,
        target: str | type,
        *,
        summary: str = "",
        requires: Sequence[str] = (),
        extra: str | None = None,
    ) -> None:
        """Offer an fsspec file system, made with `scheme=`, for `NAME+SCHEME://` and for schemes that fsspec lacks."""
        origin = self._now.origin
        entry = Entry(name=name, target=target, origin=origin, summary=summary, requires=_texts(requires), extra=extra)
        self._add(self.filesystems, entry)

    def add_pickle_type(
        self,
        name: str,
        *,
        fields: Sequence[str] | None = None,
        container: Literal["dict", "object"] | None = None,
        build: str | Callable[..., Any] | None = None,
    ) -> None:
        """Declare the pickled global "module.Name" to be plain data, in one of three ways.

        `fields` are a namedtuple's, which a pickle lacks. A `container` is a mapping that is made as `Name(dict)`, or
        an object that is only its attributes. These two may also be written. `build` is given the inert record of
        each use, and returns what stands for it or `NotImplemented`; its `name` may end in "*".
        """
        if [fields, container, build].count(None) != 2:
            raise Error(f"the pickled type '{name}' needs exactly one of fields=, container= and build=")
        entry = PickleType(name=name, target=build, origin=self._now.origin)
        entry.fields, entry.base = _texts(fields or ()), container if fields is None else "namedtuple"
        self._add(self.pickle_types, entry)

    def _register(self, origin: str, load: Callable[[], object]) -> None:
        """Run one plugin's hook apart from the others', and keep what it adds only if all goes well."""
        added: list[tuple[Table[Any], Entry]] = []
        self._now = _Registering(origin, added)
        try:
            plugin = load()
            if (wanted := getattr(plugin, "CKPORT_CONTRACT", CONTRACT)) > CONTRACT:
                raise Error(f"it needs plugin contract {wanted} and this ckport has {CONTRACT}; upgrade ckport")
            manager = pluggy.PluginManager(_NAME)
            manager.add_hookspecs(_Hooks)
            manager.register(plugin, origin)
            manager.check_pending()
            if not manager.hook.ckport_register.get_hookimpls():
                raise Error("it has no function ckport_register(registry) marked with @ckport.hookimpl")
            manager.hook.ckport_register(registry=self)
        except (Exception, SystemExit) as error:
            cause = " ".join((str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}").split())
            raise Error(f"the plugin {origin} was not loaded: {cause}.") from error
        finally:
            self._now = _Registering()
        for table, entry in added:
            self._add(table, entry)

    def _add(self, table: Table[E], entry: E) -> None:
        name = entry.name
        if not isinstance(name, str) or not name or any(c.isspace() or c in "@=" for c in name):
            raise Error(f"{name!r} cannot be the name of a {table.what}")
        if self._now.added is not None:
            self._now.added.append((table, entry))
            return
        contested = name in table or name in table.contested
        rivals = [rival for rival in table.values() if rival.name == name] if contested else []
        if not rivals:
            table[name] = entry
            return
        if (
            isinstance(entry, PickleType)
            and entry.base
            and vars(entry) | {"origin": ""} == vars(rivals[0]) | {"origin": ""}
        ):
            return  # two plugins may well both know one namedtuple
        table.contested.add(name)
        if name in table and rivals[0].origin != _NAME:  # neither has the better claim
            table[f"{name}@{rivals[0].origin}"] = table.pop(name)
        table[f"{name}@{entry.origin}"] = entry
        self.problems.append(
            f"the plugins {rivals[0].origin} and {entry.origin} both have a {table.what} '{name}'; "
            f"the latter's is '{name}@{entry.origin}'."
        )


@cache
def default_registry() -> Registry:
    return Registry()


def _texts(values: Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


def _import_file(path: str) -> object:
    """Import a file under its own stem where that is free, so that its "module:name" targets resolve."""
    path = os.path.abspath(os.path.expanduser(path))
    name = os.path.splitext(os.path.basename(path))[0]
    other = sys.modules.get(name) or ("." not in name and util.find_spec(name))
    if other and getattr(other, "__file__", getattr(other, "origin", None)) != path:
        name = f"_ckport_plugin_{abs(hash(path))}"
    spec = util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None or not os.path.isfile(path):
        raise Error("there is no such Python file")
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
