"""What a tensor's name says, in words that are the same for every codebase."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from .series import Series

#: Tried in order on a module's words. A replacement's `_` keeps it from later ones.
_PHRASES = {
    r"multi ?head( dot product)? attention|self attention|self attn|attn|mha": "attention",
    r"(enc dec|encoder decoder|encoder|cross|x) ?attention": "cross attention",
    r"(layer|rms|group|batch) ?norm(alization)?|normalization|ln|bn": "norm",
    r"feed ?forward|ff[nw]?|dense (relu|gated act) dense|(block sparse )?moe": "mlp",
    r"(pre|post) (attention|mlp|cross)": r"\1_\2",
    r"c attention|in proj|w?qkv": "attention query key value",
    r"kv": "key value",
    r"w?q": "query",
    r"w?k": "key",
    r"w?v": "value",
    r"wi 0|gating": "gate",
    r"wi( 1)?|c fc|intermediate|h to 4 h": "up",
    r"w?o|output|down|c proj|4 h to h|vec": "out",
    r"wte": "token embedding",
    r"wpe": "position embedding",
    r"token type|segment": "segment",
    r"tokens|tok|words?": "token",
    r"relative attention bias|rel ?pos( bias)?|rel": "relative",
    r"pos ?embed": "position embedding",
    r"pos|positional|positions": "position",
    r"emb|embd|embed|embeds|embedder|embeddings": "embedding",
    r"lm head|logits|classifier|unembed(ding)?": "head",
    r"enc": "encoder",
    r"dec": "decoder",
    r"experts": "expert",
}
_FILLERS = {
    *("model", "module", "params", "target", "transformer", "layer", "layers", "block", "blocks", "blk", "h", "self"),
    *("dense", "linear", "lin", "proj", "projection", "einsum", "fc", "c", "w", "vars", "weight", "weights", "kernel"),
}
_LEAVES = {
    **dict.fromkeys(("weight", "weights", "kernel", "w", "scale", "gamma", "g", "embedding", "embeddings"), "weight"),
    **dict.fromkeys(("bias", "biases", "b", "beta", "offset"), "bias"),
    "mean": "mean",
    **dict.fromkeys(("var", "variance"), "variance"),
}
KINDS = frozenset(_LEAVES.values())
#: In the order in which they are usually fused.
PROJECTIONS = ("query", "key", "value", "gate", "up", "out")
#: Two names that have different words of one of these are not of one tensor.
_EXCLUSIVE = (frozenset(PROJECTIONS), KINDS, frozenset(("encoder", "decoder")))
_SUBLAYERS = frozenset(("attention", "mlp"))
#: Where a layer usually comes among its numbered siblings, such as `norm1` or `Dense_0`.
_PLACES = {
    "first": ("query", "gate", "up", "input", "before", "pre_attention"),
    "second": ("key", "up", "pre_cross"),
    "third": ("value",),
    "last": ("out", "after", "post_attention", "pre_mlp"),
}
_RECURRENT = ("lstm", "gru", "recurrent", "ih", "hh")
IN_A_LAYER = "in a layer"  # a hint
_META = {"w1": "gate", "w2": "out", "w3": "up"}


@dataclass(frozen=True)
class Name:
    """A series' name, understood."""

    parts: tuple[str, ...]  # without boxes and suffixes of the format
    words: frozenset[str]  # what two names of one tensor may be expected to share
    hints: frozenset[str]  # what they often share, which makes a better guess and proves nothing
    company: tuple[int, ...]  # the sizes of the tensors in its module, such as a weight and a bias

    @property
    def module(self) -> tuple[str, ...]:
        return self.parts[:-1]

    @cached_property
    def evidence(self) -> frozenset[object]:
        return frozenset((*self.words, self.company))


def read_names(series: list[Series]) -> dict[Series, Name]:
    parts = {each: _parts(each.name) for each in series}
    if all(each[1:] and each[-1] == "value" for each in parts.values()):
        parts = {each: own[:-1] for each, own in parts.items()}  # NNX's boxes
    siblings: dict[tuple[str, ...], set[int]] = {}
    sizes: dict[tuple[str, ...], list[int]] = {}
    for each, own in parts.items():
        sizes.setdefault(own[:-1], []).append(each.size)
        for place, number in _numbered(own):
            siblings.setdefault(place, set()).add(number)
    companies = {module: tuple(sorted(each)) for module, each in sizes.items()}
    ranks = {place: {n: rank for rank, n in enumerate(sorted(numbers))} for place, numbers in siblings.items()}
    return {each: _name(own, ranks, companies[own[:-1]]) for each, own in parts.items()}


