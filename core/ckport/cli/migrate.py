"""ckport migrate"""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from .._errors import Error, explaining
from .._plugins.registry import Registry
from ..migrate import reports
from ..migrate.jobs import Outcome
from ..migrate.manifest import USUAL_NAME, Manifest
from ..migrate.running import Run
from .terminal import removals, show, show_json, tell


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("manifest", nargs="?", default=USUAL_NAME, metavar="MANIFEST", help=f"by default, {USUAL_NAME}")
    add("--check", action="store_true", help="write nothing, and exit 1 if a result is missing, stale or altered")
    add("--dry-run", action="store_true", help="write nothing, and name each file that would be replaced or pruned")
    add("--deep", action="store_true", help="hash remote files, rather than trust their size and ETag")
    add("--force", action="store_true", help="replace outputs that were edited, or that the lock does not know")
    where = parser.add_mutually_exclusive_group().add_argument
    where("-j", "--jobs", type=int, default=1, metavar="N", help="use this many local processes")
    where("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    add("--json", action="store_true", help="print one JSON object")
    add("--junit", metavar="FILE", help="also write a JUnit report")


def run(arguments: Namespace, registry: Registry) -> int:
    if arguments.jobs < 1:
        raise Error("--jobs must be at least 1.")
    if arguments.check and (arguments.force or arguments.dry_run):
        raise Error("--check writes nothing, so it takes no --force or --dry-run.")

    def progress(outcome: Outcome) -> None:
        for text in outcome.notes:
            tell(f"note: {outcome.key}: {text}")
        if not arguments.json and outcome.status not in ("current", "failed"):
            show(
                [
                    _line(outcome),
                    *(f"  {line}" for line in removals(outcome.replaced, outcome.pruned, arguments.dry_run)),
                ]
            )

    flags = {name: getattr(arguments, name) for name in ("check", "dry_run", "deep", "force", "jobs", "scheduler")}
    migration = Run(plugins=tuple(arguments.plugin), **flags)
    try:
        outcomes = migration.over(Manifest.read(arguments.manifest), registry, progress)
    except Error as error:  # CI must not show an earlier run's report, or none
        name = arguments.manifest
        refused = Outcome(key=name, source=name, status="failed", reason=str(error))
        _report(arguments, [refused])
        raise
    for outcome in outcomes:
        if outcome.status == "failed":
            first, *details = outcome.reason.split("\n  ")
            tell(first if outcome.source in first else f"{outcome.source}: {first}", *details)
    if arguments.json:
        show_json(reports.as_json(outcomes))
    else:
        show([*(_line(each) for each in outcomes if each.status == "failed"), f"{reports.summary(outcomes)}."])
    _report(arguments, outcomes)
    statuses = {outcome.status for outcome in outcomes}
    return 2 if "failed" in statuses else int(arguments.check and not statuses.isdisjoint(reports.DIFFERENCES))


def _line(outcome: Outcome) -> str:
    why = f": {outcome.reason}" if outcome.reason and outcome.status != "failed" else ""
    source = f" from {outcome.source}" if outcome.source != outcome.key else ""
    return f"{outcome.status:<9} {outcome.key}{source}{why}"


def _report(arguments: Namespace, outcomes: list[Outcome]) -> None:
    if arguments.junit:
        with explaining("write", arguments.junit):
            path = Path(arguments.junit).expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(reports.as_junit(outcomes))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with explaining("write", summary), open(summary, "a", encoding="utf-8") as file:
            file.write(reports.as_markdown(outcomes))
