"""ckport convert"""

import dataclasses
from argparse import ArgumentParser, Namespace

from .._contract.commands import Command
from .._engine.conversion import Conversion
from .._engine.progress import progress_bar
from .._engine.report import closing_line, path_rows
from .._ir.display import abridged, columns
from . import options
from .flags import as_flag


class ConvertCommand(Command):
    def configure(self, parser: ArgumentParser) -> None:
        options.add_source(parser, steps="N|latest|best|all")
        add = parser.add_argument
        add("dst", metavar="DST", help="where the result goes")
        add("--to", metavar="SPEC", help="DST's format and options; by default, the suffix decides")
        add("--dst-option", action="append", default=[], metavar="KEY=VALUE", help="a storage option for DST")
        add("--like", metavar="REF", help="refuse a result whose paths, shapes or dtypes differ from this checkpoint's")
        add("--dry-run", action="store_true", help="show what each path becomes, and write nothing")
        add("--force", action="store_true", help="replace an existing checkpoint")
        add("--strict", action="store_true", help="fail if anything would be lost")
        add("--no-verify", action="store_true", help="do not read the result back")
        add("--memory", metavar="SIZE", help="the memory budget, by default 256MB; more can be faster")
        add("--scheduler", metavar="ADDRESS", help="have this Dask scheduler's workers write the result's files")

    def run(self, arguments: Namespace) -> int:
        conversion = Conversion(
            options.place(arguments.src, arguments.src_option, self.registry),
            options.place(arguments.dst, arguments.dst_option, self.registry),
            transforms=arguments.transform,
            src_format=arguments.src_format,
            dst_format=arguments.to,
            step=arguments.step,
            like=arguments.like,
            registry=self.registry,
            memory=arguments.memory,
            spelling=as_flag,
        )
        with conversion, progress_bar() as progress:
            report = conversion.run(
                overwrite=arguments.force,
                verify=not arguments.no_verify,
                strict=arguments.strict,
                dry_run=arguments.dry_run,
                scheduler=arguments.scheduler,
                progress=progress,
            )
        for text in abridged(report.notes):
            self.tell(f"note: {text}")
        if arguments.json:
            self.show_json(dataclasses.asdict(report))
            return 0
        self.show(columns(path_rows(report)))
        self.show_removals(report.replaced, report.pruned, dry_run=report.dry_run)
        self.show(map(closing_line, report.steps or [report]))
        return 0
