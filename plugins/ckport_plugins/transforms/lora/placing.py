"""Finding the base's weight for each of the adapter's names, and keeping or parting its ties as PEFT does.

An adapter has the names of the model in memory. A file may have more or fewer wrappers around them, as GPT-2's has no
`transformer.`, and has a tied weight under one name only.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from ckport import Checkpoint, Error, Path, Tensor, dtypes, note
from ckport.text import some, suggest

from ...model_config import EMBEDDING, HEAD, MODEL_DTYPES, by_name, main_dtype, read_config, sections, with_config
from . import arithmetic
from .adapter import Adapter, Layer

_WRAPPERS = {"model", "language_model"}  # transformers 5 moves these about as it loads a multimodal model
_PACKED = ("qweight", "weight_packed", "weight_blocks")
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")  # GPT-2's layers, whose weights are [in, out]
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_WITH_HEAD = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


@dataclass(eq=False)
class Weight:
    """One parameter, which has several names if it is tied."""

    path: Path
    value: Tensor
    changes: list[arithmetic.Change] = field(default_factory=list)


class Model:
    """The base's weights by name, on their way to being the merged model's."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self._base, self._adapter, self._config = base, adapter, read_config(base)
        self._paths = dict(zip(by_name(base), base.tensors, strict=False))
        if len(self._paths) < len(base.tensors):
            raise Error("two of the source's paths are the same name when joined by dots", remedy="Rename one.")
        once = {tensor: Weight(path, tensor) for path, tensor in reversed(list(base.tensors.items()))}
        self._weights = {name: once[base.tensors[path]] for name, path in self._paths.items()}
        self._dropped, self._added = self._prefixes()
        self._embedding = self._tied_embedding()
        self._implied: list[str] = []  # names of the tied embedding that the file leaves out
        self._asked_as: dict[str, str] = {}
        self.has_new_tensors = False

    def weight_of(self, module: str) -> Weight:
        found = self._find(f"{module}.weight") or self._find(f"{module}.in_proj_weight")  # MultiheadAttention's
        if found is None and not any(self._find(f"{module}.{leaf}") for leaf in _PACKED):
            raise self._unused(f"{module}.weight")
        if found is None or self._weights[found].value.dtype not in MODEL_DTYPES:
            raise Error(f"the source's '{module}' is quantized", remedy="Apply the transform dequantize first.")
        return self._weights[found]

    def bias_of(self, module: str) -> Weight:
        if (found := self._find(f"{module}.bias")) is None:
            raise self._unused(f"{module}.bias")
        return self._weights[found]

    def is_transposed(self, layer: Layer) -> bool:
        """Whether its weight is [in, out]. fan_in_fan_out only tells that of the last layer that PEFT came across."""
        if layer.is_embedding or layer.a.ndim > 2:
            return layer.is_embedding
        stated, shape = bool(self._adapter.config.get("fan_in_fan_out")), self.weight_of(layer.module).value.shape
        if shape[:1] != shape[1:]:
            is_possible = stated or layer.module.endswith(_CONV1D)
            return is_possible and shape == (layer.a.shape[1], layer.b.shape[0])
        if not any(each.module.endswith(_CONV1D) for each in self._adapter.layers):
            return stated
        return layer.module.endswith(_CONV1D) and (stated or self._config.get("model_type") in _WITH_CONV1D)

    def load(self, name: str, tensor: Tensor) -> None:
        """Put a tensor that the adapter has whole in the place of the base's."""
        is_copy = self._adapter.has_own_copy_of(name)
        if (found := self._find(name)) is None:
            if not is_copy:
                raise self._unused(name)
            self._add(self._shifted(name), tensor)
            return
        old = self._weights[found]
        is_vocabulary = bool(EMBEDDING.search(found) or HEAD.search(found.replace(".bias", ".weight")))
        if tensor.shape != old.value.shape and not is_copy:
            if not is_vocabulary or tensor.shape[1:] != old.value.shape[1:]:
                raise Error(f"'{found}' is {old.value}, and {tensor} in the adapter", remedy=self._wrong_base())
        elif tensor.shape != old.value.shape and not is_vocabulary:
            advice = " Correct its size in config.json." if self._config else ""
            note(f"'{found}' was {old.value}, and is {tensor} in the adapter.{advice}", loss=bool(self._config))
        if dtypes.is_float(tensor.dtype) and old.value.dtype in MODEL_DTYPES:
            tensor = arithmetic.applied(tensor, [], old.value.dtype, found)
        if not is_copy or self._adapter.config.get("ensure_weight_tying"):
            old.value = tensor
            return
        if old is self._embedding and not any(map(HEAD.search, self._weights)):
            self._keep_head()
        self._weights[found] = Weight(self._paths[found], tensor)

    def checkpoint(self) -> Checkpoint:
        """The merged model."""
        values = {
            weight: arithmetic.applied(weight.value, weight.changes, weight.value.dtype, name)
            for name, weight in self._weights.items()
        }
        stored = {weight for name, weight in self._weights.items() if name not in self._implied}
        names = [name for name, each in self._weights.items() if name not in self._implied or each not in stored]
        merged = self._base.replace({**self._base, **{self._paths[n]: values[self._weights[n]] for n in names}})
        embeddings, heads = ({w for n, w in self._weights.items() if kind.search(n)} for kind in (EMBEDDING, HEAD))
        if any(weight.changes for weight in embeddings & heads):
            note("The embedding and the head are one tied weight, so, as in PEFT, the adapter of either changes both.")
        has_changed = any(values[weight] is not self._base.get(weight.path) for weight in embeddings | heads)
        if self._config and self._is_tied() and embeddings and heads and embeddings.isdisjoint(heads) and has_changed:
            for prefix, section in sections(self._config):
                if not prefix or "tie_word_embeddings" in section:
                    section["tie_word_embeddings"] = False
            note("The embedding and the head now differ, so in config.json tie_word_embeddings is false.")
        return with_config(merged, self._config)

    # Names

    def _prefixes(self) -> tuple[str, str]:
        """What to take off the adapter's names, and to put before them, so that most are the base's."""
        ends: dict[str, list[str]] = {}
        for name in self._weights:
            parts = name.split(".")[:-1]
            for start in range(len(parts)):
                ends.setdefault(".".join(parts[start:]), []).append("".join(f"{part}." for part in parts[:start]))
        votes: Counter[tuple[str, str]] = Counter()
        for layer in self._adapter.layers:
            parts = layer.module.split(".")
            votes.update({("", added) for added in ends.get(layer.module, ())})
            for start in range(1, len(parts)):
                if "" in ends.get(".".join(parts[start:]), ()):
                    votes["".join(f"{part}." for part in parts[:start]), ""] += 1
        best = [shift for shift, count in votes.items() if count == max(votes.values())]
        if len(best) > 1 and ("", "") not in best:
            places = some(f"'{added or dropped}'" for dropped, added in sorted(best))
            raise Error(f"the adapter fits at several places: {places}", remedy="Name one with at=, after 'split .'.")
        return best[0] if len(best) == 1 else ("", "")

    @cached_property
    def _by_bare_name(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in by_name(self._base):
            names.setdefault(_bare(name), []).append(name)
        return names

    def _shifted(self, name: str) -> str:
        return self._added + name.removeprefix(self._dropped)

    def _find(self, name: str) -> str | None:
        """The base's name for one of the adapter's."""
        found = next((each for each in (self._shifted(name), name) if each in self._weights), None)
        if found is None and len(alike := self._by_bare_name.get(_bare(name), [])) == 1:
            found = alike[0]
        if found is None and self._embedding is not None and (HEAD.search(name) or EMBEDDING.search(name)):
            self._imply(found := self._shifted(name))
        if found is not None and self._asked_as.setdefault(found, name) != name:
            both = f"'{self._asked_as[found]}' and '{name}'"
            raise Error(f"the adapter's {both} would both be the source's '{found}'", remedy=self._wrong_base())
        return found

    def _add(self, name: str, tensor: Tensor) -> None:
        dtype = main_dtype(by_name(self._base))
        if dtype is not None and dtypes.is_float(tensor.dtype):
            tensor = arithmetic.applied(tensor, [], dtype, name)
        self._paths[name] = self._new_path(name)
        self._weights[name], self.has_new_tensors = Weight(self._paths[name], tensor), True

    def _new_path(self, name: str) -> Path:
        """In the state dict that holds the model, which may lie beneath a key."""
        parent = next((path[:-1] for each, path in self._paths.items() if each.startswith(self._added)), ())
        start = "".join(f"{part}." for part in parent)
        return (*parent, name.removeprefix(start)) if self._added.startswith(start) else tuple(name.split("."))

    def _unused(self, name: str) -> Error:
        return Error(
            f"the source has no '{name}', so a tensor of {self._adapter.place} would be left unused",
            remedy=f"{suggest(name, self._weights)} {self._wrong_base()}",
        )

    def _wrong_base(self) -> str:
        base = self._adapter.config.get("base_model_name_or_path")
        return f"The source must be the model that the adapter was trained on{f', {base}' if base else ''}."

    # Ties

    def _is_tied(self) -> bool:
        """transformers 4 leaves the setting out where it is true."""
        stated = (section.get("tie_word_embeddings") for _, section in sections(self._config))
        return next((each for each in stated if each is not None), True) is True

    def _tied_embedding(self) -> Weight | None:
        found = {weight for name, weight in self._weights.items() if EMBEDDING.search(name)}
        return found.pop() if len(found) == 1 and self._is_tied() else None

    def _imply(self, name: str) -> None:
        assert self._embedding is not None
        self._paths[name], self._weights[name] = self._new_path(name), self._embedding
        self._implied.append(name)

    def _keep_head(self) -> None:
        """The embedding is about to be a copy, and the head that the file leaves out stays the original."""
        named = [name for name in self._adapter.saved if HEAD.search(name)]
        named += [f"{each.module}.weight" for each in self._adapter.layers if HEAD.search(f"{each.module}.weight")]
        architectures = " ".join(map(str, self._config.get("architectures") or ()))
        if named or architectures.endswith(_WITH_HEAD):
            usual = "proj_out.weight" if self._config.get("model_type") == "whisper" else "lm_head.weight"
            self._imply(self._shifted(named[0] if named else usual))
        elif not architectures or "MaskedLM" in architectures:
            note(
                "The adapter has its own embedding, so a head that was tied to the old one is lost.",
                loss=True,
            )


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
