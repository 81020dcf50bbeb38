"""ckport convert"""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from .._pipeline.converting import Conversion
from .._pipeline.report import Report
from .._pipeline.writing import Policy
from .._plugins.registry import Registry
from . import options
from .terminal import columns, counted, progress_bar, removals, show, show_json, size, tell


def configure(parser: ArgumentParser) -> None:
    options.add_source(parser, steps="N|latest|best|all")
    add = parser.add_argument
    add("dst", metavar="DST", help="where the result goes")
    add("--to", metavar="SPEC", help="its format and options; by default, the suffix decides")
    add("--dst-option", action="append", default=[], metavar="KEY=VALUE", help="a storage option for its URL")
    add("--like", metavar="REF", help="refuse a result whose paths, shapes or dtypes differ from this checkpoint's")
    add("--dry-run", action="store_true", help="show what each path becomes, and write nothing")
    add("--force", action="store_true", help="replace a checkpoint that is there")
    add("--strict", action="store_true", help="refuse to lose or change anything")
    add("--no-verify", action="store_true", help="do not read the result back")


def run(arguments: Namespace, registry: Registry) -> int:
    with progress_bar() as progress:
        report = Conversion(
            reading=options.reading(arguments, registry, arguments.like),
            dst=options.place(arguments.dst, arguments.dst_option, registry),
            format=arguments.to,
            dry_run=arguments.dry_run,
            policy=Policy(
                overwrite=arguments.force, verify=not arguments.no_verify, strict=arguments.strict, progress=progress
            ),
        ).run()
    for text in report.notes:
        tell(f"note: {text}")
    if arguments.json:
        show_json(dataclasses.asdict(report))
    else:
        show(_describe(report))
    return 0


def _describe(report: Report) -> Iterator[str]:
    yield from columns(
        [(" + ".join(old) or "(new)", "->", new or "(dropped)", what) for old, new, what in report.paths]
    )
    yield from removals(report.replaced, report.pruned, report.dry_run)
    for each in report.steps or [report]:
        facts = [each.format, counted(each.tensors, "tensor"), size(each.bytes)]
        if each.verified:
            facts.append("verified")
        if each.losses:
            facts.append(counted(len(each.losses), "loss"))
        yield f"{'Would write' if each.dry_run else 'Wrote'} {each.destination} from {each.source} ({', '.join(facts)})"
