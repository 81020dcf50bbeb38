"""Starting a Trax policy from a world model.

A TransformerLM's weights are [(), embedding, (), positions, blocks…, LayerNorm, Dense] and in old versions a last ().
What lies from the embedding to the LayerNorm is a TransformerDecoder. How deep that sits, and which layers without
weights surround it, changes with the version, so both ends are found by their shapes. Flat files have the same
tensors in the same order, without the nesting.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from ckport import Checkpoint, Error, Path, Tensor, Transform, note, quote_path

from ...messages import listed
from ...trax_state import weights_path
from ..common import independent


class _Weight(NamedTuple):
    path: Path
    tensor: Tensor

    def __str__(self) -> str:
        return f"{self.tensor} at {quote_path(self.path)}"


_Layer = list[_Weight]


class _Decoder(NamedTuple):
    """Neighbouring layers of the sequence at `path`, the first of them an embedding."""

    path: Path
    weights: list[_Weight]


def transplant(*, into: Checkpoint | None = None, at: Path | None = None, step: str | None = None) -> Transform:
    """Give the decoder of a Trax TransformerLM, or the policy into= with that decoder in place of its own.

    Both are found by structure and shapes, and a policy with two towers gets two copies. Only weights move.
    at= says where to look: in the policy, or without one in the source. step= is the policy's step.

    Example: -t 'transplant into=policy.pkl'
    """

    def apply(ckpt: Checkpoint) -> Checkpoint:
        if into is None:
            return _alone(ckpt, _language_model(ckpt, at))
        decoder = _language_model(ckpt, None)
        places = _places(into, decoder, at)
        leaves = dict(into)
        for place in places:
            copies = {tensor: independent(tensor) for _, tensor in decoder.weights}
            leaves |= {old.path: copies[new.tensor] for old, new in zip(place.weights, decoder.weights, strict=True)}
        where = listed((place.path for place in places), len(places))
        note(f"transplant put the decoder of {quote_path(decoder.path)} at {where} of the policy.")
        for old, new in zip(places[0].weights, decoder.weights, strict=True):
            if old.tensor.dtype != new.tensor.dtype:
                note(f"The policy had {old.tensor.dtype} where the decoder has {new.tensor.dtype}, which was kept.")
        return into.replace(leaves)

    return apply


def _weights_of(ckpt: Checkpoint, at: Path | None) -> Path:
    """Where to look. The optimizer's slots and the state mirror the weights, and must not be taken for them."""
    return weights_path(ckpt) if at is None else ckpt.find(at)


def _sequences(ckpt: Checkpoint, root: Path) -> dict[Path, list[_Layer]]:
    """Each container beneath `root` whose keys count, with the weights of each of its layers that has any."""
    found: dict[Path, list[_Layer]] = {}

    def walk(path: Path) -> _Layer:
        if path in ckpt.tensors:
            return [_Weight(path, ckpt.tensors[path])]
        keys = ckpt.children(path)
        counts = all(str(key).isdecimal() for key in keys)  # a list that went through msgpack has the keys "0", "1"
        layers = [layer for key in (sorted(keys, key=int) if counts else keys) if (layer := walk((*path, key)))]
        if counts and layers:
            found[path] = layers
        return [weight for layer in layers for weight in layer]

    walk(root)
    return found


def _shapes(weights: Sequence[_Weight]) -> list[tuple[int, ...]]:
    return [weight.tensor.shape for weight in weights]


def _is_embedding(layer: _Layer) -> bool:
    return len(layer) == 1 and len(layer[0].tensor.shape) == 2


def _is_language_model(layers: list[_Layer]) -> bool:
    if len(layers) < 2 or not _is_embedding(layers[0]):
        return False
    if len(layers[-1]) == 2:
        kernel, bias = _shapes(layers[-1])
        return len(kernel) == 2 and kernel[1:] == bias
    # A flat list has no structure to go by, so more of its shapes must agree.
    vocabulary, width = layers[0][0].tensor.shape
    return list(map(_shapes, layers[-4:])) == [[(width,)], [(width,)], [(width, vocabulary)], [(vocabulary,)]]


