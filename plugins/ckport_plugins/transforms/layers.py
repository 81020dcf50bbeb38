"""`keep-layers`: a shallower or deeper model from the layers that are there."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckport import Checkpoint, Error, Path, Pattern, Tensor, Transform, note, path_text
from ckport.text import some

from ..model_config import read_config, sections
from .common import independent
from .config_updates import follow_layers
from .name_matching import NUMBER, NameMatch, Placed, check_layer, find, rebuilt

_NUMBERS = re.compile(r"(-?[0-9]{1,9})(?:\.\.(-?[0-9]{1,9}))?")
#: The first place in a path where a word for a layer has a number.
_LAYER = re.compile(r"(.*?(?:layers?|blocks?|(?<![^/.])h)(?:[._]|\\?/)?)([0-9]+)(?![^/.\\])", re.IGNORECASE | re.DOTALL)

Stack = dict[int, list[NameMatch]]  # the leaves of each layer


def keep_layers(numbers: tuple[str, ...], layer: str | None = None, *patterns: Pattern) -> Transform:
    """Keep the layers with these NUMBERS, in that order, and renumber them. 0..5 includes 5, and -1 is the last.

    LAYER is their name, in which {} stands for the number. It is needed if the model has several stacks of layers.

    Example: -t 'keep-layers 0..1,-1 layers.{}'
    """
    # A pattern's {0..5} is as good as 0..5.
    spans = [_span(text) for each in numbers for text in each.removeprefix("{").removesuffix("}").split(",")]
    if not spans:
        raise Error("it needs the numbers of the layers, as in 0..5,8.")
    if layer is not None:
        check_layer(layer)

    def apply(ckpt: Checkpoint) -> Checkpoint:
        usual = _usual_stacks(ckpt)
        name = layer or _only_stack(usual)
        stacks = _stacks(find(ckpt, [name], patterns, optional=False), name)
        depths = {start: len(numbers) for start, numbers in usual.items()}
        moves: dict[Path, Placed] = {}
        kept: dict[str, list[int]] = {}
        for start, stack in stacks.items():
            chosen = [number for span in spans for number in _within(span, stack, start)]
            moves |= _renumbered(ckpt, stack, chosen, name)
            depths[start], kept[start] = len(stack), [sorted(stack).index(number) for number in chosen]
            _check_alike(ckpt, stack, chosen, start)
        return follow_layers(rebuilt(ckpt, moves), depths, kept)

    return apply


def _span(text: str) -> tuple[int, int]:
    if (ends := _NUMBERS.fullmatch(text)) is None:
        raise Error(f"'{text}' is not a layer number", remedy="Write numbers and ranges with commas, as in 0..5,8,-1.")
    return int(ends[1]), int(ends[2] or ends[1])


def _usual_stacks(ckpt: Checkpoint) -> dict[str, set[str]]:
    """The numbers in each stack that has a usual name, by the text before them."""
    found: dict[str, set[str]] = {}
    for path in ckpt.tensors:
        if match := _LAYER.match(path_text(path)):
            found.setdefault(match[1], set()).add(match[2])
    return found


def _only_stack(usual: dict[str, set[str]]) -> str:
    if len(usual) == 1:
        return next(iter(usual)) + NUMBER
    if not usual:
        raise Error("no path has a usual name for layers", remedy="Give theirs after the numbers, as in 'stage_{}'.")
    raise Error(
        f"the source has several stacks of layers: {some((start + NUMBER for start in usual), 8)}",
        remedy="Give one after the numbers, or a suffix that they share to choose them all.",
    )


def _stacks(hits: Sequence[NameMatch], name: str) -> dict[str, Stack]:
    """By the text before their numbers."""
    stacks: dict[str, Stack] = {}
    for hit in hits:
        start = hit.before + name.partition(NUMBER)[0]
        stacks.setdefault(start, {}).setdefault(int(_digits(hit, name)), []).append(hit)
    return stacks


def _digits(hit: NameMatch, name: str) -> str:
    """What stands for the {} in `name`."""
    before, _, after = name.partition(NUMBER)
    return hit.name.removeprefix(before).removesuffix(after)


def _within(span: tuple[int, int], stack: Stack, start: str) -> range:
    there = sorted(stack)
    first, last = (there[end] if -len(there) <= end < 0 else end for end in span)
    numbers = range(first, last + 1) if first <= last else range(first, last - 1, -1)
    if (missing := next((number for number in numbers if number not in stack), None)) is not None:
        raise Error(f"there is no '{start}{missing}'", remedy=f"The layers run from {there[0]} to {there[-1]}.")
    return numbers


def _renumbered(ckpt: Checkpoint, stack: Stack, chosen: Sequence[int], name: str) -> dict[Path, Placed]:
    """The new numbers start from 0, or from 1 if the old ones do. A repeated layer is a copy, not a tie."""
    hits = [hit for layer in stack.values() for hit in layer]
    digits = [_digits(hit, name) for hit in hits]
    width = max((len(each) for each in digits if each.startswith("0")), default=1)  # as in layer_007
    first = 1 if min(stack) == 1 else 0
    moves: dict[Path, Placed] = {hit.path: [] for hit in hits}
    for position, number in enumerate(chosen):
        new = name.replace(NUMBER, f"{first + position:0{width}}")
        for hit in stack[number]:
            leaf, is_repeat = ckpt[hit.path], number in chosen[:position]
            copy = independent(leaf) if is_repeat and isinstance(leaf, Tensor) else leaf
            moves[hit.path].append((hit.renamed(new), copy))
    return moves


def _check_alike(ckpt: Checkpoint, stack: Stack, chosen: Sequence[int], start: str) -> None:
    """A model builds each layer by its number. T5's first has the position biases, and some only later have experts."""
    config, there = read_config(ckpt), sorted(stack)
    if not config or any("layer_types" in section for _, section in sections(config)):
        return
    for position, number in enumerate(chosen):
        replaced = there[min(position, len(there) - 1)]
        if {hit.after for hit in stack[number]} != {hit.after for hit in stack[replaced]}:
            note(
                f"'{start}{number}' has other tensors than '{start}{replaced}', whose place it takes, so the model may "
                "not load it there.",
                loss=True,
            )
            return
