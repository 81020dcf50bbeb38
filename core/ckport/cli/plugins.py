"""ckport plugins"""

import inspect
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from .._errors import Error, suggest
from .._pipeline.transforming import transform_options
from .._plugins.calling import read_options, write_options
from .._plugins.registry import Entry, FormatEntry, Registry, Table
from .._plugins.specs import usage
from .terminal import columns, show


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this one's options and an example")


def run(arguments: Namespace, registry: Registry) -> int:
    show(_listing(registry) if arguments.name is None else _explanation(arguments.name, registry))
    return 0


def _listing(registry: Registry) -> Iterator[str]:
    tables: list[Table[Any]] = [registry.formats, registry.transforms, registry.frameworks, registry.filesystems]
    for table in filter(None, tables):
        yield f"{table.what.capitalize()}s"
        yield from columns([(f"  {name}", *_facts(table[name])) for name in sorted(table)])
        yield ""
    yield "`ckport plugins NAME` shows options and an example."


def _facts(entry: Entry) -> list[str]:
    abilities = ["read, write" if entry.writes else "read"] if isinstance(entry, FormatEntry) else []
    lack = entry.missing()
    return [
        entry.origin,
        *abilities,
        "unavailable" if lack else "ready",
        f"{entry.summary} ({lack})" if lack else entry.summary,
    ]


def _explanation(name: str, registry: Registry) -> Iterator[str]:
    if name not in registry.formats and name not in registry.transforms:
        raise Error(
            f"there is no format or transform '{name}'. {suggest(name, [*registry.formats, *registry.transforms])}"
        )
    if name in registry.formats:
        entry = registry.formats[name]
        yield f"--from '{usage(name, read_options(entry).values())}'"
        if entry.writes:
            yield f"--to '{usage(name, write_options(entry).values())}'"
        yield from [f"Suffixes: {' '.join(entry.suffixes)}"] * bool(entry.suffixes)
        yield from _about(entry)
    if name in registry.transforms:
        yield f"-t '{usage(name, transform_options(registry.transforms[name]).values())}'"
        yield from _about(registry.transforms[name])


def _about(entry: Entry) -> Iterator[str]:
    yield f"From: {entry.origin}" + (f" ({entry.missing()})" if entry.missing() else "")
    yield ""
    yield from (inspect.getdoc(entry.load()) or entry.summary).splitlines()
