"""`rename`, and its files of rules."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ckport import Checkpoint, Error, Location, Path, Transform, parse_path, path_text, quote_path

from ..gguf_blocks import is_label
from ..messages import failing_at, listed
from ..text_files import decode_text_file
from .common import located, retyped

_WORD = re.compile(r"""#.*|"[^"]*"(?!\S)|'[^']*'(?!\S)|\S+""")
_LARGEST = 1 << 24  # a larger file is a checkpoint that was named by mistake


@dataclass(frozen=True)
class _Rule:
    regex: re.Pattern[str]
    new: str
    where: str  # how a message about it starts

    @classmethod
    def parse(cls, regex: str, new: str, where: str = "") -> "_Rule":
        try:
            compiled = re.compile(regex)
        except re.error as error:
            raise Error(f"{where}'{regex}' is not a regular expression: {error}.") from None
        try:
            compiled.sub(new, "")
        except (re.error, IndexError) as error:
            raise Error(
                f"{where}'{new}' cannot replace '{regex}': {error}", remedy="Groups are \\1 or \\g<name>."
            ) from None
        return cls(compiled, new, where)

    def applied(self, text: str, *, is_bytes: bool) -> str | None:
        """None if it does not match. GGUF's blocks go by their tensor's name, so that `weight$` finds them too."""
        name, _, last = text.rpartition("/")
        if is_bytes and name and is_label(last) and self.regex.search(name):
            return f"{self.regex.sub(self.new, name)}/{last}"
        return self.regex.sub(self.new, text) if self.regex.search(text) else None


def rename(
    regex: str | None = None, new: str | None = None, *, rules: Location | None = None, optional: bool = False
) -> Transform:
    r"""Rewrite the text of every path with Python's `re.sub(REGEX, NEW, path)`.

    rules= names a file with one `REGEX NEW` a line. Each rule works on the result of those above it.

    Example: -t 'rename ^layer(\d+)\. blocks/\1/'
    """
    if rules is not None and regex is None and new is None:
        parsed = list(_read(rules))
        if not parsed:
            raise Error(f"{rules} has no rules", remedy="Write one 'REGEX NEW' a line.")
    elif rules is None and regex is not None and new is not None:
        parsed = [_Rule.parse(regex, new)]
    else:
        raise Error("it takes either REGEX and NEW, or rules=FILE", remedy="To remove what matches, write '' for NEW.")

    def apply(ckpt: Checkpoint) -> Checkpoint:
        texts = {path: path_text(path) for path in ckpt}
        of_bytes = {path for path, tensor in ckpt.tensors.items() if tensor.dtype == "uint8"}
        for rule in parsed:
            results = {path: rule.applied(text, is_bytes=path in of_bytes) for path, text in texts.items()}
            changed = {path: new for path, new in results.items() if new is not None} or _as_shown(rule, texts)
            if not changed and not optional:
                now = listed(map(parse_path, texts.values()))
                raise Error(f"{rule.where}no path matches '{rule.regex.pattern}'", remedy=f"Paths include {now}.")
            texts.update(changed)
        return ckpt.map_paths(lambda old: _moved(ckpt, old, texts[old]))

    return apply


def _as_shown(rule: _Rule, texts: dict[Path, str]) -> dict[Path, str]:
    """The rule's work on names with slashes of their own, typed without escapes. Each stays one name."""
    changed = {}
    for path, text in texts.items():
        if "\\/" in text and rule.regex.search(shown := "/".join(parts := list(map(str, parse_path(text))))):
            new = rule.regex.sub(rule.new, shown)
            containers = []
            while len(parts) > 1 and new.startswith(f"{parts[0]}/"):
                containers.append(parts.pop(0))
                new = new.removeprefix(f"{containers[-1]}/")
            inner: list[str] = []
            while len(parts) > 1 and new.endswith(f"/{parts[-1]}"):
                inner.insert(0, parts.pop())
                new = new.removesuffix(f"/{inner[0]}")
            changed[path] = path_text((*containers, new, *inner))
    return changed


def _moved(ckpt: Checkpoint, old: Path, text: str) -> Path:
    if text == path_text(old):
        return old
    new = parse_path(text)
    if new.count("") > old.count(""):
        raise Error(f"{quote_path(old)} would become '{text}', which has an empty part", remedy="Match the / as well.")
    # A number is an int if it was one before the move, or if it now joins ints.
    return tuple(a if isinstance(a, int) else b for a, b in zip(retyped(new, old), located(ckpt, new), strict=True))


def _read(file: Location) -> Iterator[_Rule]:
    for number, line in enumerate(_text(file).splitlines(), 1):
        words = [word for word in _WORD.findall(line) if not word.startswith("#")]
        if len(words) == 3 and words[1] == "->":
            del words[1]
        where = f"in line {number} of {file}, "
        if len(words) == 2 and "->" not in words:
            yield _Rule.parse(_unquoted(words[0]), _unquoted(words[1]), where)
        elif words:
            raise Error(
                f"{where}a rule is two words, REGEX NEW", remedy="Quote a word with spaces, and write '' for nothing."
            )


def _text(file: Location) -> str:
    data = file.data()
    if data.size > _LARGEST:
        raise Error(f"{file} is too large for a text file of rules", remedy="Name a file with a rule on each line.")
    with failing_at(file, "read"):
        return decode_text_file(data.read())


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word
