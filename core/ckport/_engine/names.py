"""Numbered names, and what they say: a step of a run, a piece of a checkpoint, or neither for sure."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .._contract.bound import Number
from .._contract.entries import FormatEntry
from .._contract.formats import Step
from .._contract.registry import Registry
from .._io.location import Location

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_SUFFIX = r"(?P<suffix>(?:\.[A-Za-z]\w*)*)"
# A minus is a sign only where it cannot be the prefix's own hyphen: model_-3, but ckpt-10.
_NAME = re.compile(rf"(?P<prefix>.*?)(?P<number>(?:(?<![^_=-])-)?{_NUMBER}){_SUFFIX}")
_STEP_WORD = r"(checkpoint|ckpt|chkpt|step|epoch|iter\w*|model)"
_NO_STEP = re.compile(r"(^|[._-])(tmp|temp|partial|part|incomplete|lock)($|[._-])|^\.|^__|\d-of-\d")
#: Prefixes that count nothing but the progress of training.
_COUNTS_STEPS = re.compile(
    r"#|(checkpoint|ckpt|chkpt|steps?|epoch|(?<![a-z])iter[a-z]*|snapshot|episode|update)[._=-]?$", re.IGNORECASE
)
#: Prefixes that trainers use for steps, and a few libraries for shards.
_USUALLY_STEPS = re.compile(r"(model[._=-]?)?", re.IGNORECASE)
_PIECE = re.compile(r"(?<![a-z])(rank|shard|part|partition|consolidated|tp|pp)[._=-]?(?P<number>\d+)", re.IGNORECASE)


class Name(NamedTuple):
    """A name of the form PREFIX NUMBER SUFFIX."""

    prefix: str
    digits: str
    suffix: str

    @property
    def number(self) -> Number:
        return parse_number(self.digits)


def parse_number(text: str) -> Number:
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def parse_name(name: str, registry: Registry) -> Name | None:
    match = _NAME.fullmatch(name) if len(name) < 256 and not _NO_STEP.search(name) else None
    if match is None:
        return None
    prefix, suffix = match["prefix"], match["suffix"]
    for naming in registry.step_namings.values():
        if (found := naming.load()(name.removesuffix(suffix))) is not None:
            pattern, digits = found
            return Name(pattern, digits, suffix)
    # resnet18 and resnet50 are not two steps of a run.
    if prefix[-1:].isalpha() and not re.search(rf"{_STEP_WORD}$", prefix, re.IGNORECASE):
        return None
    return Name(prefix, match["number"], suffix)


def number_in(name: str, registry: Registry) -> Number | None:
    """The step that a checkpoint's own name tells, when it is opened alone."""
    parsed = parse_name(name, registry)
    if parsed is None or not re.search(rf"^$|#|{_STEP_WORD}[._=-]?$", parsed.prefix, re.IGNORECASE):
        return None
    return parsed.number


def other_pieces(place: Location) -> list[str]:
    """The names beside `place` that differ from it only in a rank's or a shard's number."""
    for match in _PIECE.finditer(place.name):
        before, after = place.name[: match.start("number")], place.name[match.end("number") :]
        sibling = re.compile(rf"{re.escape(before)}(\d+){re.escape(after)}")
        numbers = {name: int(found[1]) for name in place.parent.names() if (found := sibling.fullmatch(name))}
        # lora_rank_8 and lora_rank_16 are two adapters, and tp1 and tp2 two exports.
        may_count_from_one = match[1].lower() not in ("tp", "pp")
        if len(numbers) > 1 and (0 in numbers.values() or (may_count_from_one and _counts_up(numbers.values()))):
            return [name for name in numbers if name != place.name]
    return []


def _counts_up(numbers: Collection[Number | None]) -> bool:
    """Whether the numbers are 0, 1, 2… or 1, 2, 3…, as those of a checkpoint's pieces are."""
    count = len(numbers)
    return count > 1 and set(numbers) in (set(range(count)), set(range(1, count + 1)))


@dataclass
class Series:
    """The entries of a directory that differ only in their number, newest first."""

    prefix: str
    suffix: str
    steps: list[Step]
    width: int  # the digits that numbers are padded to
    format: FormatEntry

    @property
    def is_named_as_steps(self) -> bool:
        """False for the likes of fold_1 and resnet_50, which may be steps or separate models."""
        if not self.prefix and self.steps[0].location.is_dir():  # 1/ and 2/ are as often seeds or versions
            return self.format.step_name == "{}"
        return bool(_COUNTS_STEPS.search(self.prefix) or _USUALLY_STEPS.fullmatch(self.prefix))

    @cached_property
    def may_be_pieces(self) -> bool:
        """Whether only the members' contents can tell that they are not the pieces of one checkpoint."""
        return not _COUNTS_STEPS.search(self.prefix) and _counts_up([step.number for step in self.steps])

    @cached_property
    def _names(self) -> dict[Number | None, str]:
        return {step.number: step.location.name for step in reversed(self.steps)}

    def name(self, step: Number) -> str:
        """The name that a step has, or would get."""
        if step in self._names:
            return self._names[step]
        digits = f"{step:0{self.width}d}" if isinstance(step, int) else str(step)
        return f"{self.prefix}{digits}{self.suffix}"

    def __str__(self) -> str:
        return f"{self.prefix}*{self.suffix}"
