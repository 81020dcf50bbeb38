"""The command line. Results go to stdout; progress, notes and errors go to stderr."""

import argparse
import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from .._errors import Error
from .._notes import collecting
from .._plugins.registry import Registry
from .terminal import tell

#: Each has a module here with `configure(parser)` and `run(arguments, registry)`, imported only when it is used.
_COMMANDS = {
    "convert": "write a checkpoint in another format or shape",
    "inspect": "show what a checkpoint holds",
    "diff": "compare two checkpoints of any formats",
    "migrate": "bring every checkpoint in a manifest up to date",
    "plugins": "list the formats and transforms, or explain one",
    "new-plugin": "start a plugin package from the template",
}
# An index is many small objects that all stay alive, and searching them for cycles took a quarter of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 500_000


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ckport",
        description="Open, reshape and convert machine-learning checkpoints without their framework.",
        epilog="Exit status: 0 for success, 1 for a difference that was looked for, 2 for an error.",
    )
    parser.add_argument("--version", action="version", version=f"ckport {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    chosen = next((word for word in words if word in _COMMANDS), None)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        if name == chosen:
            module = import_module(f".{name.replace('-', '_')}", __name__)
            module.configure(command)
            command.set_defaults(run=module.run)
        command.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help="also load this plugin")
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return parser


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which cleans up as Ctrl-C does."""


def _terminate(*_: object) -> None:
    raise _Terminated


def main(words: Sequence[str] | None = None) -> int:
    if words is None:  # the process is ours
        words = sys.argv[1:]
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)  # nor need they be searched once more at exit
    arguments = _parser(words).parse_args(words)
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, _terminate) if on_main_thread else None
    try:
        with collecting() as notes:
            registry = Registry(arguments.plugin)
            for problem in registry.problems:
                tell(f"warning: {problem}")
            status: int = arguments.run(arguments, registry)
        for text in notes:
            tell(f"note: {text}")
        sys.stdout.flush()
        return status
    except KeyboardInterrupt as interruption:
        tell("interrupted")
        return 128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if arguments.debug:
            import traceback

            traceback.print_exc()
        unexpected = f"unexpected {type(error).__name__}: {error}. Run again with --debug, and report it."
        tell(*((error.message, *error.details) if isinstance(error, Error) else [unexpected]))
        return 2
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
