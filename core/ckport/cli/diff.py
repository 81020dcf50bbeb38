"""ckport diff"""

import dataclasses
from argparse import ArgumentParser, Namespace
from typing import Any

from .._contract.commands import Command
from .._engine.comparing.result import Change, Diff
from .._engine.comparing.sides import diff
from .._engine.progress import progress_bar
from . import options
from .inspect import plain


class DiffCommand(Command):
    def configure(self, parser: ArgumentParser) -> None:
        options.add_source(parser, "A")
        add = parser.add_argument
        add("dst", metavar="B", help="the checkpoint to compare it with; -t, --from and --step apply to A alone")
        add("--dst-option", action="append", default=[], metavar="KEY=VALUE", help="a storage option for B")
        add("--atol", type=float, metavar="X", help="compare numbers, not bits, and allow this absolute error")
        add("--rtol", type=float, metavar="X", help="compare numbers, and allow this error relative to B")

    def run(self, arguments: Namespace) -> int:
        other = options.place(arguments.dst, arguments.dst_option, self.registry)
        with progress_bar() as progress:
            found = diff(options.request(arguments, self.registry), other, arguments.atol, arguments.rtol, progress)
        if arguments.json:
            self.show_json(_as_json(found))
        else:
            self.show(str(found).split("\n"))
        return 1 if found else 0


def _as_json(found: Diff) -> dict[str, Any]:
    def changes(each: tuple[Change, ...]) -> list[dict[str, Any]]:
        return [{key: plain(value) for key, value in dataclasses.asdict(change).items()} for change in each]

    return {
        "equal": not found,
        "added": found.added,
        "removed": found.removed,
        "renamed": [{"from": old, "to": new} for old, new in found.renamed],
        "changed": changes(found.changed),
        "tolerated": changes(found.tolerated),
        "identical": found.identical,
    }
