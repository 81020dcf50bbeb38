"""Finding the name that was meant, among any number."""

import re
from bisect import bisect
from collections.abc import Callable, Iterable

from .text import some

_SEPARATORS = str.maketrans("./_-", "    ")
_FEW = 256  # so few names are all compared
_NEIGHBOURS = 8
#: A name that was changed in one place keeps its start or its end, and most keep their numbers.
_ORDERS: tuple[Callable[[str], str], ...] = (
    lambda words: words,
    lambda words: words[::-1],
    lambda words: re.sub(r"\D+", " ", words).strip(),
)


class Matcher:
    """Among many names it compares only the neighbours in a few sort orders, so a look-up costs the same among any.

    >>> Matcher(["params/Dense_0/kernel", "params/Dense_1/kernel"]).nearest("dense.1.weight", cutoff=0)
    'params/Dense_1/kernel'
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {_words(name): name for name in names if name}
        self._sorted = [sorted(self._names, key=order) for order in _ORDERS]

    def nearest(self, name: str, cutoff: float = 0.6) -> str | None:
        """None unless some name has a similarity of `cutoff`, where 1 is equal."""
        import difflib

        words = _words(name)
        reach = _FEW if len(self._names) <= _FEW else _NEIGHBOURS
        candidates: set[str] = set()
        for order, names in zip(_ORDERS, self._sorted, strict=True):
            at = bisect(names, order(words), key=order)
            candidates.update(names[max(at - reach, 0) : at + reach])
        best = difflib.get_close_matches(words, candidates, n=1, cutoff=cutoff)
        return self._names[best[0]] if best else None


def _words(name: str) -> str:
    return name.translate(_SEPARATORS).lower()[-200:]


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that proposes the nearest known word, or else lists some."""
    known = list(known)
    if close := Matcher(known).nearest(word):
        return f"Did you mean '{close}'?"
    return f"Choose from {some(known, 24)}." if known else "There are none."
