"""ckport diff"""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from .._contract.commands import Command
from .._engine.comparing.result import Change, Diff
from .._engine.comparing.sides import diff
from .._ir.paths import Path, path_text, quote_path
from . import options
from .inspect import plain
from .terminal import columns


class DiffCommand(Command):
    def configure(self, parser: ArgumentParser) -> None:
        options.add_source(parser, "A")
        add = parser.add_argument
        add("dst", metavar="B", help="the checkpoint to hold it against; -t, --from and --step apply to A alone")
        add("--dst-option", action="append", default=[], metavar="KEY=VALUE", help="a storage option for its URL")
        add("--atol", type=float, metavar="X", help="compare numbers, not bits, and allow this absolute error")
        add("--rtol", type=float, metavar="X", help="likewise, and allow this error relative to B")

    def run(self, arguments: Namespace) -> int:
        other = options.place(arguments.dst, arguments.dst_option, self.registry)
        found = diff(options.request(arguments, self.registry), other, arguments.atol, arguments.rtol)
        if arguments.json:
            self.show_json(_as_json(found))
        else:
            self.show([*columns(list(_rows(found))), _summary(found)])
        return 1 if found else 0


def _name(path: Path) -> str:
    return path_text(path) or "(root)"


def _rows(found: Diff) -> Iterator[tuple[str, ...]]:
    yield from (("removed", _name(path)) for path in found.removed)
    yield from (("added", _name(path)) for path in found.added)
    for old, new in found.renamed:
        yield "renamed", _name(old), f"-> {_name(new)}: same bits under another name"
    yield from (("changed", _name(change.path), _describe(change)) for change in found.changed)


def _describe(change: Change) -> str:
    facts = [change.a if change.a == change.b else f"{change.a} -> {change.b}"]
    if change.differing is not None:
        facts.append(f"{change.differing:,} of {change.elements:,} differ")
    if change.max_abs is not None:
        facts.append(f"max abs error {change.max_abs:.3g}, max rel error {change.max_rel:.3g}")
    if change.same_as is not None:
        facts.append(f"same bits as {quote_path(change.same_as)} of A")
    return ", ".join(facts)


def _summary(found: Diff) -> str:
    counts = {name: len(getattr(found, name)) for name in ("removed", "added", "renamed", "changed")}
    facts = [f"{count:,} {name}" for name, count in counts.items() if count]
    if found.tolerated:
        largest = max(change.max_abs or 0 for change in found.tolerated)
        facts.append(f"{len(found.tolerated):,} within tolerance (max abs error {largest:.3g})")
    return f"{'Different' if found else 'Equal'}: {', '.join([*facts, f'{found.identical:,} identical'])}"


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
