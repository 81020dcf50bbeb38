"""What a command implements, and the terminal that it talks to."""

import json
import sys
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from .._ir.text import printable
from .registry import Registry

_LISTED = 200  # removed files


class Command(ABC):
    """A subcommand of `ckport`. An `Error` that it raises is shown, and gives the exit status 2."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    @abstractmethod
    def configure(self, parser: ArgumentParser, /) -> None:
        """Add its arguments. --plugin and --debug are there already."""

    @abstractmethod
    def run(self, arguments: Namespace, /) -> int:
        """Returns the exit status."""

    @staticmethod
    def show(lines: Iterable[str]) -> None:
        """Print results. Control characters are escaped, since the text may be from a file."""
        _write(sys.stdout, lines)

    @staticmethod
    def show_json(value: Any) -> None:
        print(json.dumps(value, allow_nan=False))

    @staticmethod
    def show_removals(replaced: Sequence[str], pruned: Sequence[str], *, dry_run: bool) -> None:
        """Print a line for each file of a `Report` that went, or would."""
        verbs = ("Would replace", "Would prune") if dry_run else ("Replaced", "Pruned")
        for verb, names in zip(verbs, (replaced, pruned), strict=True):
            Command.show(f"{verb} {name}" for name in names[:_LISTED])
            if rest := names[_LISTED:]:
                Command.show([f"{verb} {len(rest):,} more, from {rest[0]} to {rest[-1]}, which --json lists"])

    @staticmethod
    def tell(message: str, *details: str) -> None:
        """Print a note or an error."""
        _write(sys.stderr, [f"ckport: {message}", *(f"  {line}" for line in details)])


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    encoding, text = stream.encoding or "utf-8", "".join(f"{printable(line)}\n" for line in lines)
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
