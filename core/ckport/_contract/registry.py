"""The registry, to which each plugin's one hook adds what it offers."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import metadata, util
from typing import Any, Literal

import pluggy

from .._ir.data import Data
from .._ir.errors import Error
from .._ir.matching import suggest
from . import checking
from .entries import (
    BUILT_IN,
    ArchiveEntry,
    E,
    Entry,
    FormatEntry,
    FrameworkEntry,
    MapEntry,
    PickleType,
    StoreEntry,
    Table,
)
from .stores import Member

#: Grows when the plugin interface gains something. A plugin that needs a newer one sets `CKPORT_CONTRACT`.
CONTRACT = 2

_NAME = "ckport"  # of the hooks and of the entry-point group
hookimpl = pluggy.HookimplMarker(_NAME)


class _Hooks:
    @pluggy.HookspecMarker(_NAME)
    def ckport_register(self, registry: Registry) -> None:
        """Add formats, transforms, stores, commands and the rest to `registry`."""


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
        self.stores: Table[StoreEntry] = Table("store")
        self.archives: Table[ArchiveEntry] = Table("archive")
        self.commands: Table[Entry] = Table("command")
        self.step_namings: Table[Entry] = Table("naming of steps")
        self.maps: Table[MapEntry] = Table("map")
        self.matchers: Table[Entry] = Table("matcher")
        self.diagnoses: Table[Entry] = Table("diagnosis")
        self._problems: list[str] = []  # that registering has met
        self._origin = "your program"
        self._is_yielding = False
        self._pending: list[tuple[Table[Any], Entry]] | None = None  # what the plugin that is registering has added
        points = metadata.entry_points(group=_NAME) if installed else ()
        found = [(point.dist.name if point.dist else point.name, point) for point in points]
        for origin, point in sorted(found, key=lambda each: (each[0] != BUILT_IN, each[0], each[1].name)):
            try:
                self._register(origin, point.load)
            except Error as error:
                self._problems.append(str(error))
        for plugin in plugins:
            if isinstance(plugin, str | os.PathLike):
                self._register(os.fspath(plugin), partial(_import_file, os.fspath(plugin)))
            else:
                self._register(getattr(plugin, "__name__", type(plugin).__name__), partial(_itself, plugin))

    @property
    def problems(self) -> list[str]:
        """What was left out, and what is wrong with a plugin's formats. They are imported to see."""
        return self.find_problems(load=True)

    @contextmanager
    def yielding(self) -> Iterator[None]:
        """What is added inside gives way, without a warning, to another plugin that has its name or claims its files.

        So ckport can gain a format or a transform that a plugin has long offered, and that plugin works as before.
        """
        outside, self._is_yielding = self._is_yielding, True
        try:
            yield
        finally:
            self._is_yielding = outside

    def add_format(
        self,
        name: str,
        target: str | type,
        *,
        summary: str = "",
        suffixes: Sequence[str] = (),
        yielding_suffixes: Sequence[str] = (),
        magic: bytes | Sequence[bytes] = (),
        parts: Sequence[str] = (),
        refines: str | None = None,
        writes: bool = True,
        step_name: str | None = None,
        requires: Sequence[str] = (),
        extra: str | None = None,
        last_resort: bool = False,
    ) -> None:
        """Offer a format: a class, or "module:Class".

        `magic` is how its files may start; other files are then ruled out without importing it. `parts` are globs
        for names that its `locate` method leads back to their checkpoint. A format that `refines` another judges the
        tree that the other has parsed. `step_name` names a step of a new run, such as "checkpoint_{}".
        A `last_resort` is tried only on a directory that no other format claims and that is no run.
        """
        entry = FormatEntry(name=name, target=target, origin=self._origin, summary=summary)
        entry.requires, entry.extra, entry.refines, entry.parts = _texts(requires), extra, refines, _texts(parts)
        entry.yielding_suffixes = [suffix.lower() for suffix in _texts(yielding_suffixes)]
        entry.suffixes = [*(suffix.lower() for suffix in _texts(suffixes)), *entry.yielding_suffixes]
        entry.magic, entry.last_resort = _magic(name, magic), last_resort
        entry.writes = writes and (isinstance(target, str) or checking.has(target, "write"))
        entry.step_name = step_name or entry.step_name + "".join(entry.suffixes[:1])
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
        origin = self._origin
        entry = Entry(name=name, target=target, origin=origin, summary=summary, requires=_texts(requires), extra=extra)
        self._add(self.transforms, entry)

    def add_framework(
        self,
        name: str,
        target: str | type,
        *,
        modules: Sequence[str],
        summary: str = "",
        extra: str | None = None,
        boxes: Sequence[str] = (),
    ) -> None:
        """Offer a `Framework`. It is consulted only once one of `modules` has been imported.

        An object whose only field is one of `boxes` merely wraps an array, and `like` accepts the array in its place.
        """
        entry = FrameworkEntry(name=name, target=target, origin=self._origin, summary=summary, extra=extra)
        entry.modules, entry.requires = _texts(modules), _texts(modules)[:1]
        entry.boxes = _texts(boxes)
        self._add(self.frameworks, entry)

    def add_store(
        self,
        name: str,
        target: str | type,
        *,
        summary: str = "",
        has_hosts: bool = True,
        requires: Sequence[str] = (),
        extra: str | None = None,
    ) -> None:
        """Offer a `Store` for the URLs `NAME://…`, or with the name "*" for any scheme that has none.

        Unless its URLs start with a host, as opposed to a bucket, a source's storage options serve any of them.
        """
        entry = StoreEntry(name=name, target=target, origin=self._origin, summary=summary, has_hosts=has_hosts)
        entry.requires, entry.extra = _texts(requires), extra
        self._add(self.stores, entry)

    def add_archive(
        self,
        name: str,
        target: str | Callable[[Data], Iterable[Member]],
        *,
        magic: bytes | Sequence[bytes],
        offset: int = 0,
        suffixes: Sequence[str] = (),
        summary: str = "",
    ) -> None:
        """Offer a type of archive as a read-only store: a function from a file's bytes to its members.

        It gets the files that have `magic` at `offset`, perhaps under compression, and that no format claims.
        """
        entry = ArchiveEntry(name=name, target=target, origin=self._origin, summary=summary, offset=offset)
        entry.magic, entry.suffixes = _magic(name, magic), [suffix.lower() for suffix in _texts(suffixes)]
        self._add(self.archives, entry)

    def add_command(self, name: str, target: str | type, *, summary: str = "") -> None:
        """Offer a `Command`, as `ckport NAME`."""
        self._add(self.commands, Entry(name=name, target=target, origin=self._origin, summary=summary))

    def add_step_naming(self, name: str, target: str | Callable[[str], tuple[str, str] | None]) -> None:
        """Offer a function that finds the step in file names with several numbers.

        It is given a name without its suffixes. It returns the name with "#" for each number that changes from step to
        step, and the step's digits; or None.
        """
        self._add(self.step_namings, Entry(name=name, target=target, origin=self._origin))

    def add_map(self, name: str, file: str | os.PathLike[str], *, naming: str, architectures: Sequence[str]) -> None:
        """Offer a map file to `port`. Its right side is `naming`, and `architectures` are the models that it is for."""
        entry = MapEntry(name=name, target=os.path.abspath(file), origin=self._origin, naming=naming)
        entry.architectures = _texts(architectures)
        self._add(self.maps, entry)

    def add_matcher(self, name: str, target: str | Callable[..., Iterable[tuple[Any, Any]]]) -> None:
        """Offer a function that says which tensors belong together when a checkpoint does not fit its template.

        It is given the unexpected tensors and the missing ones, each by path, and yields pairs of those paths.
        """
        self._add(self.matchers, Entry(name=name, target=target, origin=self._origin))

    def add_diagnosis(self, name: str, target: str | Callable[[Any], Error | None]) -> None:
        """Offer a function that says what a file or directory is when no format reads it.

        It is given the `Location`, and returns the `Error` to show, or None if it does not know either.
        """
        self._add(self.diagnoses, Entry(name=name, target=target, origin=self._origin))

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
        origin = self._origin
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
        entry = PickleType(name=name, target=build, origin=self._origin)
        entry.fields, entry.base = _texts(fields or ()), container if fields is None else "namedtuple"
        self._add(self.pickle_types, entry)

    def find_problems(self, *, load: bool) -> list[str]:
        """For the core. The built-in formats are checked by their tests."""
        others = [entry for entry in self.formats.values() if not entry.is_built_in]
        return [*self._problems, *(fault for entry in others for fault in self.faults(entry, load=load))]

    def faults(self, entry: FormatEntry, *, load: bool) -> Iterator[str]:
        """For the core: what is wrong with a format. Unless `load`, its code is looked at only if it is imported."""
        if entry.refines is not None and entry.refines not in self.formats:
            hint = suggest(entry.refines, self.formats)
            yield f"the format {entry} refines '{entry.refines}', but there is no such format. {hint}"
        if (load or entry.is_imported) and not entry.missing():
            try:
                target = entry.load()
            except Error as error:
                yield f"the format {error}"
            else:
                yield from (f"the format {entry} {fault}" for fault in checking.faults(target))

    def _register(self, origin: str, load: Callable[[], object]) -> None:
        """Run one plugin's hook apart from the others', and keep what it adds only if all goes well."""
        added: list[tuple[Table[Any], Entry]] = []
        outside, self._origin, self._pending = self._origin, origin, added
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
            self._origin, self._pending = outside, None
        for table, entry in added:
            self._add(table, entry)

    def _add(self, table: Table[E], entry: E) -> None:
        name = entry.name
        if not isinstance(name, str) or not name or any(c.isspace() or c in "@=" for c in name):
            raise Error(f"{name!r} cannot be the name of a {table.what}")
        entry.yields = entry.yields or self._is_yielding
        if self._pending is not None:
            self._pending.append((table, entry))
        elif clash := table.add(entry):
            self._problems.append(clash)


@cache
def default_registry() -> Registry:
    return Registry()


def _itself(plugin: object) -> object:
    return plugin


def _texts(values: Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


def _magic(name: str, magic: bytes | Sequence[bytes]) -> tuple[bytes, ...]:
    found = (magic,) if isinstance(magic, bytes) else tuple(magic)
    if not all(isinstance(each, bytes) for each in found):
        raise Error(f"the magic of '{name}' must be bytes")
    return found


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
