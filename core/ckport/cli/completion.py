"""Scripts with which shells complete the command line. shtab makes them from the parser."""

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from .._contract.registry import Registry

FLAG = "--print-completion"
SHELLS = ("bash", "zsh", "tcsh", "fish")

_NO_PATHS = ("SPEC", "KEY=VALUE", "NAME", "SIZE", "ADDRESS", "X", "N")


def is_asked_for(words: Sequence[str]) -> bool:
    """argparse also takes the flag with `=SHELL`, and any start of it."""
    flags = (word.partition("=")[0] for word in words)
    return any(flag.startswith("--p") and FLAG.startswith(flag) for flag in flags)


class PrintScript(Action):
    """Its `const` is the registry."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, shell: Any, flag: str | None = None) -> None:
        import shtab

        names = _names(self.const)
        for action in _arguments(parser):
            if action.dest in names:
                action.choices = names[action.dest]  # only for the script, since a spec has options after its name
            elif action.nargs != 0 and action.choices is None and action.metavar not in _NO_PATHS:
                vars(action)["complete"] = shtab.FILE
        print(shtab.complete(parser, shell))
        parser.exit()


def _names(registry: Registry) -> dict[str, list[str]]:
    """What to offer for the arguments that take no path."""
    return {
        "transform": list(registry.transforms),
        "src_format": list(registry.formats),
        "to": [name for name, entry in registry.formats.items() if entry.writes],
        "step": ["latest", "best"],
    }


def _arguments(parser: ArgumentParser) -> Iterator[Action]:
    for action in parser._actions:  # noqa: SLF001 (argparse has no public way to list them)
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from _arguments(command)
        else:
            yield action