def contradict(a: frozenset[str], b: frozenset[str]) -> bool:
    """Whether two names say different things of one matter, as a query and a key do, or a weight and a bias."""
    # The norm after attention is the one before the MLP.
    groups = _EXCLUSIVE if "norm" in a | b else (*_EXCLUSIVE, _SUBLAYERS)
    return any(a & group and b & group and not a & b & group for group in groups)


def is_fused(name: Name) -> bool:
    """Whether it says that it holds several layers, as `qkv`, `gate_up` and the gates of a recurrent cell do."""
    return len(name.words & {*PROJECTIONS} - {"out"}) > 1 or not name.words.isdisjoint(_RECURRENT)


def _parts(name: str) -> tuple[str, ...]:
    name = re.sub(r":0$|/\.ATTRIBUTES/VARIABLE_VALUE$", "", name)
    name = re.sub(r"^((params|batch_stats)/)+", "", name)  # a module of Linen's is spread over these
    return tuple(re.split(r"[./]", name.replace("_._", "_")))


def _numbered(parts: tuple[str, ...]) -> Iterable[tuple[tuple[str, ...], int]]:
    """For each part that ends in a number: the name up to that number, and the number."""
    for at, part in enumerate(parts):
        if found := re.fullmatch(r"(.*?)_?([0-9]{1,9})", part):
            yield (*parts[:at], found[1]), int(found[2])


def _name(parts: tuple[str, ...], ranks: dict[tuple[str, ...], dict[int, int]], company: tuple[int, ...]) -> Name:
    *module, leaf = map(_split, parts)
    *qualifiers, last = leaf.split() or [""]
    words = {word for part in (*module, " ".join(qualifiers) if last in _LEAVES else leaf) for word in _synonyms(part)}
    words = {word for word in words if word not in _FILLERS and not word.isdecimal() and word not in KINDS}
    if last in _LEAVES:
        words.add(_LEAVES[last])
    if last in ("scale", "gamma", "g"):
        words.add("norm")
    if last.startswith("embedding"):
        words.add("embedding")
    hints = {place for place, usual in _PLACES.items() if words.intersection(usual)}
    if any(re.fullmatch(r"(layer|block|blk|h)s?(_?[\d*]+)?", part, re.IGNORECASE) for part in parts):
        hints.add(IN_A_LAYER)
    if "norm" in words:
        hints |= {place for word, place in (("attention", "first"), ("mlp", "last")) if word in words}
    numbered = [
        (place[-1].lower(), number, ranks[place]) for place, number in _numbered(parts) if len(ranks[place]) > 1
    ]
    # `ln_1` is `ln_1` only if both models count from 1, and to as far.
    words |= {f"{stem} {number} of {min(siblings)} to {max(siblings)}" for stem, number, siblings in numbered}
    if numbered:
        hints |= _place(*numbered[-1])
    return Name(parts, frozenset(words), frozenset(hints), company)


def _place(stem: str, number: int, ranks: dict[int, int]) -> set[str]:
    """Where a numbered module comes among its siblings."""
    if f"{stem}{number}" in _META and len(ranks) == len(_META):
        return {_META[f"{stem}{number}"]}
    place = ("first", "second", "third")[ranks[number]] if ranks[number] < 3 else f"number {ranks[number]}"
    return {place, "last"} if number == max(ranks) else {place}


def _split(part: str) -> str:
    """
    >>> _split("MultiHeadAttention_1"), _split("fc2")
    ('multi head attention 1', 'fc 2')
    """
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\x00-\x7f]+", part)).lower()


@lru_cache(maxsize=4096)
def _synonyms(text: str) -> tuple[str, ...]:
    for phrase, word in _PHRASES.items():
        text = re.sub(rf"\b(?:{phrase})\b", word, text)
    return tuple(text.split())
