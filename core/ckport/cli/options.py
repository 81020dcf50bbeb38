"""The options that several commands share."""

import json
from argparse import ArgumentParser, Namespace

from .._contract.registry import Registry
from .._engine.request import Request
from .._io.location import Location, Place
from .._ir.errors import Error, explaining


def add_source(parser: ArgumentParser, name: str = "SRC", steps: str = "N|latest|best") -> None:
    parser.add_argument("src", metavar=name, help="a checkpoint or a run directory, by path or URL")
    add = parser.add_argument
    add("-t", "--transform", action="append", default=[], metavar="SPEC", help="a transform, such as 'cast bfloat16'")
    add("--from", dest="src_format", metavar="SPEC", help="the source's format and options; by default, detected")
    add("--step", metavar=steps, help="the step of a run directory; by default, the latest")
    add("--src-option", action="append", default=[], metavar="KEY=VALUE", help="a storage option for the source")
    add("--json", action="store_true", help="print one JSON object")


def request(arguments: Namespace, registry: Registry) -> Request:
    return Request(
        src=place(arguments.src, arguments.src_option, registry),
        format=arguments.src_format,
        step=arguments.step,
        transforms=arguments.transform,
        registry=registry,
    )


def place(text: str, options: list[str], registry: Registry) -> Place:
    """A path, with its storage options. A value is JSON if it can be, and otherwise text."""
    if not options:
        return text
    parsed = {}
    for key, equals, value in (option.partition("=") for option in options):
        if not equals:
            raise Error("a storage option is written KEY=VALUE.")
        try:
            parsed[key] = json.loads(value)
        except ValueError:
            parsed[key] = value
    with explaining("reach", f"{text.partition('://')[0]}://"):
        return Location(text, parsed, registry=registry)
