"""ckport migrate"""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ckport import Command, Error

from ...messages import failing_at
from . import reports
from .jobs import Outcome
from .manifest import USUAL_NAME, Manifest
from .running import Run


class Migrate(Command):
    def configure(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("manifest", nargs="?", default=USUAL_NAME, metavar="MANIFEST", help=f"by default, {USUAL_NAME}")
        add("--check", action="store_true", help="write nothing, and exit 1 if a result is missing, stale or altered")
        add("--dry-run", action="store_true", help="write nothing, and name each file that would be replaced or pruned")
        add("--deep", action="store_true", help="hash remote files, rather than trust their size and ETag")
        add("--force", action="store_true", help="replace outputs that were edited, or are not in the lock")
        where = parser.add_mutually_exclusive_group().add_argument
        where("-j", "--jobs", type=int, default=1, metavar="N", help="use this many local processes")
        where("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")
        add("--json", action="store_true", help="print one JSON object")
        add("--junit", metavar="FILE", help="also write a JUnit report")

    def run(self, arguments: Namespace) -> int:
        if arguments.jobs < 1:
            raise Error("--jobs must be at least 1.")
        if arguments.check and (arguments.force or arguments.dry_run):
            raise Error("--check writes nothing, so it takes no --force or --dry-run.")

        def progress(outcome: Outcome) -> None:
            for text in outcome.notes:
                self.tell(f"note: {outcome.key}: {text}")
            if not arguments.json and outcome.status not in ("current", "failed"):
                self.show([_line(outcome)])
                self.show_removals(outcome.replaced, outcome.pruned, dry_run=arguments.dry_run)

        flags = {name: getattr(arguments, name) for name in ("check", "dry_run", "deep", "force", "jobs", "scheduler")}
        migration = Run(plugins=tuple(arguments.plugin), **flags)
        try:
            outcomes = migration.over(Manifest.read(arguments.manifest), self.registry, progress)
        except Error as error:  # CI must not show an earlier run's report, or none
            name = arguments.manifest
            refused = Outcome(key=name, source=name, status="failed", reason=str(error))
            _report(arguments, [refused])
            raise
        for outcome in outcomes:
            if outcome.status == "failed":
                first, *details = outcome.reason.split("\n  ")
                self.tell(first if outcome.source in first else f"{outcome.source}: {first}", *details)
        if arguments.json:
            self.show_json(reports.as_json(outcomes))
        else:
            self.show([*(_line(each) for each in outcomes if each.status == "failed"), f"{reports.summary(outcomes)}."])
        _report(arguments, outcomes)
        statuses = {outcome.status for outcome in outcomes}
        return 2 if "failed" in statuses else int(arguments.check and not statuses.isdisjoint(reports.DIFFERENCES))


def _line(outcome: Outcome) -> str:
    why = f": {outcome.reason}" if outcome.reason and outcome.status != "failed" else ""
    source = f" from {outcome.source}" if outcome.source != outcome.key else ""
    return f"{outcome.status:<9} {outcome.key}{source}{why}"


def _report(arguments: Namespace, outcomes: list[Outcome]) -> None:
    if arguments.junit:
        with failing_at(arguments.junit, "write"):
            path = Path(arguments.junit).expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(reports.as_junit(outcomes))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with failing_at(summary, "write"), open(summary, "a", encoding="utf-8") as file:
            file.write(reports.as_markdown(outcomes))
