"""A format with a user's options. Each method is called with just what its signature asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error
from .entries import FormatEntry
from .formats import Holds, Step
from .specs import Option, Word, bind, parse

if TYPE_CHECKING:
    from .._io.location import Location

Number = int | float

_SUPPLIED = ("context", "base", "step")  # the core fills these in, so they are no options
_CORE_READING = [
    Option("prefix", str, None),
    Option("record", bool, True),
    Option("partial", bool, False),
    Option("nested", bool, False),
    Option("names", Literal["file", "model"], "file"),
]
_ADDED_LATER = ("partial", "nested", "names")  # these names were free once, so a format's own option keeps its type
_CORE_WRITING = [Option("step", Number, None), Option("keep", int, None)]


def read_options(entry: FormatEntry | None) -> dict[str, Option]:
    return _options(entry, ("read", "steps"), _CORE_READING)


def write_options(entry: FormatEntry) -> dict[str, Option]:
    holds, core = entry.checked.holds, list(_CORE_WRITING)
    if "steps" not in entry.checked.methods:
        core.append(Option("prefix", str, None))
    if holds.sep is not None and holds.names:
        core.append(Option("sep", str, holds.sep))
    if not holds.ties:
        core.append(Option("ties", Literal["full", "once"], "full"))
    if holds.record:
        core.append(Option("record", bool, True))
    return _options(entry, ("prepare", "write", "read_back"), core)


def _options(entry: FormatEntry | None, names: Iterable[str], core: list[Option]) -> dict[str, Option]:
    methods = {} if entry is None else entry.checked.methods
    own = [option for name in names if name in methods for option in methods[name].parameters.values()]
    options = [Option(each.name, each.type, each.default) for each in own if each.name not in _SUPPLIED]
    taken = {option.name for option in options if option.name in _ADDED_LATER}
    core = [option for option in core if option.name not in taken]
    return {option.name: option for option in (*options, *core)}


def parse_options(
    name: str, words: list[Word], options: dict[str, Option], makers: Mapping[type, Callable[[str], Any]]
) -> dict[str, Any]:
    return {key: parse(name, options[key], texts[0], makers) for key, texts in bind(name, words, options).items()}


@dataclass(frozen=True)
class BoundFormat:
    """Every method is there. One that the format lacks does the usual thing, or gives None to leave it to the core."""

    entry: FormatEntry
    context: object
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def holds(self) -> Holds:
        return self.entry.checked.holds

    @property
    def has_layout(self) -> bool:
        """Whether it is a `RunLayout`."""
        return "steps" in self.entry.checked.methods

    @property
    def needs_step(self) -> bool:
        """Whether it writes nothing but steps of a run."""
        write = self.entry.checked.methods.get("write")
        return write is not None and "step" in write.parameters and write.parameters["step"].required

    @property
    def has_model_names(self) -> bool:
        """Whether it reads with names=model. Under contract 1, an option of that name could mean anything."""
        option = self.entry.checked.methods["read"].parameters.get("names")
        return option is not None and "model" in get_args(option.type)

    @property
    def can_sniff(self) -> bool:
        return self._has("sniff")

    def sniff(self, source: Location, base: Checkpoint | None = None) -> bool:
        return self.can_sniff and bool(self._call("sniff", source, base=base))

    def locate(self, source: Location) -> Location | None:
        return self._call("locate", source) if self._has("locate") else None

    def read(self, source: Location, base: Checkpoint | None) -> Checkpoint:
        return self._checkpoint("read", source, base=base)

    def files(self, source: Location) -> list[Location] | None:
        return list(self._call("files", source)) if self._has("files") else None

    def steps(self, directory: Location) -> list[Step]:
        return list(self._call("steps", directory) or ()) if self.has_layout else []

    def is_finished(self, source: Location, earlier: Iterable[Location]) -> bool:
        return not self._has("is_finished") or bool(self._call("is_finished", source, earlier))

    def prepare(self, ckpt: Checkpoint, target: Location, step: Number | None) -> Checkpoint:
        return self._checkpoint("prepare", ckpt, target, step=step) if self._has("prepare") else ckpt

    def write(self, ckpt: Checkpoint, target: Location, step: Number | None) -> Location | None:
        commit: Location | None = self._call("write", ckpt, target, step=step)
        return commit

    def read_back(self, ckpt: Checkpoint, target: Location, step: Number | None) -> Checkpoint | None:
        return self._checkpoint("read_back", ckpt, target, step=step) if self._has("read_back") else None

    def _has(self, name: str) -> bool:
        return name in self.entry.checked.methods

    def _checkpoint(self, name: str, *arguments: object, **supplied: object) -> Checkpoint:
        result = self._call(name, *arguments, **supplied)
        if not isinstance(result, Checkpoint):
            raise Error(f"{self} returned a {type(result).__name__}, not a Checkpoint.")
        return result

    def _call(self, name: str, *arguments: object, **supplied: object) -> Any:
        if not self._has(name):
            raise Error(f"{self} has no method {name}.")
        method, offered = self.entry.checked.methods[name], {**self.options, "context": self.context, **supplied}
        return method.function(*arguments, **{key: offered[key] for key in method.parameters if key in offered})

    def __str__(self) -> str:
        return f"the format {self.entry}"
