"""A run's outcomes for programs and for CI. In each form, a name from a file stays text."""

import re
from collections import Counter
from typing import Any, get_args

from ckport.text import printable

from .jobs import Outcome, Status

DIFFERENCES = ("missing", "stale", "altered")
_MOST_ROWS = 200  # GitHub drops a summary of over 1 MiB
_MOST_LETTERS = 600


def counts(outcomes: list[Outcome]) -> dict[str, int]:
    found = Counter(outcome.status for outcome in outcomes)
    return {status: found[status] for status in get_args(Status)}


def summary(outcomes: list[Outcome]) -> str:
    words = {"current": "up to date"}
    return ", ".join(f"{n:,} {words.get(status, status)}" for status, n in counts(outcomes).items() if n)


def as_json(outcomes: list[Outcome]) -> dict[str, Any]:
    results = [
        {
            "destination": outcome.key,
            "source": outcome.source,
            "status": outcome.status,
            "reason": outcome.reason,
            "notes": list(outcome.notes),
            "replaced": list(outcome.replaced),
            "pruned": list(outcome.pruned),
        }
        for outcome in outcomes
    ]
    return {"counts": counts(outcomes), "results": results}


def as_junit(outcomes: list[Outcome]) -> bytes:
    from xml.etree import ElementTree as xml

    found = counts(outcomes)
    totals = {"tests": len(outcomes), "failures": sum(found[each] for each in DIFFERENCES), "errors": found["failed"]}
    attributes = {"name": "ckport migrate", **{key: str(count) for key, count in totals.items()}}
    root = xml.Element("testsuites", attributes)
    suite = xml.SubElement(root, "testsuite", attributes)
    for outcome in outcomes:
        case = xml.SubElement(suite, "testcase", classname=printable(outcome.source), name=printable(outcome.key))
        if outcome.status in (*DIFFERENCES, "failed"):
            tag, reason = "error" if outcome.status == "failed" else "failure", printable(outcome.reason)
            xml.SubElement(case, tag, type=outcome.status, message=reason).text = reason
        if outcome.notes:
            xml.SubElement(case, "system-out").text = "\n".join(map(printable, outcome.notes))
    xml.indent(root)
    return bytes(xml.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def as_markdown(outcomes: list[Outcome]) -> str:
    worst_first = get_args(Status)[::-1]
    shown = sorted((o for o in outcomes if o.status != "current"), key=lambda o: worst_first.index(o.status))
    lines = ["### ckport migrate", "", f"{summary(outcomes)}.", ""]
    if shown:
        lines += ["| Status | Result | Source | Why |", "|---|---|---|---|"]
        lines += [
            f"| {o.status} | {_cell(o.key)} | {_cell(o.source)} | {_cell(o.reason)} |" for o in shown[:_MOST_ROWS]
        ]
        lines += ["", f"And {len(shown) - _MOST_ROWS:,} more.", ""] if len(shown) > _MOST_ROWS else [""]
    return "\n".join(lines) + "\n"


def _cell(text: str) -> str:
    """Text in which no character is markup. Inside <code>, GitHub makes no links, mentions or emoji either."""
    escaped = re.sub(r"[&<>\"|`*\[\]\\~$!@:]|\b_+|_+\b", _entities, printable(text)[:_MOST_LETTERS])
    return f"<code>{escaped}</code>" if text else ""


def _entities(match: re.Match[str]) -> str:
    return "".join(f"&#{ord(letter)};" for letter in match[0])
