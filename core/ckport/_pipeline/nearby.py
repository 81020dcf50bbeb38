"""The nearest of very many names."""

import re
from bisect import bisect
from collections.abc import Callable, Iterable

from .._ir.paths import Path, path_text

_SEPARATORS = str.maketrans("./_-", "    ")
_NEIGHBOURS = 8
#: A name that was changed in one place keeps its start or its end, and most keep their numbers.
_ORDERS: tuple[Callable[[str], str], ...] = (
    lambda words: words,
    lambda words: words[::-1],
    lambda words: re.sub(r"\D+", " ", words).strip(),
)


class Names:
    """Compares a name only with its neighbours in a few sort orders, so that a look-up costs the same among any number.

    >>> Names([("params", "Dense_0", "kernel"), ("params", "Dense_1", "kernel")]).nearest(("dense.1.weight",))
    'params/Dense_1/kernel'
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._texts = {_words(text): text for text in map(path_text, paths) if text}
        self._sorted = [sorted(self._texts, key=order) for order in _ORDERS]

    def nearest(self, path: Path) -> str | None:
        import difflib

        words, close = _words(path_text(path)), set[str]()
        for order, names in zip(_ORDERS, self._sorted, strict=True):
            at = bisect(names, order(words), key=order)
            close.update(names[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS])
        best = difflib.get_close_matches(words, close, n=1, cutoff=0)
        return self._texts[best[0]] if best else None


def _words(text: str) -> str:
    return text.translate(_SEPARATORS).lower()[-200:]
