"""Names that differ only in the number of a layer, shown as one."""

import re
from collections.abc import Iterable, Sequence

#: A number that stands by itself or after a word for a layer, unlike those of w1 and fc2; or a range already folded.
LAYER_NUMBER = re.compile(
    r"\{\d+\.\.\d+\}|(?:(?<![A-Za-z\d])|(?<=[Ll]ayer)|(?<=[Bb]lock)|(?<=\bh))(?:0|[1-9]\d{0,8})(?!\d)"
)


def unnumbered(name: str) -> tuple[str, ...]:
    return tuple(LAYER_NUMBER.split(name))


def by_layer(names: Iterable[str]) -> list[list[str]]:
    alike: dict[tuple[str, ...], list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(unnumbered(name), []).append(name)
    return list(alike.values())


def folded(names: Sequence[str]) -> str:
    """Names that differ only in numbers, as one.

    >>> folded([f"layers/{layer}/experts/{expert}" for layer in range(12) for expert in (0, 2)])
    'layers/{0..11}/experts/{0,2}'
    """
    columns = zip(*map(LAYER_NUMBER.findall, names), strict=True)
    return LAYER_NUMBER.sub(lambda _: _range(next(columns)), names[0])


def _range(texts: Iterable[str]) -> str:
    numbers = sorted(set(texts), key=lambda text: (len(text), text))
    if len(numbers) == 1:
        return numbers[0]
    has_no_gap = "".join(numbers).isdecimal() and int(numbers[-1]) - int(numbers[0]) + 1 == len(numbers)
    if has_no_gap:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return f"{{{','.join([*numbers[:3], '...', numbers[-1]] if numbers[6:] else numbers)}}}"
