"""The command line. Results go to stdout; progress, notes and errors go to stderr."""

import argparse
import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .. import __version__
from .._contract.commands import Command
from .._contract.entries import BUILT_IN, Entry
from .._contract.registry import Registry
from .._ir.display import abridged
from .._ir.errors import Error
from .._ir.notes import Notes, noting
from . import completion
from .flags import as_flag

_OWN_COMMANDS = {
    name: Entry(name=name, target=f"{__name__}.{name}:{name.capitalize()}Command", origin=BUILT_IN, summary=summary)
    for name, summary in {
        "convert": "write a checkpoint in another format or shape",
        "inspect": "show what a checkpoint holds",
        "diff": "compare two checkpoints of any formats",
        "plugins": "list the formats and transforms, or explain one",
    }.items()
}
# An index is many small objects that all stay alive, and searching them for cycles took a quarter of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 500_000


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which cleans up as Ctrl-C does."""


def _terminate(*_: object) -> None:
    raise _Terminated


def main(words: Sequence[str] | None = None) -> int:
    if words is None:  # the process is ours
        words = sys.argv[1:]
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the scheduler keeps every core busy by itself
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)  # nor need they be searched once more at exit
    common = _common_arguments().parse_known_args(words)[0]
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, _terminate) if on_main_thread else None
    try:
        return _run(words, common.plugin)
    except KeyboardInterrupt as interruption:
        Command.tell("interrupted")
        return 128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if common.debug:
            import traceback

            traceback.print_exc()
        if isinstance(error, Error):
            Command.tell(error.message, *error.details)
        else:
            Command.tell(f"unexpected {type(error).__name__}: {error}. Run again with --debug, and report it.")
        return 2
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def _run(words: Sequence[str], plugins: list[str]) -> int:
    with noting(Notes(as_flag)) as notes:
        registry = Registry(plugins)
        with _warning_of_problems(registry):
            arguments = _parser(words, registry).parse_args(words)
            status: int = arguments.run(arguments)
    for text in abridged(notes.texts):
        Command.tell(f"note: {text}")
    sys.stdout.flush()
    return status


@contextmanager
def _warning_of_problems(registry: Registry) -> Iterator[None]:
    """No plugin is imported just to be checked, so the faults of those that the command imports come after it."""
    first = registry.find_problems(load=False)
    for problem in first:
        Command.tell(f"warning: {problem}")
    for name in sorted(registry.commands.keys() & _OWN_COMMANDS.keys()):
        Command.tell(f"warning: the command {registry.commands[name]} was left out, since ckport has one of that name.")
    try:
        yield
    finally:
        for problem in registry.find_problems(load=False):
            if problem not in first:
                Command.tell(f"warning: {problem}")


def _common_arguments() -> argparse.ArgumentParser:
    """They are parsed first, since a plugin may add the very command."""
    parser = argparse.ArgumentParser("ckport", add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help="also load this plugin")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return parser


def _parser(words: Sequence[str], registry: Registry) -> argparse.ArgumentParser:
    """With the arguments of the command among the words. A script for completion needs those of every command."""
    parser = argparse.ArgumentParser(
        "ckport",
        description="Open, reshape and convert machine-learning checkpoints without their framework.",
        epilog="Exit status: 0 for success, 1 for a difference that was looked for, 2 for an error.",
    )
    parser.add_argument("--version", action="version", version=f"ckport {__version__}")
    parser.add_argument(
        completion.FLAG,
        action=completion.PrintScript,
        const=registry,
        choices=completion.SHELLS,
        help="print a script that makes the shell complete ckport's arguments",
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    commands = {
        **_OWN_COMMANDS,
        **{name: each for name, each in registry.commands.items() if name not in _OWN_COMMANDS},
    }
    chosen = next((word for word in words if word in commands), None)
    common = [_common_arguments()]
    for name, entry in commands.items():
        about = entry.summary and f"{entry.summary[0].upper()}{entry.summary[1:]}."
        listed = entry.summary.replace("%", "%%")  # argparse takes it for a format string
        subparser = subparsers.add_parser(name, help=listed, description=about, allow_abbrev=False, parents=common)
        if name == chosen or completion.is_asked_for(words):  # no other is imported
            command = entry.load()(registry)
            command.configure(subparser)
            subparser.set_defaults(run=command.run)
    return parser
