"""Which kind of layer each weight belongs to: from the template, from the bias, from the options, or not at all."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ckport import Error, Path, Pattern, argument, note, path_text

from ...messages import listed
from .layouts import MEANINGS, Layout, Shape, layouts
from .names import Name

Patterns = tuple[Pattern, ...] | None


@dataclass(frozen=True, kw_only=True)
class Weight:
    """What is known of one weight. One side is the source; the other is there if the template has it."""

    name: Name
    path: Path
    other_name: Name | None
    torch: Shape | None
    flax: Shape | None
    leaf: str | None  # the last part of the name in Flax
    bias: Shape | None
    is_linear: bool = False  # known to be, as a part of attention or of a recurrent cell

    def is_matched(self, pattern: Pattern) -> bool:
        """Either side's name will do, with dots or slashes, so that the same options serve the way back."""
        names = [name for name in (self.name, self.other_name) if name]
        dotted = [(".".join(name[:stop]),) for name in names for stop in range(1, len(name) + 1)]
        return any(map(pattern.matches, (self.path, *names, *dotted)))

    def fitting(self) -> list[Layout]:
        """The layouts that lead from the one side's shape to the other's."""
        if self.torch is None or self.flax is None:
            return []
        return [
            each for each in layouts(len(self.torch)) if each.leaf == self.leaf and each.links(self.torch, self.flax)
        ]


def decide(
    weights: Iterable[Weight], options: Mapping[str, Patterns], *, to_flax: bool, has_template: bool
) -> dict[Name, Layout]:
    """The layout of each weight. Raises `Error`, with the options that would settle it, where several remain."""
    rules = [(kind, pattern) for kind, patterns in options.items() for pattern in patterns or ()]
    unused = dict.fromkeys(rules)
    decided: dict[Name, Layout] = {}
    undecided: dict[tuple[str, ...], list[Weight]] = {}
    assumed: dict[str, list[Path]] = {}
    for weight in weights:
        possible = _possible(weight, to_flax)
        named = [(kind, pattern) for kind, pattern in rules if kind in possible and weight.is_matched(pattern)]
        for rule in named:
            unused.pop(rule, None)
        usual = next(iter(possible.values()))
        if named:
            decided[weight.name] = possible[_most_specific(weight, named)]
        elif all(layout.effect == usual.effect for layout in possible.values()):
            decided[weight.name] = usual
        elif not weight.fitting() and _cannot_pass_for_another(weight, list(possible.values()), to_flax):
            decided[weight.name] = usual
            assumed.setdefault(usual.kind, []).append(weight.path)
        else:
            undecided.setdefault(tuple(possible), []).append(weight)
    for kind, pattern in unused:
        raise Error(
            f"{kind}={pattern.text} matches no weight that can be {MEANINGS[kind]}, going by the shapes of the "
            "weights, their biases and the template",
            remedy="Fix or remove that pattern.",
        )
    if undecided:
        stuck = [weight.path for group in undecided.values() for weight in group]
        otherwise = "" if has_template else f", or give the model as {argument('like')}"
        raise Error(
            f"it is unclear what kind of layer has {listed(stuck, 1)}, and a wrong layout would go unnoticed",
            [line for kinds, group in undecided.items() for line in _choices(kinds, group, has_template)],
            remedy=f"Add the options below that are true{otherwise}.",
        )
    for kind, paths in assumed.items():
        note(f"With no template for {listed(paths, 1)}, each has the layout of {MEANINGS[kind]}.")
    return decided


def _possible(weight: Weight, to_flax: bool) -> dict[str, Layout]:
    own = (weight.torch if to_flax else weight.flax) or ()
    if weight.is_linear:
        return {"linear": layouts(2)[0]}
    found = weight.fitting() or [each for each in layouts(len(own)) if each.leaf == weight.leaf] or layouts(len(own))
    if (bias := weight.bias) is not None:
        known = weight.torch if to_flax or weight.fitting() else None
        found = [each for each in found if each.allows_bias(known or each.torch_shape(own), bias)] or found
    return {layout.kind: layout for layout in found}


def _cannot_pass_for_another(weight: Weight, possible: list[Layout], to_flax: bool) -> bool:
    """Whether a model with any other kind of layer would refuse the most common layout, by its name or shape."""
    own = (weight.torch if to_flax else weight.flax) or ()
    if to_flax and len(own) == 2:
        return False  # an Embedding is as common as a Linear
    usual, *others = possible
    shape = Layout.flax_shape if to_flax else Layout.torch_shape
    rivals = [each for each in others if each.leaf == usual.leaf and each.effect != usual.effect]
    return all(shape(each, own) != shape(usual, own) for each in rivals)


def _most_specific(weight: Weight, named: list[tuple[str, Pattern]]) -> str:
    """So that `linear=**` can stand for all that no other option names."""
    scores = {(kind, pattern.text): len(re.sub("[*/.]", "", pattern.text)) for kind, pattern in named}
    best = {kind: text for (kind, text), score in scores.items() if score == max(scores.values())}
    if len(best) > 1:
        both = " and ".join(f"{kind}={text}" for kind, text in best.items())
        raise Error(f"{listed([weight.path], 1)} is matched equally well by {both}", remedy="Narrow one of them.")
    return next(iter(best))


def _choices(kinds: tuple[str, ...], group: list[Weight], has_template: bool) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for weight in group:
        layer = path_text((".".join(weight.name[:-1] or weight.name),))
        alike.setdefault(re.sub(r"\d+", "*", layer), []).append(layer)
    patterns = ",".join(text for general, layers in alike.items() for text in ([general] if layers[2:] else layers))
    yield f"for {listed([weight.path for weight in group], 1)}:"
    yield from (f"  {kind}={patterns} if {'each' if group[1:] else 'it'} is {MEANINGS[kind]}" for kind in kinds)
    if has_template and (strays := [weight.path for weight in group if not weight.fitting()]):
        yield f"  The template has nothing of the name and shape of {listed(strays, 1)}; rename or drop that first."
