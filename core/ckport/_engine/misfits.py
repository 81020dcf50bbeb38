"""Saying how a checkpoint differs from its template, in one line for all the layers that differ alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._contract.registry import Registry
from .._ir import layers
from .._ir.checkpoint import Checkpoint
from .._ir.errors import Error
from .._ir.matching import Matcher
from .._ir.paths import Path, path_text, quote_path, untyped
from .._ir.tensor import Tensor
from .._ir.text import some
from .._ir.tree import describe

Stray = tuple[Path, Any]
Wrong = tuple[Path, Any, Any]  # what the checkpoint has, and what the template has

_LISTED = 100  # lines of each kind


@dataclass
class Misfits:
    missing: list[Stray] = field(default_factory=list)
    unexpected: list[Stray] = field(default_factory=list)
    wrong_shape: list[Wrong] = field(default_factory=list)
    wrong_dtype: list[Wrong] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.wrong_shape or self.wrong_dtype)

    def error(self, ckpt: Checkpoint, wanted: Checkpoint, registry: Registry) -> Error:
        kinds = {
            "missing": len(self.missing),
            "unexpected": len(self.unexpected),
            "of the wrong shape": len(self.wrong_shape),
            "of the wrong dtype": len(self.wrong_dtype),
        }
        counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        pairs = self._pairs(registry)
        details = [
            *_strays("missing", self.missing, [pair[::-1] for pair in pairs], self.unexpected, ckpt),
            *_strays("unexpected", self.unexpected, pairs, self.missing, wanted),
            *_wrong("wrong shape", self.wrong_shape),
            *_wrong("wrong dtype", self.wrong_dtype),
        ]
        subject = wanted.metadata.source or "the template"
        return Error(f"it does not fit {subject}: {counts}", details, remedy=self._remedy(ckpt, registry))

    def _pairs(self, registry: Registry) -> list[tuple[Path, Path]]:
        """Unexpected and missing tensors that belong together, according to the first matcher that finds any."""
        ours, theirs = (
            {p: leaf for p, leaf in each if type(leaf) is Tensor} for each in (self.unexpected, self.missing)
        )
        for matcher in reversed(list(registry.matchers.values())) if ours and theirs else ():
            if pairs := list(matcher.load()(ours, theirs)):
                return pairs
        return []

    def _remedy(self, ckpt: Checkpoint, registry: Registry) -> str:
        missing, unexpected = ({untyped(path) for path, _ in each} for each in (self.missing, self.unexpected))
        for sep in "./":
            for flat, nested, transform in ((unexpected, missing, "split"), (missing, unexpected, "join")):
                if any(tuple(sep.join(path).split(sep)) in nested for path in flat):
                    return f"One side has names that are joined by '{sep}': apply the transform '{transform} {sep}'."
        remedies = {
            "rename": missing and unexpected,
            "merge": missing,
            "drop": unexpected,
            "transpose, reshape": self.wrong_shape,
            "cast": self.wrong_dtype,
        }
        can_draft = missing and unexpected and "map" in registry.commands
        drafting = " `ckport map SRC TEMPLATE` drafts a map between the two." if can_draft else ""
        helpful = ", ".join(name for name, needed in remedies.items() if needed)
        return f"Transforms that may help: {helpful}.{drafting}{self._smaller_template(ckpt)}"

    def _smaller_template(self, ckpt: Checkpoint) -> str:
        """Advice for when one whole part of the template is missing, such as a trained model's optimizer."""
        parts = {path[:1] for path, _ in self.missing if len(path) > 1}
        if self.unexpected or len(parts) != 1 or untyped(part := parts.pop()) in {untyped(path[:1]) for path in ckpt}:
            return ""
        return f" If {quote_path(part)} is not wanted, convert the template with 'drop {path_text(part)}' and use that."


def _strays(
    word: str, strays: list[Stray], pairs: list[tuple[Path, Path]], others: list[Stray], other_side: Checkpoint
) -> Iterator[str]:
    partners: dict[Path, list[Path]] = {}
    for path, partner in pairs:
        partners.setdefault(path, []).append(partner)
    lines: dict[object, list[Stray]] = {}
    for path, leaf in strays:
        alike = _unnumbered(path), _brief(leaf), frozenset(map(_unnumbered, partners.get(path, ())))
        lines.setdefault(alike, []).append((path, leaf))
    paired = {partner for _, partner in pairs}
    spare = [path for path, _ in others if path not in paired] if others else other_side
    names = Matcher(map(path_text, spare if strays else ()))
    for members in list(lines.values())[:_LISTED]:
        paths, leaf = [path for path, _ in members], members[0][1]
        if likely := [partner for path in paths for partner in partners.get(path, ())]:
            names_by_layer = (f"'{layers.folded(each)}'" for each in layers.by_layer(map(path_text, likely)))
            hint = f"; the best match is {some(names_by_layer, 4)}"
        elif close := names.nearest(path_text(paths[0]), cutoff=0):
            hint = f"; the nearest name is '{close}'"
        else:
            hint = ""
        yield f"{word}: {_folded(paths)} ({_brief(leaf)}){hint}"
    yield from _more(word, list(lines.values()))


def _wrong(word: str, wrong: list[Wrong]) -> Iterator[str]:
    lines: dict[tuple[object, str, str], list[Path]] = {}
    for path, ours, theirs in wrong:
        lines.setdefault((_unnumbered(path), _brief(ours), _brief(theirs)), []).append(path)
    # Two layers that have changed places each have the shape that the other wants.
    holders: dict[str, dict[str, list[Path]]] = {}
    for (_, has, _), paths in lines.items():
        holders.setdefault(has, {})[path_text(paths[0])] = paths
    names = {has: Matcher(each) for has, each in holders.items()}
    for (_, has, wants), paths in list(lines.items())[:_LISTED]:
        close = names[wants].nearest(path_text(paths[0]), cutoff=0) if wants in names else None
        is_news = close is not None and holders[wants][close] is not paths
        hint = f"; the nearest name that has that is {_folded(holders[wants][close])}" if close and is_news else ""
        yield f"{word}: {_folded(paths)} is {has}, not {wants}{hint}"
    yield from _more(word, list(lines.values()))


def _unnumbered(path: Path) -> tuple[str, ...]:
    return layers.unnumbered(path_text(path))


def _folded(paths: list[Path]) -> str:
    return quote_path(paths[0]) if len(paths) == 1 else f"'{layers.folded(list(map(path_text, paths)))}'"


def _brief(leaf: Any) -> str:
    return describe(leaf)[:60]


def _more(word: str, lines: Sequence[Sequence[object]]) -> list[str]:
    return [f"{word}: {sum(map(len, lines[_LISTED:])):,} more"] if lines[_LISTED:] else []