def _language_model(ckpt: Checkpoint, at: Path | None) -> _Decoder:
    root = _weights_of(ckpt, at)
    found = {path: layers for path, layers in _sequences(ckpt, root).items() if _is_language_model(layers)}
    outermost = [path for path in found if not any(path[:depth] in found for depth in range(len(path)))]
    if not outermost:
        raise Error(
            f"there is no TransformerLM in {quote_path(root)}: no list of layers starts with an embedding and ends "
            "with a Dense",
            remedy="The source is the world model, and into= names the policy.",
        )
    if len(outermost) > 1:
        remedy = "Choose one with at=PATH, or with 'subtree PATH' before a transplant into a policy."
        raise Error(f"there are several TransformerLMs, at {listed(outermost)}", remedy=remedy)
    return _Decoder(outermost[0], [weight for layer in found[outermost[0]] for weight in layer][:-2])


def _alone(ckpt: Checkpoint, decoder: _Decoder) -> Checkpoint:
    """The decoder's layers as a sequence of their own, with those between them that have no weights."""
    model, depth = ckpt.subtree(decoder.path), len(decoder.path)
    first, last = (int(decoder.weights[end].path[depth]) for end in (0, -1))

    def renumber(path: Path) -> Path | None:
        position = int(path[0])
        return (type(path[0])(position - first), *path[1:]) if first <= position <= last else None

    return model.map_paths(renumber).with_metadata(layout=None)


def _places(policy: Checkpoint, decoder: _Decoder, at: Path | None) -> list[_Decoder]:
    root = _weights_of(policy, at)
    wanted = _shapes(decoder.weights)
    candidates = list(_candidates(policy, root))
    places = [
        _Decoder(path, weights[: len(wanted)])
        for path, weights, ends in candidates
        if len(wanted) in ends and _shapes(weights[: len(wanted)]) == wanted and not _goes_on(weights, wanted)
    ]
    if not places:
        raise _mismatch(decoder, [weights for _, weights, _ in candidates], root)
    if len(places) > 1 and at is None and not _are_towers([place.path for place in places]):
        raise Error(
            f"the decoder fits the policy at {listed(place.path for place in places)}", remedy="Choose with at=PATH."
        )
    return places


def _candidates(policy: Checkpoint, root: Path) -> Iterator[tuple[Path, list[_Weight], set[int]]]:
    """The weights from each embedding to the end of its sequence, and the counts at which a layer ends."""
    for path, layers in _sequences(policy, root).items():
        for start in (index for index, layer in enumerate(layers) if _is_embedding(layer)):
            rest = layers[start:]
            yield path, [weight for layer in rest for weight in layer], set(accumulate(map(len, rest)))


def _goes_on(weights: Sequence[_Weight], wanted: Sequence[tuple[int, ...]]) -> bool:
    """Whether what looks like the last LayerNorm, in a flat list, is the start of a further block."""
    attention = wanted[4:8]  # after the embedding, the positions and the first block's LayerNorm
    return len(attention) == 4 and _shapes(weights[len(wanted) :][:4]) == attention


def _are_towers(paths: Sequence[Path]) -> bool:
    """Whether these are the same place in the two branches of one sequence."""
    if len(paths) != 2 or len(paths[0]) != len(paths[1]):
        return False
    forks = [(a, b) for a, b in zip(*paths, strict=True) if a != b]
    return len(forks) == 1 and all(str(key).isdecimal() for key in forks[0])


def _mismatch(decoder: _Decoder, candidates: Sequence[list[_Weight]], root: Path) -> Error:
    """The first difference from the part of the policy that is most like the decoder."""
    if not candidates:
        return Error(f"the policy has no decoder in {quote_path(root)}: no list of layers there has an embedding.")

    def likeness(weights: list[_Weight]) -> tuple[int, int]:
        pairs = list(zip(_shapes(decoder.weights), _shapes(weights), strict=False))
        return len(list(takewhile(lambda pair: len(pair[0]) == len(pair[1]), pairs))), sum(a == b for a, b in pairs)

    nearest = max(candidates, key=likeness)
    for ours, theirs in zip(decoder.weights, nearest, strict=False):
        if ours.tensor.shape != theirs.tensor.shape:
            cause = f"the decoder has {ours}, where the policy has {theirs}"
            break
    else:
        count = min(len(decoder.weights), len(nearest))
        if count < len(decoder.weights):
            cause = f"the decoder goes on with {decoder.weights[count]}, where the policy's ends with {nearest[-1]}"
        else:
            cause = f"the decoder ends with {decoder.weights[-1]}, where the policy's goes on with {nearest[count]}"
    return Error(
        cause, remedy="Build both with the same sizes and number of layers, or name another place with at=PATH."
    )
