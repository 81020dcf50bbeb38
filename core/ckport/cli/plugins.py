"""ckport plugins"""

import inspect
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from .._contract.bound import read_options, write_options
from .._contract.commands import Command
from .._contract.entries import Entry, FormatEntry, Table
from .._contract.registry import Registry
from .._contract.specs import usage
from .._engine.transforming import transform_options
from .._ir.display import columns
from .._ir.errors import Error
from .._ir.matching import suggest


class PluginsCommand(Command):
    def configure(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", nargs="?", metavar="NAME", help="show this plugin's options and an example")

    def run(self, arguments: Namespace) -> int:
        self.show(_listing(self.registry) if arguments.name is None else _explanation(arguments.name, self.registry))
        return 0


def _tables(registry: Registry) -> list[Table[Any]]:
    return [
        registry.formats,
        registry.transforms,
        registry.frameworks,
        registry.stores,
        registry.archives,
        registry.filesystems,
        registry.commands,
    ]


def _listing(registry: Registry) -> Iterator[str]:
    for table in filter(None, _tables(registry)):
        yield f"{table.what.capitalize()}s"
        yield from columns([(f"  {name}", *_facts(table[name], registry)) for name in sorted(table)])
        yield ""
    if registry.maps:
        yield from ("Maps, by architecture and naming", *columns(_map_table(registry)), "")
    yield "`ckport plugins NAME` shows options and an example."


def _map_table(registry: Registry) -> list[tuple[str, ...]]:
    offered = {(each, entry.naming) for entry in registry.maps.values() for each in entry.architectures}
    namings = sorted({naming for _, naming in offered})
    rows = [
        (f"  {architecture}", *("x" if (architecture, naming) in offered else "." for naming in namings))
        for architecture in sorted({architecture for architecture, _ in offered})
    ]
    return [("", *namings), *rows]


def _facts(entry: Entry, registry: Registry) -> list[str]:
    abilities = ["read, write" if entry.writes else "read"] if isinstance(entry, FormatEntry) else []
    if lack := entry.missing():
        return [entry.origin, *abilities, "unavailable", f"{entry.summary} ({lack})"]
    if faults := _faults(entry, registry):
        return [entry.origin, *abilities, "faulty", " ".join(faults)]
    return [entry.origin, *abilities, "ready", entry.summary]


def _faults(entry: Entry, registry: Registry) -> list[str]:
    """Another's format is imported to see. The built-in ones are checked by their tests."""
    if not isinstance(entry, FormatEntry) or entry.is_built_in:
        return []
    return list(registry.faults(entry, load=True))


def _explanation(name: str, registry: Registry) -> Iterator[str]:
    names = [each for table in _tables(registry) for each in table]
    if name not in names:
        raise Error(f"no plugin offers '{name}'", remedy=suggest(name, names))
    if name in registry.formats:
        entry = registry.formats[name]
        yield f"--from '{usage(name, read_options(entry).values())}'"
        if entry.writes:
            yield f"--to '{usage(name, write_options(entry).values())}'"
        if entry.suffixes:
            yield f"Suffixes: {' '.join(entry.suffixes)}"
        yield from _about(entry)
    if name in registry.transforms:
        yield f"-t '{usage(name, transform_options(registry.transforms[name]).values())}'"
        yield from _about(registry.transforms[name])
    for table in _tables(registry):
        if name in table and table is not registry.formats and table is not registry.transforms:
            yield f"{table.what.capitalize()} from {table[name].origin}: {table[name].summary}"


def _about(entry: Entry) -> Iterator[str]:
    yield f"From: {entry.origin}" + (f" ({entry.missing()})" if entry.missing() else "")
    yield ""
    yield from (inspect.getdoc(entry.load()) or entry.summary).splitlines()
